"""Direct convolution for groups of one channel, whose matrices would be too thin for cuBLAS. Any layout will do."""

import math
from collections.abc import Iterator

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.reduction import Reduction
from caffec.backends.cuda.kernels.windows import find_pixel, open_coverers
from caffec.backends.cuda.source import Source
from caffec.backends.cuda.tensor import Tensor
from caffec.ir.window import Window


def _channel_of(source: Source, output: str, x: Tensor, w: Tensor) -> str:
    source.emit(f"const int channel = {source.quotient(output, 'multiplier', w.shape[0] // x.shape[1])};")
    return "channel"


def forward(window: Window, x: Tensor, w: Tensor, y: Tensor) -> Call:
    source = Source("depthwise", y.dtype)
    n, output, *position = source.thread_per_element(y)
    channel = _channel_of(source, output, x, w)
    source.emit("T total = 0;")
    source.emit(f"for (int k = 0; k < {source.integer('taps', math.prod(window.kernel))}; ++k) {{")
    tap = source.unravel("k", "tap", window.kernel)
    pixel, inside = find_pixel(source, window, x.shape[2:], position, tap)
    weight = source.element("w", w, [output, None, *tap])
    # As in Caffe the padding is multiplied too, so a NaN weight reaches every pixel.
    source.emit(f"total += ({inside} ? {source.element('x', x, [n, channel, *pixel])} : (T)0) * {weight};", "}")
    source.emit(f"{source.element('y', y, [n, output, *position])} = total;")
    return source.launch()


def data_grad(window: Window, dy: Tensor, w: Tensor, dx: Tensor) -> Call:
    source = Source("depthwise_data_grad", dx.dtype)
    n, channel, *pixel = source.thread_per_element(dx)
    source.integer("multiplier", w.shape[0] // dx.shape[1])
    source.emit(
        "T total = 0;",
        f"for (int output = {channel} * multiplier; output < ({channel} + 1) * multiplier; ++output) {{",
    )
    tap, position = open_coverers(source, window, dy.shape[2:], pixel)
    weight = source.element("w", w, ["output", None, *tap])
    source.emit(f"total += {source.element('dy', dy, [n, 'output', *position])} * {weight};")
    source.close(len(tap) + 1)
    source.emit(f"{source.element('dx', dx, [n, channel, *pixel])} = total;")
    return source.launch()


def weight_grad(context: Context, window: Window, x: Tensor, dy: Tensor, dw: Tensor) -> Iterator[Call]:
    source = Source("depthwise_weight_grad", dw.dtype)
    # Neighbouring threads take neighbouring pixels, or in a channels-last image neighbouring channels.
    pixels_adjoin, taps = dy.strides[1] > 1, range(2, len(dw.shape))
    reduction = Reduction(source, "sum", [dw.with_axes([*taps, 0])], (dy.shape[0], *dy.shape[2:]), pixels_adjoin)
    (*tap, output), (n, *position) = reduction.kept, reduction.folded
    channel = _channel_of(source, output, x, dw)
    pixel, inside = find_pixel(source, window, x.shape[2:], position, tap)
    seen = source.element("x", x, [n, channel, *pixel])
    reduction.add([f"({inside} ? {seen} : (T)0) * {source.element('dy', dy, [n, output, *position])}"])
    return reduction.finish(context, [x, dy])
