"""Pooling and alignment of regions.

Atomic sums would not repeat, so a thread of a gradient owns one row of one plane, and adds the regions in turn.
"""

from collections.abc import Iterator, Sequence

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.engines import caffe, row_major_result
from caffec.backends.cuda.kernels.formulas import zeros
from caffec.backends.cuda.source import Source
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import vision
from caffec.ir.types import Shape


def _declare_images(source: Source, shape: Shape) -> None:
    """Their sizes, and `clamped`, which makes an integer from 0 to a limit. A NaN fails both its tests and gives 0."""
    for name, size in zip(("last_image", "height", "width"), (shape[0] - 1, *shape[2:]), strict=True):
        source.integer(name, size)
    source.emit(
        "const auto clamped = [](T real, int limit) { return real >= limit ? limit : real > 0 ? (int)real : 0; };"
    )


def _declare_bin(source: Source, bins: Sequence[Tensor], region: str, i: str, j: str) -> None:
    """Declare image, top, bottom, left and right."""
    source.emit(f"const int image = clamped({source.element('images', bins[0], [region])}, last_image);")
    axes = [("top", "bottom", "height", bins[1:3], i), ("left", "right", "width", bins[3:], j)]
    for first, stop, size, (starts, stops), number in axes:
        low, high = (
            source.element(f"{name}s", each, [region, number]) for name, each in ((first, starts), (stop, stops))
        )
        source.emit(
            f"const int {first} = clamped({low}, {size});",
            f"const int {stop} = {low} < {high} ? clamped({high}, {size}) : {first};",
        )


def _open(source: Source, counter: str, count: int) -> str:
    source.emit(f"for (int {counter} = 0; {counter} < {source.integer(f'{counter}_count', count)}; ++{counter}) {{")
    return counter


@caffe.kernel(vision.RegionMaxPool, needs=row_major_result)
def region_max_pool(context: Context, op: vision.RegionMaxPool, x: Tensor, *tensors: Tensor) -> Iterator[Call]:
    source, bins, outputs = Source("region_max_pool", x.dtype), tensors[:5], tensors[5:]
    region, c, i, j = source.thread_per_position(outputs[0].shape)
    _declare_images(source, x.shape)
    _declare_bin(source, bins, region, i, j)
    source.emit(
        "T best = 0;",
        "int place = -1;",
        "for (int row = top; row < bottom; ++row) {",
        "for (int column = left; column < right; ++column) {",
        f"const T seen = {source.element('x', x, ['image', c, 'row', 'column'])};",
        "if (place < 0 || !(seen <= best || best != best)) {",
        "best = seen;",
        "place = (image * height + row) * width + column;",
    )
    source.close(3)
    for result, output in zip(("best", "place"), outputs, strict=False):
        source.emit(f"{source.element(f'{result}_out', output, [region, c, i, j])} = {result};")
    yield source.launch()


@caffe.kernel(vision.RegionMaxPoolGrad, needs=row_major_result)
def region_max_pool_grad(
    context: Context, op: vision.RegionMaxPoolGrad, dy: Tensor, places: Tensor, dx: Tensor
) -> Iterator[Call]:
    yield zeros(dx)
    source = Source("region_max_pool_grad", dx.dtype)
    n, c, row = source.thread_per_position(dx.shape[:3])
    height, width = source.integer("height", dx.shape[2]), source.integer("width", dx.shape[3])
    source.emit(f"const int first = ({n} * {height} + {row}) * {width};")
    region, i, j = (_open(source, name, dy.shape[axis]) for name, axis in (("region", 0), ("i", 2), ("j", 3)))
    target = source.element("dx", dx, [n, c, row, "(place - first)"])
    source.emit(
        f"const int place = {source.element('places', places, [region, c, i, j])};",
        f"if (place >= first && place < first + width) {target} += {source.element('dy', dy, [region, c, i, j])};",
    )
    source.close(3)
    yield source.launch()


def _plane(source: Source, grid: Shape, c: str, i: str, j: str) -> str:
    """The channel of the input that a channel of a bin reads."""
    rows, columns = source.integer("rows", grid[0]), source.integer("columns", grid[1])
    source.emit(f"const int plane = ({c} * {rows} + {i}) * {columns} + {j};")
    return "plane"


@caffe.kernel(vision.PositionSensitivePool, needs=row_major_result)
def position_sensitive_pool(
    context: Context, op: vision.PositionSensitivePool, x: Tensor, *tensors: Tensor
) -> Iterator[Call]:
    source, (*bins, y) = Source("position_sensitive_pool", x.dtype), tensors
    region, c, i, j = source.thread_per_position(y.shape)
    _declare_images(source, x.shape)
    _declare_bin(source, bins, region, i, j)
    seen = source.element("x", x, ["image", _plane(source, y.shape[2:], c, i, j), "row", "column"])
    source.emit(
        "T total = 0;",
        "for (int row = top; row < bottom; ++row) {",
        "T part = 0;",
        f"for (int column = left; column < right; ++column) part += {seen};",
        "total += part;",
        "}",
        f"{source.element('y', y, [region, c, i, j])} = total / max((bottom - top) * (right - left), 1);",
    )
    yield source.launch()


@caffe.kernel(vision.PositionSensitivePoolGrad, needs=row_major_result)
def position_sensitive_pool_grad(
    context: Context, op: vision.PositionSensitivePoolGrad, dy: Tensor, *tensors: Tensor
) -> Iterator[Call]:
    source, (*bins, dx) = Source("position_sensitive_pool_grad", dy.dtype), tensors
    yield zeros(dx)
    n, c, i, j, row = source.thread_per_position((dx.shape[0], *dy.shape[1:], dx.shape[2]))
    _declare_images(source, dx.shape)
    target = source.element("dx", dx, [n, _plane(source, dy.shape[2:], c, i, j), row, "column"])
    region = _open(source, "region", dy.shape[0])
    _declare_bin(source, bins, region, i, j)
    source.emit(
        f"if (image != {n} || {row} < top || {row} >= bottom) continue;",
        f"const T share = {source.element('dy', dy, [region, c, i, j])} / ((bottom - top) * (right - left));",
        f"for (int column = left; column < right; ++column) {target} += share;",
        "}",
    )
    yield source.launch()


def _declare_region(source: Source, regions: Tensor, region: str, grid: Shape, samples: int) -> None:
    """Declare its image, and for the axes "y" and "x" where it starts, a bin's length and a bin's number of samples."""
    image, left, top, right, bottom = (source.element("regions", regions, [region, str(field)]) for field in range(5))
    source.emit(f"const int image = clamped({image}, last_image);")
    source.integer("samples", samples)
    for axis, low, high, bins in (("y", top, bottom, grid[0]), ("x", left, right, grid[1])):
        source.emit(
            f"const T {axis}_start = {low}, {axis}_length = ({high} - {low}) / {source.integer(f'{axis}_bins', bins)};",
            f"const int {axis}_whole = clamped({axis}_length, {vision.MAX_SAMPLES});",
            f"const int {axis}_count = samples ? samples : "
            f"min({axis}_whole + ({axis}_whole < {axis}_length), {vision.MAX_SAMPLES});",
        )


def _open_taps(source: Source, axis: str, number: str, size: str) -> tuple[str, str]:
    """Open two loops, over a bin's samples along an axis and over their two pixels. Names the pixel and its weight."""
    source.emit(
        f"for (int {axis}_sample = 0; {axis}_sample < {axis}_count; ++{axis}_sample) {{",
        f"const T position = {axis}_start + {number} * {axis}_length + "
        f"({axis}_sample + (T)0.5) * {axis}_length / {axis}_count;",
        f"if (!(position >= -1 && position <= {size})) continue;",
        f"const int low = clamped(position, {size} - 1);",
        f"const T share = position > 0 && low < {size} - 1 ? position - low : 0;",
        "for (int tap = 0; tap < 2; ++tap) {",
        f"const int {axis}_pixel = min(low + tap, {size} - 1);",
        f"const T {axis}_weight = (tap ? share : 1 - share) / {axis}_count;",
    )
    return f"{axis}_pixel", f"{axis}_weight"


@caffe.kernel(vision.RegionAlign, needs=row_major_result)
def region_align(context: Context, op: vision.RegionAlign, x: Tensor, regions: Tensor, y: Tensor) -> Iterator[Call]:
    source = Source("region_align", y.dtype)
    region, c, i, j = source.thread_per_position(y.shape)
    _declare_images(source, x.shape)
    _declare_region(source, regions, region, op.size, op.samples)
    source.emit("T total = 0;")
    (row, down), (column, across) = _open_taps(source, "y", i, "height"), _open_taps(source, "x", j, "width")
    source.emit(f"total += {down} * {across} * {source.element('x', x, ['image', c, row, column])};")
    source.close(4)
    source.emit(f"{source.element('y', y, [region, c, i, j])} = total;")
    yield source.launch()


@caffe.kernel(vision.RegionAlignGrad, needs=row_major_result)
def region_align_grad(
    context: Context, op: vision.RegionAlignGrad, dy: Tensor, regions: Tensor, dx: Tensor
) -> Iterator[Call]:
    yield zeros(dx)
    source = Source("region_align_grad", dx.dtype)
    # Neighbouring threads have the same row, and so skip the same samples.
    n, own_row, c = source.thread_per_position(dx.with_axes([0, 2, 1]).shape)
    _declare_images(source, dx.shape)
    region = _open(source, "region", dy.shape[0])
    _declare_region(source, regions, region, dy.shape[2:], op.samples)
    source.emit(f"if (image != {n}) continue;")
    i = _open(source, "i", dy.shape[2])
    row, down = _open_taps(source, "y", i, "height")
    source.emit(f"if ({row} != {own_row}) continue;")
    j = _open(source, "j", dy.shape[3])
    column, across = _open_taps(source, "x", j, "width")
    diff = source.element("dy", dy, [region, c, i, j])
    source.emit(f"{source.element('dx', dx, [n, c, row, column])} += {down} * {across} * {diff};")
    source.close(7)
    yield source.launch()
