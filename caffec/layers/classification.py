"""Softmax, its loss, and Accuracy."""

import math

import numpy as np

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import shape_text
from caffec.layers.base import Expansion, all_tops, later_bottoms, layer
from caffec.layers.forks.segnet import class_weights
from caffec.layers.loss_support import ignored_label, normalizer, read_labels
from caffec.layers.site import LayerSite

# Caffe's floor in float64 too. It caps one position's loss at 87.3365.
_MIN_PROBABILITY = float(np.finfo(np.float32).tiny)


def _class_axis(site: LayerSite, x: Value) -> int:
    return site.axis(site.message.softmax_param.axis, x, "softmax_param", "axis")


def _softmax_grad(y: Value, dy: Value, axis: int) -> Value:
    expected = ops.sum(dy * y, [axis])
    return (dy - ops.broadcast(expected, y.shape, ops.other_axes(y, [axis]))) * y


@layer("Softmax", blocks=("softmax_param",), in_place=True, any_size=True, backward_reads=all_tops)
def softmax(site: LayerSite, x: Value) -> Expansion:
    axis = _class_axis(site, x)
    y = ops.softmax(x, axis)
    return Expansion(y, lambda dy: _softmax_grad(y, dy, axis))


@layer(
    "SoftmaxWithLoss",
    bottoms=2,
    tops=(1, 3),
    blocks=("softmax_param", "loss_param"),
    loss=True,
    any_size=True,
    backward_reads=later_bottoms,
)
def softmax_with_loss(site: LayerSite, x: Value, label: Value) -> Expansion:
    """A second top has the probabilities, and a third, as in R-FCN, each position's loss."""
    axis = _class_axis(site, x)
    labels = read_labels(site, x, label, axis, ignored_label(site.message.loss_param))
    if axis > 0 and label.rank > 0 and label.shape[0] != x.shape[0]:
        message = f"has scores {shape_text(x.shape)} and labels {shape_text(label.shape)}, whose first axes differ"
        raise site.error("shape-mismatch", message, "bottom", 1)
    divisor = normalizer(site, math.prod(x.shape[:axis]), labels.positions, labels.valid)
    probabilities = ops.softmax(x, axis)
    surprise = -ops.log(ops.maximum(labels.pick(probabilities), _MIN_PROBABILITY))
    weights = class_weights(site, labels)
    losses = labels.masked(surprise if weights is None else surprise * weights)

    def backward(loss_diff: Value, probability_diff: Value | None = None, each_diff: Value | None = None) -> Value:
        gain = loss_diff / divisor
        if each_diff is not None:
            gain = gain + ops.reshape(each_diff, losses.shape)
        if weights is not None:
            gain = gain * weights
        dx = labels.masked(probabilities - labels.one_hot) * (labels.spread(gain) if gain.rank else gain)
        return dx if probability_diff is None else dx + _softmax_grad(probabilities, probability_diff, axis)

    tops = [ops.sum(losses) / divisor, probabilities, ops.reshape(losses, label.shape)]
    return Expansion(tops[: site.top_count], backward)


@layer("Accuracy", bottoms=2, tops=(1, 2), blocks=("accuracy_param",), any_size=True)
def accuracy(site: LayerSite, x: Value, label: Value) -> Expansion:
    param = site.message.accuracy_param
    axis = site.axis(param.axis, x, "accuracy_param", "axis")
    labels = read_labels(site, x, label, axis, ignored_label(param))
    if not 1 <= param.top_k <= x.shape[axis]:
        message = f"has top_k {param.top_k}, but scores of shape {shape_text(x.shape)} have {x.shape[axis]} classes"
        raise site.error("bad-top-k", message, "accuracy_param", "top_k")
    # A tie counts against the label, and any NaN among the scores makes a miss.
    as_good = ops.where(ops.equal(x, x), x >= labels.spread(labels.pick(x)), math.inf)
    correct = labels.masked(ops.sum(as_good, [axis]) <= param.top_k)
    counted = max(labels.positions, 1) if labels.valid is None else ops.maximum(ops.sum(labels.valid), 1)
    tops = [ops.sum(correct) / counted]
    if site.top_count == 2:
        hits = ops.unbroadcast(labels.one_hot * labels.spread(correct), [axis])
        tops.append(hits / ops.maximum(ops.unbroadcast(labels.one_hot, [axis]), 1))
    return Expansion(tops)
