"""Max and average pooling. A gradient gathers from the windows that cover its pixel, so no sum is atomic."""

from collections.abc import Iterator, Sequence

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.engines import caffe
from caffec.backends.cuda.kernels.formulas import reduce
from caffec.backends.cuda.kernels.windows import open_coverers, open_taps
from caffec.backends.cuda.source import Source
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset
from caffec.ir.formula import FormulaBuilder
from caffec.ir.types import Shape


@caffe.kernel(opset.MaxPool)
def max_pool(context: Context, op: opset.MaxPool, x: Tensor, *outputs: Tensor) -> Iterator[Call]:
    source = Source("max_pool", x.dtype)
    n, c, *position = source.thread_per_element(outputs[0])
    source.real("lowest", opset.MAX_POOL_FLOOR)
    source.emit("T best = 0;", "int place = -1;")
    _, (row, column) = open_taps(source, op.window, x.shape[2:], position)
    source.emit(
        f"const T pixel = {source.element('x', x, [n, c, row, column])};",
        "const T seen = pixel > lowest ? pixel : lowest;",
        "if (place < 0 || seen > best) {",
        "best = seen;",
        f"place = {row} * {source.integer('width', x.shape[3])} + {column};",
    )
    source.close(3)
    for result, output in zip(("best", "place"), outputs, strict=False):
        source.emit(f"{source.element(f'{result}_out', output, [n, c, *position])} = {result};")
    yield source.launch()


@caffe.kernel(opset.MaxPoolGrad)
def max_pool_grad(context: Context, op: opset.MaxPoolGrad, dy: Tensor, places: Tensor, dx: Tensor) -> Iterator[Call]:
    source = Source("max_pool_grad", dx.dtype)
    n, c, row, column = source.thread_per_element(dx)
    source.emit(f"const int place = {row} * {source.integer('width', dx.shape[3])} + {column};", "T total = 0;")
    _, position = open_coverers(source, op.window, dy.shape[2:], [row, column])
    window = [n, c, *position]
    source.emit(
        f"if ({source.element('places', places, window)} == place) total += {source.element('dy', dy, window)};"
    )
    source.close(2)
    source.emit(f"{source.element('dx', dx, [n, c, row, column])} = total;")
    yield source.launch()


def _area(source: Source, size: Shape, op: opset.Pool, position: Sequence[str]) -> str:
    """Of the window clipped to the padded image. The loops over the window declare its kernel and stride."""
    lengths = []
    for axis, coordinate in enumerate(position):
        padded = source.integer(f"padded{axis}", size[axis] + 2 * op.window.pad[axis])
        lengths.append(f"max(1, min(kernel{axis}, {padded} - {coordinate} * stride{axis}))")
    return f"(T)({' * '.join(lengths)})"


@caffe.kernel(opset.AvePool)
def ave_pool(context: Context, op: opset.AvePool, x: Tensor, y: Tensor) -> Iterator[Call]:
    if op.window.kernel == x.shape[2:] and op.size == (1, 1) and not any(op.window.pad):
        yield from _global_average(context, x, y)
        return
    source = Source("ave_pool", y.dtype)
    n, c, *position = source.thread_per_element(y)
    source.emit("T total = 0;")
    _, pixel = open_taps(source, op.window, x.shape[2:], position)
    source.emit(f"total += {source.element('x', x, [n, c, *pixel])};")
    source.close(2)
    source.emit(f"{source.element('y', y, [n, c, *position])} = total / {_area(source, x.shape[2:], op, position)};")
    yield source.launch()


def _global_average(context: Context, x: Tensor, y: Tensor) -> Iterator[Call]:
    """A whole plane is too much for one thread."""
    builder: FormulaBuilder[str] = FormulaBuilder()
    share = builder.apply("div", [builder.operand("x"), builder.constant(x.shape[2] * x.shape[3])])
    return reduce(context, opset.Reduce(builder.finish([share])[0], "sum", (2, 3)), x, y.with_axes([0, 1]))


@caffe.kernel(opset.AvePoolGrad)
def ave_pool_grad(context: Context, op: opset.AvePoolGrad, dy: Tensor, dx: Tensor) -> Iterator[Call]:
    source = Source("ave_pool_grad", dx.dtype)
    n, c, *pixel = source.thread_per_element(dx)
    source.emit("T total = 0;")
    _, position = open_coverers(source, op.window, dy.shape[2:], pixel)
    source.emit(f"total += {source.element('dy', dy, [n, c, *position])} / {_area(source, op.size, op, position)};")
    source.close(2)
    source.emit(f"{source.element('dx', dx, [n, c, *pixel])} = total;")
    yield source.launch()
