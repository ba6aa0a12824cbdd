"""Convolution and pooling of video under the names of C3D 1.1 and of video-caffe."""

from collections.abc import Sequence

from caffec import proto
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.ir.types import Shape, shape_text
from caffec.ir.window import Window
from caffec.layers.base import Expansion, all_bottoms, layer, reshape_vectors
from caffec.layers.convolution import convolve
from caffec.layers.pooling import pool_any_axes, pool_window
from caffec.layers.shape_checks import require_positive
from caffec.layers.site import LayerSite
from caffec.proto import Message

_CONVOLUTION, _POOLING = "convolution3d_param", "pooling3d_param"


def _c3d_window(param: Message) -> Window:
    """Its pooling has no pad in time."""
    return Window(
        (param.kernel_depth, param.kernel_size, param.kernel_size),
        (param.temporal_stride, param.stride, param.stride),
        (getattr(param, "temporal_pad", 0), param.pad, param.pad),
        (1, 1, 1),
    )


def _checked_c3d_window(site: LayerSite, x: Value, block: str) -> Window:
    if x.rank != 5:
        message = f"needs a blob of shape (batch, channels, length, height, width), but gets {shape_text(x.shape)}"
        raise site.error("bad-rank", message, "bottom")
    require_positive(site, block, "kernel_size", "kernel_depth", "stride", "temporal_stride")
    return _c3d_window(getattr(site.message, block))


def _spell_c3d(layer: Layer, message: Message, bottoms: Sequence[Shape]) -> list[Message]:
    param, window = layer.message.convolution3d_param, _c3d_window(layer.message.convolution3d_param)
    message.type, bias_term = "Convolution", message.convolution3d_param.bias_term
    message.ClearField(_CONVOLUTION)
    settings = {"kernel_size": window.kernel, "stride": window.stride, "pad": window.pad, "bias_term": bias_term}
    message.convolution_param.CopyFrom(proto.new("ConvolutionParameter", num_output=param.num_output, **settings))
    return [message]


@layer(
    "Convolution3D",
    blocks=(_CONVOLUTION,),
    any_size=True,
    backward_reads=all_bottoms,
    adapt_weights=reshape_vectors,
    spell=_spell_c3d,
)
def convolution_3d(site: LayerSite, x: Value) -> Expansion:
    return convolve(site, (x,), groups=1, block=_CONVOLUTION, window=_checked_c3d_window(site, x, _CONVOLUTION))


@layer("Pooling3D", blocks=(_POOLING,), any_size=True)
def pooling_3d(site: LayerSite, x: Value) -> Expansion:
    window = _checked_c3d_window(site, x, _POOLING)
    # Unlike BVLC, it keeps a last window that starts in the pad.
    axes = zip(x.shape[2:], window.kernel, window.stride, window.pad, strict=True)
    size = tuple((n + 2 * p - k + s - 1) // s + 1 for n, k, s, p in axes)
    return pool_window(site, x, proto.enum_name(site.message.pooling3d_param, "pool"), window, size, _POOLING)


@layer(
    "NdConvolution",
    blocks=("convolution_param",),
    any_size=True,
    backward_reads=all_bottoms,
    filter_block="convolution_param",
)
def nd_convolution(site: LayerSite, x: Value) -> Expansion:
    return convolve(site, (x,))


@layer("NdPooling", blocks=("pooling_param",), any_size=True)
def nd_pooling(site: LayerSite, x: Value) -> Expansion:
    return pool_any_axes(site, x)
