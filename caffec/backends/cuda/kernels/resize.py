"""Bilinear resizing. The gradient gathers from the results that read its pixel, so no sum is atomic."""

from collections.abc import Iterator

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.engines import caffe, row_major_result
from caffec.backends.cuda.source import Source
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import vision


def _declare_taps(source: Source, axis: int, before: int, after: int) -> None:
    """`vision.resize_taps` as functions of a position in the result: its first pixel, and the second's weight."""
    ratio = source.real(f"ratio{axis}", float(vision.resize_ratio(before, after)))
    last, position = source.integer(f"last{axis}", before - 1), f"(float){ratio} * (float)at"
    source.emit(
        f"const auto low{axis} = [=](int at) {{ return min((int)({position}), {last}); }};",
        f"const auto share{axis} = [=](int at) {{ return (T)({position}) - low{axis}(at); }};",
    )


@caffe.kernel(vision.Resize, needs=row_major_result)
def resize(context: Context, op: vision.Resize, x: Tensor, y: Tensor) -> Iterator[Call]:
    source = Source("resize", y.dtype)
    n, c, i, j = source.thread_per_position(y.shape)
    for axis in (2, 3):
        _declare_taps(source, axis, x.shape[axis], y.shape[axis])
    source.emit(
        f"const int top = low2({i}), bottom = min(top + 1, last2), left = low3({j}), right = min(left + 1, last3);",
        f"const T down = share2({i}), across = share3({j});",
    )
    for row in ("top", "bottom"):
        left, right = (source.element("x", x, [n, c, row, column]) for column in ("left", "right"))
        source.emit(f"const T {row}_blend = (1 - across) * {left} + across * {right};")
    source.emit(f"{source.element('y', y, [n, c, i, j])} = (1 - down) * top_blend + down * bottom_blend;")
    yield source.launch()


def _open_readers(source: Source, axis: int, pixel: str, size: int) -> tuple[str, str]:
    """Open the loop over the positions of the result that read a pixel. Names the position and its weight."""
    at, weight, length = f"at{axis}", f"weight{axis}", source.integer(f"length{axis}", size)
    source.emit(
        f"for (int {at} = first{axis}; {at} < {length} && low{axis}({at}) <= {pixel}; ++{at}) {{",
        # Both taps of a position at the end are the last pixel.
        f"const T {weight} = low{axis}({at}) < {pixel} ? share{axis}({at}) : "
        f"{pixel} < last{axis} ? 1 - share{axis}({at}) : 1;",
    )
    return at, weight


@caffe.kernel(vision.ResizeGrad, needs=row_major_result)
def resize_grad(context: Context, op: vision.ResizeGrad, dy: Tensor, dx: Tensor) -> Iterator[Call]:
    source = Source("resize_grad", dx.dtype)
    place = source.thread_per_position(dx.shape)
    for axis in (2, 3):
        _declare_taps(source, axis, dx.shape[axis], dy.shape[axis])
        # By bisection, since dividing by the ratio might round otherwise than multiplying by it.
        source.emit(
            f"int first{axis} = 0;",
            f"for (int stop = {source.integer(f'length{axis}', dy.shape[axis])}; first{axis} < stop;) {{",
            f"const int middle = first{axis} + (stop - first{axis}) / 2;",
            f"if (low{axis}(middle) + 1 < {place[axis]}) first{axis} = middle + 1; else stop = middle;",
            "}",
        )
    source.emit("T total = 0;")
    row, down = _open_readers(source, 2, place[2], dy.shape[2])
    source.emit("T part = 0;")
    column, across = _open_readers(source, 3, place[3], dy.shape[3])
    source.emit(f"part += {across} * {source.element('dy', dy, [*place[:2], row, column])};", "}")
    source.emit(f"total += {down} * part;", "}", f"{source.element('dx', dx, place)} = total;")
    yield source.launch()
