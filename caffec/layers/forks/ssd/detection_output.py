"""SSD's DetectionOutput: decodes boxes and suppresses those that overlap. How many remain depends on the data."""

import math
from collections.abc import Sequence

import numpy as np

from caffec import proto
from caffec.diagnostics import warn
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers.base import host_layer
from caffec.layers.host import HostLayer
from caffec.proto import Message

_BLOCK = "detection_output_param"
_ROW = 7


@host_layer("DetectionOutput", bottoms=(3, 4), blocks=(_BLOCK, "transform_param"), resizes=True)
class DetectionOutput(HostLayer):
    """Gives rows of (image, label, score, left, top, right, bottom): by image, then label, then falling score.

    A fourth bottom and `transform_param` serve only the fork's window of pictures.
    """

    @property
    def settings(self) -> Message:
        return self.layer.message.detection_output_param

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        param, layer = self.settings, self.layer
        if param.num_classes == 0:
            raise layer.problem("missing-field", "needs a num_classes of 1 or more", _BLOCK, "num_classes")
        if not (param.nms_param.nms_threshold >= 0 and 0 < param.nms_param.eta <= 1):
            message = "needs an nms_threshold of 0 or more, and an eta above 0 and at most 1"
            raise layer.problem("bad-suppression", message, _BLOCK, "nms_param")
        asked = {"save_output_param": param.save_output_param.output_directory, "visualize": param.visualize}
        for field in filter(asked.get, asked):
            message = f"sets {field}, but caffec neither saves nor shows detections"
            warn(layer.problem("ignored-field", message, _BLOCK, field, help="read them from the layer's top"))
        self._count_priors(bottoms)
        return [(1, 1, 1, _ROW)]

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        count, images = self._count_priors([bottom.shape for bottom in bottoms]), len(bottoms[0])
        offsets = bottoms[0].reshape(images, count, self._box_sets, 4)
        scores = bottoms[1].reshape(images, count, self.settings.num_classes)
        priors = bottoms[2][0].reshape(2, count, 4)
        # An untrained or diverged net overflows, and its boxes are then infinite, as in the fork.
        with np.errstate(all="ignore"):
            found = [self._detect(image, offsets[image], scores[image], priors) for image in range(images)]
        rows = np.concatenate([np.empty((0, _ROW)), *found])
        if not len(rows):
            rows = np.full((images, _ROW), -1.0)
            rows[:, 0] = range(images)
        return [rows[None, None]]

    @property
    def _box_sets(self) -> int:
        return 1 if self.settings.share_location else int(self.settings.num_classes)

    def _count_priors(self, bottoms: Sequence[Shape]) -> int:
        priors = bottoms[2]
        count, rest = divmod(math.prod(priors[2:]), 4)
        if len(priors) < 3 or priors[0] == 0 or priors[1] != 2 or rest:
            message = f"needs priors of shape (1, 2, 4 * boxes), but gets {shape_text(priors)}"
            raise self.layer.problem("shape-mismatch", message, "bottom", 2)
        for index, (what, each) in enumerate(
            [("locations", 4 * self._box_sets), ("scores", self.settings.num_classes)]
        ):
            shape = bottoms[index]
            if not shape or shape[:1] != bottoms[0][:1] or math.prod(shape[1:]) != count * each:
                message = f"needs {count * each} {what} an image for {count} priors, but gets {shape_text(shape)}"
                advice = "check num_classes, and each head's num_output against its PriorBox layer"
                raise self.layer.problem("shape-mismatch", message, "bottom", index, help=advice)
        return count

    def _detect(self, image: int, offsets: Array, scores: Array, priors: Array) -> Array:
        param = self.settings
        labels, places = _candidates(scores, param)
        boxes = _decode(
            offsets[places, 0 if param.share_location else labels], priors[0, places], priors[1, places], param
        )
        confidences = scores[places, labels]
        kept = _suppress(boxes, confidences, labels, param)
        return np.column_stack([np.full(len(kept), image), labels[kept], confidences[kept], boxes[kept]])


def _candidates(scores: Array, param: Message) -> tuple[Array, Array]:
    """The label and prior of each class's best scores, by label and then by falling score."""
    least = param.confidence_threshold if param.HasField("confidence_threshold") else -np.inf
    top_k = param.nms_param.top_k if param.nms_param.HasField("top_k") and param.nms_param.top_k >= 0 else None
    chosen = []
    for label, column in enumerate(np.ascontiguousarray(scores.T)):
        places = np.flatnonzero((column > least) & (label != param.background_label_id))
        chosen.append(places[np.argsort(-column[places], kind="stable")[:top_k]])
    return np.repeat(np.arange(len(chosen)), [len(places) for places in chosen]), np.concatenate(chosen)


def _decode(offsets: Array, priors: Array, variances: Array, param: Message) -> Array:
    moves = offsets if param.variance_encoded_in_target else offsets * variances
    sizes = priors[:, 2:] - priors[:, :2]
    code = proto.enum_name(param, "code_type")
    if code == "CENTER_SIZE":
        centres = (priors[:, :2] + priors[:, 2:]) / 2 + moves[:, :2] * sizes
        halves = np.exp(moves[:, 2:]) * sizes / 2
        boxes = np.hstack([centres - halves, centres + halves])
    else:
        boxes = priors + (moves if code == "CORNER" else moves * np.tile(sizes, 2))
    return boxes.clip(0, 1) if param.clip else boxes


def _suppress(boxes: Array, scores: Array, labels: Array, param: Message) -> Array:
    """The candidates that survive, in order. Taking all classes together by score lets it stop at `keep_top_k`."""
    bounds = np.searchsorted(labels, np.arange(param.num_classes + 1)).tolist()
    thresholds = [param.nms_param.nms_threshold] * param.num_classes
    keep_top_k, eta = param.keep_top_k, param.nms_param.eta
    left, top, right, bottom = np.ascontiguousarray(boxes.T)
    areas = (right - left) * (bottom - top)
    # For each candidate, its largest overlap with a survivor of its class.
    overlaps = np.zeros_like(areas)
    kept: list[int] = []
    order = np.argsort(-scores, kind="stable")
    for index, label in zip(order.tolist(), labels[order].tolist(), strict=True):
        if len(kept) == keep_top_k:
            break
        if not overlaps[index] <= thresholds[label]:
            continue
        kept.append(index)
        rivals = slice(index + 1, bounds[label + 1])
        width = np.minimum(right[rivals], right[index]) - np.maximum(left[rivals], left[index])
        height = np.minimum(bottom[rivals], bottom[index]) - np.maximum(top[rivals], top[index])
        shared = width * height
        overlap = np.where((width > 0) & (height > 0), shared / (areas[rivals] + areas[index] - shared), 0)
        np.maximum(overlaps[rivals], overlap, out=overlaps[rivals])
        if thresholds[label] > 0.5:
            thresholds[label] *= eta
    return np.array(sorted(kept), np.intp)
