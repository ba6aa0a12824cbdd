"""Engine `caffe` for convolution of any rank, groups and dilation: unfold the images into columns, and multiply."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels import depthwise
from caffec.backends.cuda.kernels.engines import all_packed, caffe
from caffec.backends.cuda.kernels.formulas import copy, map_launch, zeros
from caffec.backends.cuda.kernels.windows import find_pixel, open_coverers
from caffec.backends.cuda.source import Source
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset
from caffec.ir.formula import FormulaBuilder
from caffec.ir.graph import Node
from caffec.ir.kernels import Needs, any_layout
from caffec.ir.layout import ALIGNMENT, round_up, row_major
from caffec.ir.types import Shape, computed_in
from caffec.ir.window import Window

# Images are unfolded so many at a time that their columns fit in this, or else one by one.
_COLUMN_BYTES = 128 << 20


def _needs(node: Node[opset.Convolution]) -> Needs:
    shapes = [value.shape for value in (*node.inputs, *node.outputs)]
    return any_layout(node) if is_depthwise(node.op, shapes) else all_packed(node)


def is_depthwise(op: opset.Convolution, shapes: Sequence[Shape]) -> bool:
    """From the shapes of its operands and its result."""
    return op.groups > 1 and shapes[-1 if isinstance(op, opset.ConvWeightGrad) else 1][1] == 1


@caffe.kernel(opset.Conv, opset.ConvDataGrad, opset.ConvWeightGrad, needs=_needs)
def convolve(context: Context, op: opset.Convolution, *tensors: Tensor) -> Iterator[Call]:
    """It stands in for cuDNN too, so it takes any layout and type."""
    if isinstance(op, opset.BiasedConv):
        x, w, *addends, y = tensors
        yield from convolve(context, opset.Conv(op.window, op.groups), x, w, y)
        yield add_bias(op, addends, y)
    elif not all(tensor.size for tensor in tensors):
        yield zeros(tensors[-1])
    elif not is_depthwise(op, [tensor.shape for tensor in tensors]):
        yield from _by_columns(context, op, tensors)
    elif isinstance(op, opset.ConvWeightGrad):
        yield from depthwise.weight_grad(context, op.window, *tensors)
    else:
        yield (depthwise.forward if isinstance(op, opset.Conv) else depthwise.data_grad)(op.window, *tensors)


def _by_columns(context: Context, op: opset.Convolution, tensors: Sequence[Tensor]) -> Iterator[Call]:
    """By way of row-major copies in float32, for the tensors that are not that already."""
    plain = [Tensor.packed(tensor.address, tensor.shape, computed_in(tensor.dtype)) for tensor in tensors]
    odd = [n for n, x in enumerate(tensors) if x.dtype != plain[n].dtype or not x.lies_in(row_major(len(x.shape)))]
    *starts, size = itertools.accumulate((round_up(plain[n].nbytes, ALIGNMENT) for n in odd), initial=0)
    address = context.conversions.take(size) if odd else 0
    for n, start in zip(odd, starts, strict=True):
        plain[n] = plain[n]._replace(address=address + start)
    yield from (copy(tensors[n], plain[n]) for n in odd if n < 2)
    yield from _DIRECTIONS[type(op)](context, op, *plain)
    if 2 in odd:
        yield copy(plain[2], tensors[2])


def add_bias(op: opset.BiasedConv, addends: Sequence[Tensor], y: Tensor) -> Call:
    """What the op does after its convolution, in place."""
    inputs = [y, addends[0].along(1, y.shape), *addends[1:]]
    builder: FormulaBuilder[int] = FormulaBuilder()
    total = functools.reduce(lambda a, b: builder.apply("add", [a, b]), map(builder.operand, range(len(inputs))))
    result = builder.apply("max", [total, builder.constant(0)]) if op.relu else total
    return map_launch(builder.finish([result])[0], inputs, [y])


def _conv(context: Context, op: opset.Conv, x: Tensor, w: Tensor, y: Tensor) -> Iterator[Call]:
    for images, columns, responses in _chunks(context, op.window, x, y):
        if columns is not images:
            yield _unfold(op.window, images, columns)
        yield from _products(context, _filters(w, op.groups), columns, responses)


def _data_grad(context: Context, op: opset.ConvDataGrad, dy: Tensor, w: Tensor, dx: Tensor) -> Iterator[Call]:
    for images, columns, responses in _chunks(context, op.window, dx, dy):
        yield from _products(context, _filters(w, op.groups).transposed(), responses, columns)
        if columns is not images:
            yield _fold(op.window, columns, images)


def _weight_grad(context: Context, op: opset.ConvWeightGrad, x: Tensor, dy: Tensor, dw: Tensor) -> Iterator[Call]:
    filters, started = _filters(dw, op.groups), False
    groups, outputs, inputs = filters.shape
    for images, columns, responses in _chunks(context, op.window, x, dy):
        if columns is not images:
            yield _unfold(op.window, images, columns)
        left, right = _matrices(responses, groups, outputs), _matrices(columns, groups, inputs).transposed()
        for image in range(images.shape[0]):
            yield context.product(left.at(image), right.at(image), filters, accumulate=started)
            started = True


_DIRECTIONS: dict[type[opset.Op], Callable[..., Iterator[Call]]] = {
    opset.Conv: _conv,
    opset.ConvDataGrad: _data_grad,
    opset.ConvWeightGrad: _weight_grad,
}


def _filters(w: Tensor, groups: int) -> Tensor:
    """(group, output of the group, channel of the group and tap)."""
    return w.reshaped(groups, w.shape[0] // groups, w.size // w.shape[0])


def _matrices(images: Tensor, groups: int, rows: int) -> Tensor:
    """(image, group, row, position)."""
    count = images.shape[0]
    return images.reshaped(count, groups, rows, images.size // (count * groups * rows))


def _chunks(context: Context, window: Window, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some images, room for their columns (image, channel, *tap, *position), and their responses."""
    if all(size == 1 for size in window.kernel + window.stride) and not any(window.pad):
        # The images are their own columns.
        yield x, x, y
        return
    batch, shape = x.shape[0], (x.shape[1], *window.kernel, *y.shape[2:])
    most = max(1, min(batch, _COLUMN_BYTES // (math.prod(shape) * x.itemsize)))
    columns = context.scratch((most, *shape), x.dtype)
    for start in range(0, batch, most):
        count = min(most, batch - start)
        yield x.narrowed(start, count), columns.narrowed(0, count), y.narrowed(start, count)


def _products(context: Context, filters: Tensor, operand: Tensor, result: Tensor) -> Iterator[Call]:
    """Multiply each group of each image by that group's filters."""
    groups, rows, depth = filters.shape
    by_group = [1, 0, 2, 3]
    operands = _matrices(operand, groups, depth).with_axes(by_group)
    results = _matrices(result, groups, rows).with_axes(by_group)
    for group in range(groups):
        yield context.product(filters.at(group).repeated(result.shape[0]), operands.at(group), results.at(group))


def _column_entry(source: Source, columns: Tensor, plane: str, tap: Sequence[str], position: Sequence[str]) -> str:
    """The columns of one image can have more than 2^31 entries, so the plane's offset takes 64 bits."""
    return source.element("columns", _planes(columns), [f"(long long){plane}", *tap, *position])


def _planes(images: Tensor) -> Tensor:
    return images.reshaped(images.shape[0] * images.shape[1], *images.shape[2:])


def _unfold(window: Window, images: Tensor, columns: Tensor) -> Call:
    source, planes = Source("im2col", images.dtype), _planes(images)
    plane, *position = source.thread_per_position((planes.shape[0], *columns.shape[2 + len(window.kernel) :]))
    source.emit(f"for (int k = 0; k < {source.integer('taps', math.prod(window.kernel))}; ++k) {{")
    tap = source.unravel("k", "tap", window.kernel)
    pixel, inside = find_pixel(source, window, images.shape[2:], position, tap)
    seen = source.element("images", planes, [plane, *pixel])
    source.emit(f"{_column_entry(source, columns, plane, tap, position)} = {inside} ? {seen} : 0;", "}")
    return source.launch()


def _fold(window: Window, columns: Tensor, images: Tensor) -> Call:
    source = Source("col2im", images.dtype)
    plane, *pixel = source.thread_per_position(_planes(images).shape)
    source.emit("T total = 0;")
    tap, position = open_coverers(source, window, columns.shape[2 + len(window.kernel) :], pixel)
    source.emit(f"total += {_column_entry(source, columns, plane, tap, position)};")
    source.close(len(tap))
    source.emit(f"{source.pointer('images', images)}[index] = total;")
    return source.launch()
