"""Where the pixels of a layer's top lie over those of its bottom, for the `geometry` of a layer type."""

from collections.abc import Sequence
from typing import NamedTuple

from caffec.ir.types import Shape
from caffec.ir.window import Window
from caffec.proto import Message, values_of


class Geometry(NamedTuple):
    """A window over height and width. It slides over the bottom, or if `transposed` over the top."""

    window: Window
    transposed: bool = False


def pointwise(message: Message) -> Geometry:
    return Geometry(Window((1, 1), (1, 1), (0, 0), (1, 1)))


def convolved(message: Message) -> Geometry | None:
    param = message.convolution_param
    window = _window(param, param.kernel_size, param.stride, param.pad, param.dilation)
    return Geometry(window) if window and param.axis in (1, -3) else None


def deconvolved(message: Message) -> Geometry | None:
    geometry = convolved(message)
    return Geometry(geometry.window, transposed=True) if geometry else None


def pooled(message: Message) -> Geometry | None:
    param = message.pooling_param
    kernel, stride, pad = (values_of(param, field) for field in ("kernel_size", "stride", "pad"))
    window = _window(param, kernel, stride, pad, [])
    return Geometry(window) if window else None


def _window(
    param: Message, kernel: Sequence[int], stride: Sequence[int], pad: Sequence[int], dilation: Sequence[int]
) -> Window | None:
    """None unless it is a proper window of two axes. Reporting bad settings is left to the layer itself."""

    def pair(values: Sequence[int], default: int, stem: str = "") -> Shape:
        if stem and (param.HasField(f"{stem}_h") or param.HasField(f"{stem}_w")):
            return getattr(param, f"{stem}_h"), getattr(param, f"{stem}_w")
        return tuple(values) if len(values) > 1 else tuple(values or [default]) * 2

    sizes = pair(kernel, 0, "kernel"), pair(stride, 1, "stride"), pair(pad, 0, "pad"), pair(dilation, 1)
    window = Window(*sizes)
    proper = all(len(each) == 2 for each in sizes) and all((*window.kernel, *window.stride, *window.dilation))
    return window if proper else None
