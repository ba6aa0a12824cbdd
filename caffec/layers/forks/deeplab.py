"""What DeepLab, PSPNet and DeconvNet train with: ImageSegData, and their accuracies by pixel."""

from collections.abc import Sequence

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.layers.base import Expansion, LayerType, layer, layer_types
from caffec.layers.loss_support import Labels, ignored_label, read_labels
from caffec.layers.shape_checks import require_images
from caffec.layers.site import LayerSite

_DATA = LayerType("ImageSegData", 0, (2, 3), ("image_data_param", "transform_param"), is_source=True)
layer_types.add(_DATA.name, _DATA, replaceable=True)


def _guesses(x: Value, count: int) -> Value:
    """1 at each pixel's best classes. Of equal scores, the higher class wins."""
    best = ops.top_k(x, 1, count)
    return ops.scatter(ops.full_like(best, 1), best, 1, x.shape[1])


def _read_pixels(site: LayerSite, x: Value, label: Value, ignored: Sequence[int]) -> Labels:
    require_images(site, x)
    for other in ignored[1:]:
        label = ops.where(ops.equal(ops.trunc(label), other), ignored[0], label)
    return read_labels(site, x, label, 1, ignored[0] if ignored else None)


@layer("EltwiseAccuracy", bottoms=2, blocks=("eltwise_accuracy_param",), any_size=True)
def eltwise_accuracy(site: LayerSite, x: Value, label: Value) -> Expansion:
    param = site.message.eltwise_accuracy_param
    ignored = ignored_label(param)
    truth = _read_pixels(site, x, label, [] if ignored is None else [ignored]).one_hot
    if not 1 <= param.top_k <= x.shape[1]:
        message = f"has top_k {param.top_k}, but {x.shape[1]} classes"
        raise site.error("bad-top-k", message, "eltwise_accuracy_param", "top_k")
    share = ops.sum(truth * _guesses(x, param.top_k)) / ops.maximum(ops.sum(truth), 1)
    return Expansion(ops.reshape(share, (1, 1, 1, 1)))


@layer("SegAccuracy", bottoms=2, blocks=("seg_accuracy_param",), any_size=True)
def seg_accuracy(site: LayerSite, x: Value, label: Value) -> Expansion:
    """The accuracy by pixel, the mean recall of the classes that occur, and the mean intersection over union."""
    param = site.message.seg_accuracy_param
    labels = _read_pixels(site, x, label, list(param.ignore_label))
    guesses = labels.masked(_guesses(x, 1))
    counts = [ops.unbroadcast(each, [1]) for each in (labels.one_hot * guesses, labels.one_hot, guesses)]
    if not param.reset:
        for index, count in enumerate(counts):
            earlier = site.state(count.shape)
            counts[index] = earlier + count
            site.assign(earlier, counts[index])
    hits, true, guessed = counts
    union = true + guessed - hits
    figures = [
        ops.sum(hits) / ops.maximum(ops.sum(true), 1),
        ops.sum(hits / ops.maximum(true, 1)) / ops.maximum(ops.sum(true > 0), 1),
        ops.sum(ops.where(union, hits / union, 1)) / x.shape[1],
    ]
    return Expansion(ops.concat([ops.reshape(figure, (1, 1, 1, 1)) for figure in figures], 3))
