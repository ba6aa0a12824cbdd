"""The small layers of MobileNet and SENet: depthwise convolution under two names, ReLU6 and Axpy."""

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import shape_text
from caffec.layers import geometry
from caffec.layers.base import Expansion, all_bottoms, layer
from caffec.layers.convolution import channel_axis, convolve
from caffec.layers.site import LayerSite


@layer(
    "ConvolutionDepthwise",
    blocks=("convolution_param",),
    geometry=geometry.convolved,
    any_size=True,
    backward_reads=all_bottoms,
    filter_block="convolution_param",
)
def convolution_depthwise(site: LayerSite, x: Value) -> Expansion:
    param, channels = site.message.convolution_param, x.shape[channel_axis(site, x)]
    if param.group not in (1, channels):
        message = f"ignores group {param.group}, as its fork does: each of its {channels} channels is a group"
        site.warn("ignored-field", message, "convolution_param", "group")
    # The fork never reads num_output. Other readers take a multiple of the channels as a depth multiplier.
    is_multiple = param.num_output and channels and param.num_output % channels == 0
    return convolve(site, (x,), groups=channels, outputs=None if is_multiple else channels)


@layer(
    "DepthwiseConvolution",
    bottoms=(1, None),
    tops=(1, None),
    blocks=("convolution_param",),
    geometry=geometry.convolved,
    any_size=True,
    backward_reads=all_bottoms,
    filter_block="convolution_param",
)
def depthwise_convolution(site: LayerSite, *bottoms: Value) -> Expansion:
    """In its fork this is Convolution with other GPU kernels, so a `group` counts."""
    channels = bottoms[0].shape[channel_axis(site, bottoms[0])]
    return convolve(site, bottoms, groups=None if site.message.convolution_param.HasField("group") else channels)


@layer("ReLU6", blocks=("relu6_param",), in_place=True, any_size=True, backward_reads=all_bottoms)
def relu6(site: LayerSite, x: Value) -> Expansion:
    slope, cap = site.message.relu6_param.negative_slope, site.message.relu6_param.threshold
    if not cap > 0:
        raise site.error("bad-range", f"has threshold {cap:g}, which must be above 0", "relu6_param", "threshold")
    rectified = ops.maximum(x, 0) + slope * ops.minimum(x, 0) if slope else ops.maximum(x, 0)
    y = ops.minimum(rectified, cap)
    witness = y if slope >= 0 else x
    return Expansion(y, lambda dy: ops.where(y < cap, ops.where(witness > 0, dy, slope * dy), 0))


@layer("Axpy", bottoms=3, any_size=True, backward_reads=all_bottoms)
def axpy(site: LayerSite, a: Value, x: Value, y: Value) -> Expansion:
    if x.rank < 2 or x.shape != y.shape or a.shape[:2] != x.shape[:2] or any(size != 1 for size in a.shape[2:]):
        shapes = ", ".join(shape_text(each.shape) for each in (a, x, y))
        advice = "it computes a * x + y, where a has one number for each item and channel of x"
        raise site.error("shape-mismatch", f"gets bottoms of shapes {shapes}", "bottom", help=advice)
    gains = ops.broadcast(ops.reshape(a, x.shape[:2]), x.shape, [0, 1])
    return Expansion(gains * x + y, lambda dy: [ops.reshape(ops.unbroadcast(dy * x, [0, 1]), a.shape), dy * gains, dy])
