"""Convolution and Deconvolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from caffec import proto
from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.ir.types import Shape, shape_text
from caffec.ir.window import Window
from caffec.layers import geometry
from caffec.layers.base import Expansion, all_bottoms, layer
from caffec.layers.shape_checks import require_one_shape, require_output
from caffec.layers.site import LayerSite

_BLOCK = "convolution_param"


def channel_axis(site: LayerSite, x: Value) -> int:
    return site.axis(site.message.convolution_param.axis, x, _BLOCK, "axis")


def read_window(site: LayerSite, spatial_axes: int) -> Window:
    """The window that `convolution_param` describes."""
    return Window(
        kernel=_per_axis(site, spatial_axes, "kernel_size", "kernel", default=0, minimum=1),
        stride=_per_axis(site, spatial_axes, "stride", "stride", default=1, minimum=1),
        pad=_per_axis(site, spatial_axes, "pad", "pad", default=0, minimum=0),
        dilation=_per_axis(site, spatial_axes, "dilation", None, default=1, minimum=1),
    )


def _per_axis(site: LayerSite, axes: int, field: str, stem: str | None, default: int, minimum: int) -> Shape:
    param = site.message.convolution_param
    values = list(getattr(param, field))
    # video-caffe gives them as shapes.
    if stem and param.HasField(f"{stem}_shape"):
        if values:
            raise site.error("bad-window", f"sets {stem}_shape beside {field}", _BLOCK, f"{stem}_shape")
        values = list(getattr(param, f"{stem}_shape").dim)
    given = [name for name in (f"{stem}_h", f"{stem}_w") if stem and param.HasField(name)]
    if given:
        if values or axes != 2:
            message = f"sets {given[0]}, which needs two spatial axes and no {field}"
            raise site.error("bad-window", message, _BLOCK, given[0])
        values = [getattr(param, f"{stem}_h"), getattr(param, f"{stem}_w")]
    if len(values) not in (0, 1, axes):
        message = f"gives {len(values)} values of {field} for {axes} spatial axes"
        raise site.error("bad-window", message, _BLOCK, field, help="give one value, or one for each axis")
    sizes = tuple(values if len(values) == axes else (values or [default]) * axes)
    if any(size < minimum for size in sizes):
        advice = f"set both {stem}_h and {stem}_w" if len(given) == 1 else f"set {field} to {minimum} or more"
        message = f"has {field} {shape_text(sizes)}"
        raise site.error("bad-window", message, _BLOCK, given[0] if given else field, help=advice)
    return sizes


@dataclass(frozen=True)
class _Filters:
    """One set of weights, applied to images (batch, channel, *spatial) forward or transposed."""

    window: Window
    groups: int
    weights: Value
    transposed: bool
    winograd: bool

    def forward(self, x: Value) -> Value:
        if self.transposed:
            size = self.window.deconvolved(x.shape[2:])
            return ops.conv_data_grad(x, self.weights, self.window, self.groups, size, self.winograd)
        return ops.conv(x, self.weights, self.window, self.groups, self.winograd)

    def data_grad(self, x: Value, dy: Value) -> Value:
        if self.transposed:
            return ops.conv(dy, self.weights, self.window, self.groups, self.winograd)
        return ops.conv_data_grad(dy, self.weights, self.window, self.groups, x.shape[2:], self.winograd)

    def weight_grad(self, x: Value, dy: Value) -> Value:
        image, response = (dy, x) if self.transposed else (x, dy)
        return ops.conv_weight_grad(image, response, self.window, self.groups, self.winograd)


def convolve(
    site: LayerSite,
    bottoms: tuple[Value, ...],
    transposed: bool = False,
    groups: int | None = None,
    outputs: int | None = None,
    block: str = _BLOCK,
    window: Window | None = None,
) -> Expansion:
    param = getattr(site.message, block)
    shape = bottoms[0].shape
    if len(bottoms) != site.top_count:
        raise site.error("wrong-top-count", f"needs a top for each of its {len(bottoms)} bottoms", "top")
    require_one_shape(site, bottoms)
    axis = channel_axis(site, bottoms[0])
    channels, size, outputs = shape[axis], shape[axis + 1 :], outputs or param.num_output
    groups = param.group if groups is None else groups
    if outputs == 0:
        raise site.error("missing-field", "needs a num_output of 1 or more", block, "num_output")
    if groups == 0 or channels % groups or outputs % groups:
        message = f"cannot divide {channels} channels and {outputs} outputs into {groups} groups"
        raise site.error("bad-group", message, _BLOCK, "group")
    window = window or read_window(site, len(size))
    top_size = window.deconvolved(size) if transposed else window.convolved(size)
    require_output(site, bottoms[0], window, top_size, block)

    leading = (channels, outputs // groups) if transposed else (outputs, channels // groups)
    weights = site.param((*leading, *window.kernel), param.weight_filler)
    filters = _Filters(window, groups, weights, transposed, site.layer.winograd)
    bias = site.param((outputs,), param.bias_filler) if param.bias_term else None
    batch = math.prod(shape[:axis])
    images = [ops.reshape(x, (batch, channels, *size)) for x in bottoms]
    responses = [filters.forward(x) for x in images]
    if bias is not None:
        responses = [y + ops.broadcast(bias, y.shape, [1]) for y in responses]

    def backward(*top_diffs: Value) -> list[Value]:
        pairs = [(x, ops.reshape(dy, responses[0].shape)) for x, dy in zip(images, top_diffs, strict=True)]
        bias_diffs = [ops.add_all(ops.unbroadcast(dy, [1]) for _, dy in pairs)] if bias is not None else []
        weight_diff = ops.add_all(filters.weight_grad(x, dy) for x, dy in pairs)
        return [*(ops.reshape(filters.data_grad(x, dy), shape) for x, dy in pairs), weight_diff, *bias_diffs]

    return Expansion([ops.reshape(y, (*shape[:axis], outputs, *top_size)) for y in responses], backward)


def _engines(layer: Layer) -> Sequence[str]:
    """As in Caffe."""
    param = layer.message.convolution_param
    asked, dilated = proto.enum_name(param, "engine"), any(dilation > 1 for dilation in param.dilation)
    if asked == "CUDNN" and dilated:
        message = "asks for engine CUDNN, which does not run dilated convolution"
        raise layer.problem("bad-engine", message, _BLOCK, "engine", help="remove the engine field, or set it to CAFFE")
    return () if asked == "CAFFE" or dilated else ("cudnn",)


@layer(
    "Convolution",
    bottoms=(1, None),
    tops=(1, None),
    blocks=(_BLOCK,),
    geometry=geometry.convolved,
    any_size=True,
    backward_reads=all_bottoms,
    engines=_engines,
    filter_block=_BLOCK,
)
def convolution(site: LayerSite, *bottoms: Value) -> Expansion:
    return convolve(site, bottoms)


@layer(
    "Deconvolution",
    bottoms=(1, None),
    tops=(1, None),
    blocks=(_BLOCK,),
    geometry=geometry.deconvolved,
    any_size=True,
    backward_reads=all_bottoms,
    engines=_engines,
    filter_block=_BLOCK,
)
def deconvolution(site: LayerSite, *bottoms: Value) -> Expansion:
    return convolve(site, bottoms, transposed=True)
