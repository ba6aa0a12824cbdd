"""Scale, Bias and PReLU, which lay a small operand along some axes of their input."""

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import Shape, shape_text
from caffec.layers.activations import leaky_gain
from caffec.layers.base import Expansion, layer, separate_bottoms
from caffec.layers.site import LayerSite


def _operand_axes(site: LayerSite, block: str, x: Value, given: Value | None) -> range:
    """The axes of `x` that the operand covers. A second bottom's own rank takes the place of `num_axes`."""
    param = getattr(site.message, block)
    count = param.num_axes if given is None else given.rank
    if count == 0:
        return range(0)
    first = site.axis(param.axis, x, block, "axis")
    axes = range(first, x.rank if count == -1 else first + count)
    if given is not None and given.shape != _sizes(x, axes):
        message = f"cannot lay {shape_text(given.shape)} along {shape_text(x.shape)} from axis {first}"
        raise site.error("shape-mismatch", message, "bottom", 1, help=f"set {block}.axis to where the shapes agree")
    if count < -1 or axes.stop > x.rank:
        message = f"has num_axes {count} from axis {first} of a blob of shape {shape_text(x.shape)}"
        raise site.error("bad-axis", message, block, "num_axes", help="-1 takes all the remaining axes")
    return axes


def _sizes(x: Value, axes: range) -> Shape:
    return x.shape[axes.start : axes.stop]


@layer("Scale", bottoms=(1, 2), blocks=("scale_param",), in_place=True, any_size=True, backward_reads=separate_bottoms)
def scale(site: LayerSite, x: Value, given: Value | None = None) -> Expansion:
    param = site.message.scale_param
    axes = _operand_axes(site, "scale_param", x, given)
    factor = given or site.param(_sizes(x, axes), param.filler if param.HasField("filler") else 1.0)
    factors = ops.broadcast(factor, x.shape, axes)
    y = x * factors
    if param.bias_term:
        y = y + ops.broadcast(site.param(factor.shape, param.bias_filler), x.shape, axes)

    def backward(dy: Value) -> list[Value]:
        bias_diffs = [ops.unbroadcast(dy, axes)] if param.bias_term else []
        return [dy * factors, ops.unbroadcast(dy * x, axes), *bias_diffs]

    return Expansion(y, backward)


@layer("Bias", bottoms=(1, 2), blocks=("bias_param",), in_place=True, any_size=True)
def bias(site: LayerSite, x: Value, given: Value | None = None) -> Expansion:
    axes = _operand_axes(site, "bias_param", x, given)
    shift = given or site.param(_sizes(x, axes), site.message.bias_param.filler)
    return Expansion(x + ops.broadcast(shift, x.shape, axes), lambda dy: [dy, ops.unbroadcast(dy, axes)])


@layer("PReLU", blocks=("prelu_param",), in_place=True, any_size=True, backward_reads=separate_bottoms)
def prelu(site: LayerSite, x: Value) -> Expansion:
    param = site.message.prelu_param
    axes = range(0) if param.channel_shared else range(site.axis(1, x, "bottom"), 2)
    slope = site.param(_sizes(x, axes), param.filler if param.HasField("filler") else 0.25)
    slopes = ops.broadcast(slope, x.shape, axes)

    def backward(dy: Value) -> list[Value]:
        return [dy * leaky_gain(x, slopes), ops.unbroadcast(dy * x * (x <= 0), axes)]

    # As in Caffe, a NaN slope shows whatever the sign of x.
    return Expansion(ops.maximum(x, 0) + ops.minimum(x, 0) * slopes, backward)
