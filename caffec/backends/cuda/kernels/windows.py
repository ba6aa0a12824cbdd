"""Loops over a sliding window, for pooling and convolution. Each opens one block for each spatial axis."""

from collections.abc import Sequence

from caffec.backends.cuda.source import Source
from caffec.ir.types import Shape
from caffec.ir.window import Window


def _geometry(source: Source, window: Window, axis: int) -> list[str]:
    fields = {"kernel": window.kernel, "stride": window.stride, "pad": window.pad, "dilation": window.dilation}
    return [source.integer(f"{name}{axis}", values[axis]) for name, values in fields.items()]


def _names(stem: str, window: Window) -> list[str]:
    return [f"{stem}{axis}" for axis in range(len(window.kernel))]


def find_pixel(
    source: Source, window: Window, size: Shape, position: Sequence[str], tap: Sequence[str]
) -> tuple[list[str], str]:
    """The pixel under one tap of the window at a position, and the condition that it is in the image."""
    pixel, tests = _names("pixel", window), []
    for axis, name in enumerate(pixel):
        _, stride, pad, dilation = _geometry(source, window, axis)
        source.emit(f"const int {name} = {position[axis]} * {stride} - {pad} + {tap[axis]} * {dilation};")
        tests.append(f"{name} >= 0 && {name} < {source.integer(f'size{axis}', size[axis])}")
    return pixel, " && ".join(tests) or "true"


def open_taps(source: Source, window: Window, size: Shape, position: Sequence[str]) -> tuple[list[str], list[str]]:
    """Loop, in row order, over the taps of the window at a position that are in the image. Gives tap and pixel."""
    tap, pixel = _names("tap", window), _names("pixel", window)
    for axis, (t, p) in enumerate(zip(tap, pixel, strict=True)):
        kernel, stride, pad, dilation = _geometry(source, window, axis)
        source.emit(
            f"for (int {t} = 0; {t} < {kernel}; ++{t}) {{",
            f"const int {p} = {position[axis]} * {stride} - {pad} + {t} * {dilation};",
            f"if ({p} < 0 || {p} >= {source.integer(f'size{axis}', size[axis])}) continue;",
        )
    return tap, pixel


def open_coverers(
    source: Source, window: Window, positions: Shape, pixel: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Loop over the positions at which the window has a tap on a pixel. Gives tap and position."""
    tap, position = _names("tap", window), _names("position", window)
    for axis, (t, p) in enumerate(zip(tap, position, strict=True)):
        _, stride, pad, dilation = _geometry(source, window, axis)
        padded = f"({pixel[axis]} + {pad})"
        latest = source.quotient(padded, stride, window.stride[axis])
        count = source.integer(f"positions{axis}", positions[axis])
        source.emit(
            f"for (int {p} = min({latest}, {count} - 1); {p} >= 0; --{p}) {{",
            f"const int reach{axis} = {padded} - {p} * {stride};",
            f"if (reach{axis} >= {source.integer(f'extent{axis}', window.extent[axis])}) break;",
            f"const int {t} = {source.quotient(f'reach{axis}', dilation, window.dilation[axis])};",
            f"if ({t} * {dilation} != reach{axis}) continue;",
        )
    return tap, position
