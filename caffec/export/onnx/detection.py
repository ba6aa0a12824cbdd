"""SSD's DetectionOutput in ONNX. Every candidate keeps its place in one table, and a mask says which survive."""

import math

import numpy as np

from caffec import proto
from caffec.export.onnx.batch import Size, fixed
from caffec.export.onnx.rules import OpSite, onnx_form
from caffec.export.onnx.tensors import FLOAT, Tensor, cast, floats, integers, narrow, node, reshape, top_places
from caffec.layers.forks.ssd.detection_output import DetectionOutput
from caffec.proto import Message

_BLOCK = "detection_output_param"


@onnx_form("DetectionOutput")
def detection_output(host: DetectionOutput, site: OpSite) -> list[Tensor]:
    param, nms = host.settings, host.settings.nms_param
    priors = math.prod(fixed(site.operands[2].shape[2:])) // 4
    labels = np.array([label for label in range(param.num_classes) if label != param.background_label_id])
    top_k = min(nms.top_k, priors) if nms.HasField("top_k") and nms.top_k >= 0 else priors
    if nms.eta < 1 and nms.nms_threshold > 0.5:
        message = "adapts its threshold by eta, which ONNX's NonMaxSuppression cannot"
        raise host.layer.problem("not-exportable", message, _BLOCK, "nms_param", "eta", help="set eta to 1")
    if not labels.size * top_k:
        raise host.layer.problem(
            "not-exportable", "can never detect anything", _BLOCK, help="check top_k and num_classes"
        )

    # (image, label, prior), and then each label's best: (image, label, rank).
    by_class = node("Transpose", reshape(site.whole(1), [0, priors, param.num_classes]), perm=(0, 2, 1))
    foreground = node("Gather", by_class, integers(labels), axis=1)
    places = top_places(foreground, top_k, 2)
    scores = node("GatherElements", foreground, places, axis=2)
    if not param.share_location:
        places = places * integers(param.num_classes) + integers(labels[:, None])
    corners = node("Expand", reshape(places, [0, -1, 1]), integers([1, 1, 4]))
    boxes = node("GatherElements", _decode(site, priors, param), corners, axis=1)

    # From here on the candidates of an image lie along one axis.
    scores = reshape(scores, [0, -1])
    least = param.confidence_threshold if param.HasField("confidence_threshold") else -math.inf
    kept = survivors(boxes, scores, top_k, least, nms.nms_threshold)
    if 0 <= param.keep_top_k < labels.size * top_k:
        contenders = node("Where", node("Greater", kept, 0), scores, -math.inf)
        kept = kept * _marks(kept, top_places(contenders, param.keep_top_k, 1), 1)
    return [_rows(site, site.operands[0].shape[0], floats(np.repeat(labels, top_k)), scores, boxes, kept)]


def _decode(site: OpSite, count: int, param: Message) -> Tensor:
    """Every box: (image, prior and set of boxes, corner)."""
    table = reshape(narrow(site.whole(2), 0, 0, 1), [2, count, 1, 4])
    priors, variances = narrow(table, 0, 0, 1), narrow(table, 0, 1, 2)
    offsets = reshape(site.whole(0), [0, count, -1, 4])
    moves = offsets if param.variance_encoded_in_target else offsets * variances
    low, high = _halves(priors)
    code = proto.enum_name(param, "code_type")
    if code == "CENTER_SIZE":
        shift, growth = _halves(moves)
        centres, reach = (low + high) / 2 + shift * (high - low), node("Exp", growth) * (high - low) / 2
        boxes = node("Concat", centres - reach, centres + reach, axis=3)
    else:
        boxes = priors + (moves if code == "CORNER" else moves * node("Concat", high - low, high - low, axis=3))
    return reshape(node("Clip", boxes, 0, 1) if param.clip else boxes, [0, -1, 4])


def _halves(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return narrow(boxes, -1, 0, 2), narrow(boxes, -1, 2, 4)


def survivors(boxes: Tensor, scores: Tensor, top_k: int, least: float, overlap_threshold: float) -> Tensor:
    """1 for each candidate that is confident enough and not suppressed. Each label of each image is one problem."""
    confident = reshape(cast(node("Greater", scores, least), FLOAT), [-1, 1, top_k])
    # Ranks stand in for scores, so that no engine breaks a tie its own way.
    priorities = confident * floats(np.arange(top_k, 0, -1))
    # A box that is inside out overlaps nothing in Caffe, but ONNX would turn it round.
    low, high = _halves(boxes)
    proper = node("Greater", node("ReduceMin", high - low, axes=(2,)), 0)
    shapes = reshape(node("Where", proper, boxes, 0), [-1, top_k, 4])
    limits = integers([top_k]), floats([min(overlap_threshold, 1)]), floats([0.5])
    chosen = node("NonMaxSuppression", shapes, priorities, *limits)
    problem, rank = (node("Gather", chosen, integers(column), axis=1) for column in (0, 2))
    marks = _marks(reshape(scores, [-1]), problem * integers(top_k) + rank, 0)
    return node("Reshape", marks, node("Shape", scores))


def _marks(like: Tensor, places: Tensor, axis: int) -> Tensor:
    zeros, ones = node("ConstantOfShape", node("Shape", like)), node("Expand", 1, node("Shape", places))
    return node("ScatterElements", zeros, places, ones, axis=axis)


def _rows(site: OpSite, batch: Size, labels: Tensor, scores: Tensor, boxes: Tensor, kept: Tensor) -> Tensor:
    images = reshape(site.batch.arange(batch), [-1, 1])
    columns = [reshape(node("Expand", each, node("Shape", scores)), [0, 0, 1]) for each in (images, labels, scores)]
    found = reshape(node("Concat", *columns, boxes, axis=2), [-1, 7])
    # With no detection at all, the layer gives a row of -1 for each image.
    blanks = node("Pad", images, integers([0, 0, 0, 6]), -1)
    flat = reshape(kept, [-1])
    nothing = node("Expand", floats(1) - node("ReduceMax", flat), site.batch.sizes([batch]))
    wanted = reshape(node("NonZero", node("Concat", flat, nothing, axis=0)), [-1])
    return reshape(node("Gather", node("Concat", found, blanks, axis=0), wanted, axis=0), [1, 1, -1, 7])
