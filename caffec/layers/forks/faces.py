"""The layers that train face recognition: CenterLoss, SphereFace's margin, and those of NormFace and AM-Softmax."""

import math

from caffec import proto
from caffec.ir import ops
from caffec.ir.graph import Operand, Value
from caffec.ir.net import Layer
from caffec.ir.types import shape_text
from caffec.layers.base import Expansion, all_bottoms, later_bottoms, layer, layer_types
from caffec.layers.forks.rearranging import reversed_along
from caffec.layers.loss_support import read_labels
from caffec.layers.shape_checks import require_images, require_positive
from caffec.layers.site import LayerSite

_FLIP, _SCALE, _ADD = "flip_param", "channel_scale_param", "label_specific_add_param"
_CENTER, _MARGIN = "center_loss_param", "margin_inner_product_param"
_EPS = 1e-12


def is_for_faces(layer: Layer) -> bool:
    """Whether only the forks for face recognition have such a layer."""
    message, kind = layer.message, layer_types.find(layer.type)
    is_here = kind is not None and not {_FLIP, _SCALE, _ADD, _CENTER, _MARGIN}.isdisjoint(kind.blocks)
    return bool(is_here or message.HasField("normalize_param") or message.inner_product_param.normalize)


def unit_rows(weights: Value) -> Value:
    """The forks overwrite the weights with this, and then take the gradient as if it had always been there."""
    return weights * ops.broadcast(1 / ops.sqrt(ops.sum(weights * weights, [1]) + _EPS), weights.shape, [0])


@layer("Flip", blocks=(_FLIP,))
def flip(site: LayerSite, x: Value) -> Expansion:
    require_images(site, x)
    param = site.message.flip_param
    axes = [2] * param.flip_height + [3] * param.flip_width
    return Expansion(reversed_along(x, axes), lambda dy: reversed_along(dy, axes))


@layer("ChannelScale", bottoms=2, blocks=(_SCALE,), any_size=True, backward_reads=all_bottoms)
def channel_scale(site: LayerSite, x: Value, scale: Value) -> Expansion:
    """All the channels of a position are multiplied by one number."""
    param, kept = site.message.channel_scale_param, ops.other_axes(x, [site.axis(1, x, "bottom")])
    positions = tuple(x.shape[axis] for axis in kept)
    if scale.shape[:1] != positions[:1] or scale.size != math.prod(positions):
        message = f"needs a scale for each position of {shape_text(x.shape)}, but gets {shape_text(scale.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 1)
    gains = ops.broadcast(ops.reshape(scale, positions), x.shape, kept)

    def backward(dy: Value) -> list[Value | None]:
        scale_diff = ops.reshape(ops.sum(dy * x, [1]), scale.shape) if param.do_backward_scale else None
        return [dy * gains if param.do_backward_feature else dy, scale_diff]

    return Expansion(x * gains if param.do_forward else x, backward)


def _count_passes(site: LayerSite, first: int) -> Value:
    """`first` in the first forward pass, and one more in each after it."""
    passes = site.state(())
    site.assign(passes, passes + 1)
    return passes + first


def _rows(site: LayerSite, x: Value, axis: int, block: str) -> Value:
    start = site.axis(axis, x, block, "axis")
    return ops.reshape(x, (math.prod(x.shape[:start]), math.prod(x.shape[start:])))


@layer("LabelSpecificAdd", bottoms=2, tops=(1, 2), blocks=(_ADD,), in_place=True, any_size=True)
def label_specific_add(site: LayerSite, x: Value, label: Value) -> Expansion:
    """AM-Softmax's margin. A second top has the bias. In testing the fork adds none, whatever `transform_test` says."""
    param, scores = site.message.label_specific_add_param, _rows(site, x, 1, _ADD)
    y, bias = x, site.constant(param.bias if site.training else 0)
    if site.training:
        if param.HasField("bias_base"):
            growth = ops.power(1 + param.bias_gamma * _count_passes(site, param.iteration), param.bias_power)
            bias = ops.minimum(ops.maximum(param.bias_base + growth - 1, param.bias_min), param.bias_max)
        moved = read_labels(site, scores, label, 1).one_hot * (scores > -bias)
        y = ops.reshape(ops.where(moved, scores + bias, scores), x.shape)
    return Expansion([y, ops.reshape(bias, (1,))][: site.top_count], lambda dy, *_: dy)


@layer("CenterLoss", bottoms=2, blocks=(_CENTER,), loss=True, any_size=True, backward_reads=later_bottoms)
def center_loss(site: LayerSite, x: Value, label: Value) -> Expansion:
    param = site.message.center_loss_param
    require_positive(site, _CENTER, "num_output")
    rows = _rows(site, x, param.axis, _CENTER)
    if label.size != rows.shape[0]:
        message = f"needs a label for each of {rows.shape[0]} items, but gets shape {shape_text(label.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 1)
    site.check_indices(label, param.num_output, "label")
    classes = ops.reshape(label, rows.shape[:1])
    places = ops.broadcast(classes, rows.shape, [0])
    distance = rows - ops.gather(site.param((param.num_output, rows.shape[1]), param.center_filler), places, 0)
    batch = max(rows.shape[0], 1)

    def backward(dy: Value) -> list[Value | None]:
        # The paper's rule for moving the centres, in which the loss weight has no part.
        pull = ops.scatter(-distance, places, 0, param.num_output)
        members = ops.scatter(ops.full_like(classes, 1), classes, 0, param.num_output)
        dx = ops.reshape(distance * (dy / batch), x.shape)
        return [dx, None, pull / ops.broadcast(members + 1, pull.shape, [0])]

    return Expansion(ops.sum(distance * distance) / (2 * batch), backward)


def _angular_margin(kind: str, cosine: Value) -> tuple[Value, Operand]:
    """cos(m * angle), continued so that it falls all the way, and its derivative by the cosine."""
    side, square = ops.sign(cosine), cosine * cosine
    if kind == "DOUBLE":
        return 2 * side * square - 1, 4 * side * cosine
    if kind == "TRIPLE":
        turn = ops.sign(abs(cosine) - 0.5)
        return turn * (4 * square - 3) * cosine + side * (turn + 1) - 2, turn * (12 * square - 3)
    turn = side * ops.sign(2 * square - 1)
    return turn * (8 * square * (square - 1) + 1) + 2 * side + turn - 3, turn * (32 * square - 16) * cosine


@layer(
    "MarginInnerProduct",
    bottoms=2,
    tops=(1, 2),
    blocks=(_MARGIN,),
    any_size=True,
    backward_reads=all_bottoms,
    overwrites_params=lambda layer, weights: unit_rows(weights),
)
def margin_inner_product(site: LayerSite, x: Value, label: Value) -> Expansion:
    """SphereFace's. A second top has lambda, the weight of the plain product against the one with a margin."""
    param = site.message.margin_inner_product_param
    require_positive(site, _MARGIN, "num_output")
    rows, kind = _rows(site, x, param.axis, _MARGIN), proto.enum_name(param, "type")
    weights = unit_rows(site.param((param.num_output, rows.shape[1]), param.weight_filler))
    decay = ops.power(1 + param.gamma * _count_passes(site, param.iteration + 1), -param.power)
    balance = ops.maximum(param.base * decay, param.lambda_min)
    y = plain = ops.matmul(rows, ops.transpose(weights))
    labels, share = read_labels(site, plain, label, 1), 1 / (1 + balance)
    if kind != "SINGLE":
        length = ops.sqrt(ops.sum(rows * rows, [1]) + _EPS)
        cosine = labels.pick(plain) / length
        margin, slope = _angular_margin(kind, cosine)
        y = ops.where(labels.one_hot, plain + labels.spread(share * length * (margin - cosine)), plain)

    def backward(top_diff: Value, *_: Value) -> list[Value | None]:
        dy = ops.reshape(top_diff, y.shape)
        if kind == "SINGLE":
            dx = ops.matmul(dy, weights)
        else:
            # The fork scales the margin's gradient so that its two coefficients have a length of 1.
            radial = (margin - cosine * slope) / length
            size = ops.sqrt(slope * slope + radial * radial)
            by_weights = ops.where(labels.one_hot, dy * labels.spread(1 + share * (slope / size - 1)), dy)
            by_input = ops.broadcast(share * labels.pick(dy) * radial / size, rows.shape, [0])
            dx = ops.matmul(by_weights, weights) + by_input * rows
        # It leaves the margin out of the weights' gradient.
        return [ops.reshape(dx, x.shape), None, ops.matmul(ops.transpose(dy), rows)]

    top = ops.reshape(y, (*x.shape[: param.axis], param.num_output))
    return Expansion([top, ops.reshape(balance, (1,))][: site.top_count], backward)
