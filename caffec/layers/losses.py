"""The losses other than SoftmaxWithLoss. A batch that Filter has emptied has a loss of 0."""

import math
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from caffec import proto
from caffec.diagnostics import quoted
from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.ir.types import Array, shape_text
from caffec.layers.activations import softplus
from caffec.layers.base import Expansion, all_bottoms, later_bottoms, layer
from caffec.layers.forks import edges
from caffec.layers.loss_support import ignored_label, normalizer, read_labels
from caffec.layers.site import LayerSite

_MIN_PROBABILITY = 1e-20


def _rows(site: LayerSite, x: Value) -> Value:
    """A row for each item of the batch."""
    if x.rank == 0:
        raise site.error("shape-mismatch", "needs a batch, but gets a blob with no axes", "bottom")
    return ops.reshape(x, (x.shape[0], math.prod(x.shape[1:])))


def _paired_rows(site: LayerSite, a: Value, b: Value) -> tuple[Value, Value]:
    first, second = _rows(site, a), _rows(site, b)
    if first.shape != second.shape:
        message = f"cannot compare {shape_text(a.shape)} with {shape_text(b.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 1, help="both need as many items, and items of one size")
    return first, second


def _batch(x: Value) -> int:
    return max(x.shape[0], 1)


@layer("EuclideanLoss", bottoms=2, blocks=("loss_param",), loss=True, any_size=True)
def euclidean_loss(site: LayerSite, a: Value, b: Value) -> Expansion:
    first, second = _paired_rows(site, a, b)
    difference = first - second

    def backward(dy: Value) -> list[Value]:
        gradient = difference * (dy / _batch(a))
        return [ops.reshape(gradient, a.shape), ops.reshape(-gradient, b.shape)]

    return Expansion(ops.sum(difference * difference) / (2 * _batch(a)), backward)


@layer(
    "ContrastiveLoss",
    bottoms=3,
    blocks=("contrastive_loss_param", "loss_param"),
    loss=True,
    any_size=True,
    backward_reads=lambda layer: layer.bottoms[2:],
)
def contrastive_loss(site: LayerSite, a: Value, b: Value, labels: Value) -> Expansion:
    param = site.message.contrastive_loss_param
    first, second = _paired_rows(site, a, b)
    if labels.size != a.shape[0]:
        message = f"needs a label for each of {a.shape[0]} pairs, but gets shape {shape_text(labels.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 2)
    similar = ops.not_equal(ops.trunc(ops.reshape(labels, a.shape[:1])), 0)
    difference = first - second
    squared = ops.sum(difference * difference, [1])
    distance = squared if param.legacy_version else ops.sqrt(squared)
    shortfall = ops.maximum(param.margin - distance, 0)
    penalty = shortfall if param.legacy_version else shortfall * shortfall

    def backward(dy: Value) -> list[Value]:
        # The 1e-4 is Caffe's guard for a pair that coincides.
        push = shortfall > 0 if param.legacy_version else shortfall / (distance + 1e-4)
        gradient = difference * ops.broadcast(ops.where(similar, 1, -push) * (dy / _batch(a)), difference.shape, [0])
        return [ops.reshape(gradient, a.shape), ops.reshape(-gradient, b.shape)]

    return Expansion(ops.sum(ops.where(similar, squared, penalty)) / (2 * _batch(a)), backward)


@layer("HingeLoss", bottoms=2, blocks=("hinge_loss_param", "loss_param"), loss=True, any_size=True)
def hinge_loss(site: LayerSite, x: Value, labels: Value) -> Expansion:
    scores = _rows(site, x)
    signs = ops.where(read_labels(site, scores, labels, 1).one_hot, -1, 1)
    # As in Caffe, a NaN score costs nothing.
    excess = ops.maximum(0, 1 + signs * scores)
    squared = proto.enum_name(site.message.hinge_loss_param, "norm") == "L2"

    def backward(dy: Value) -> Value:
        return ops.reshape(signs * (2 * excess if squared else excess > 0) * (dy / _batch(x)), x.shape)

    return Expansion(ops.sum(excess * excess if squared else excess) / _batch(x), backward)


@layer(
    "MultinomialLogisticLoss", bottoms=2, blocks=("loss_param",), loss=True, any_size=True, backward_reads=all_bottoms
)
def multinomial_logistic_loss(site: LayerSite, x: Value, labels: Value) -> Expansion:
    probabilities = _rows(site, x)
    classes = read_labels(site, probabilities, labels, 1)
    chosen = ops.maximum(classes.pick(probabilities), _MIN_PROBABILITY)

    def backward(dy: Value) -> Value:
        return ops.reshape(ops.where(classes.one_hot, classes.spread(dy / -_batch(x) / chosen), 0), x.shape)

    return Expansion(ops.sum(ops.log(chosen)) / -_batch(x), backward)


@layer(
    "SigmoidCrossEntropyLoss",
    bottoms=2,
    blocks=("loss_param", "sigmoid_param"),
    loss=True,
    any_size=True,
    backward_reads=later_bottoms,
    spell=edges.spell_balance,
)
def sigmoid_cross_entropy_loss(site: LayerSite, x: Value, labels: Value) -> Expansion:
    logits, targets = _paired_rows(site, x, labels)
    ignored = ignored_label(site.message.loss_param)
    valid = None if ignored is None else ops.not_equal(ops.trunc(targets), ignored)
    divisor = normalizer(site, x.shape[0], x.size, valid, default="BATCH_SIZE")
    balance = edges.balance_of(site.layer)
    for_loss, for_gradient = (None, None) if balance == "BVLC" else edges.balancing_weights(balance, targets)

    def weighted(value: Value, weights: Value | None) -> Value:
        if weights is not None:
            return value * weights
        return value if valid is None else ops.where(valid, value, 0)

    def backward(dy: Value) -> Value:
        return ops.reshape(weighted(ops.sigmoid(logits) - targets, for_gradient) * (dy / divisor), x.shape)

    # The large terms cancel first, so that they do not swallow the small one.
    losses = logits * ((logits >= 0) - targets) + softplus(-abs(logits))
    return Expansion(ops.sum(weighted(losses, for_loss)) / divisor, backward)


@layer(
    "InfogainLoss",
    bottoms=(2, 3),
    tops=(1, 2),
    blocks=("infogain_loss_param", "loss_param"),
    loss=True,
    any_size=True,
    backward_reads=later_bottoms,
)
def infogain_loss(site: LayerSite, scores: Value, labels: Value, matrix: Value | None = None) -> Expansion:
    axis = site.axis(site.message.infogain_loss_param.axis, scores, "infogain_loss_param", "axis")
    count = scores.shape[axis]
    classes = read_labels(site, scores, labels, axis, ignored_label(site.message.loss_param))
    gains = matrix or site.constant(_stored_matrix(site))
    if gains.size != count * count:
        message = f"needs a matrix of {count} by {count} gains, but gets {gains.size} numbers"
        path = ("bottom", 2) if matrix else ("infogain_loss_param", "source")
        raise site.error("shape-mismatch", message, *path)

    # Each position takes the matrix row of its label, laid along the class axis.
    places = ops.broadcast(ops.reshape(labels, (labels.size,)), (labels.size, count), [0])
    rows = ops.gather(ops.reshape(gains, (count, count)), places, 0)
    rows = ops.reshape(rows, (*scores.shape[:axis], *scores.shape[axis + 1 :], count))
    weights = classes.masked(ops.transpose(rows, [*range(axis), scores.rank - 1, *range(axis, scores.rank - 1)]))
    probabilities = ops.softmax(scores, axis)
    divisor = normalizer(site, math.prod(scores.shape[:axis]), classes.positions, classes.valid)
    loss = -ops.sum(classes.masked(weights * ops.log(ops.maximum(probabilities, _MIN_PROBABILITY)))) / divisor

    def backward(dy: Value, *_: Value) -> Value:
        return classes.masked(probabilities * classes.spread(ops.sum(weights, [axis])) - weights) * (dy / divisor)

    return Expansion([loss, probabilities][: site.top_count], backward)


# A layer is expanded again for each shape, but reads its file once, when the net is made.
_matrices: WeakKeyDictionary[Layer, Array] = WeakKeyDictionary()


def _stored_matrix(site: LayerSite) -> Array:
    from google.protobuf.message import DecodeError

    if site.layer not in _matrices:
        source, path = site.message.infogain_loss_param.source, ("infogain_loss_param", "source")
        if not source:
            raise site.error("missing-field", "needs its matrix, as a third bottom or as a source file", *path)
        try:
            blob = proto.message_class("BlobProto").FromString(Path(source).read_bytes())
        except (OSError, ValueError) as error:
            raise site.error("unreadable-file", f"cannot read its matrix: {error}", *path) from error
        except DecodeError as error:
            raise site.error("bad-blob", f"reads {quoted(source)}, which is not a whole binaryproto", *path) from error
        _matrices[site.layer] = np.array(blob.double_data or blob.data)
    return _matrices[site.layer]
