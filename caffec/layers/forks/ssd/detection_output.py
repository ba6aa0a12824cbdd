"""SSD's DetectionOutput: decodes boxes and suppresses those that overlap. How many remain depends on the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffec import proto
from caffec.diagnostics import warn
from caffec.ir.types import Array, Shape
from caffec.layers.base import host_layer
from caffec.layers.forks.ssd.blobs import count_priors, read_predictions
from caffec.layers.forks.ssd.boxes import Coding
from caffec.layers.forks.ssd.detection_ops import detections
from caffec.layers.forks.ssd.result_files import ResultFiles, open_result_files
from caffec.layers.host import HostLayer
from caffec.proto import Message

_BLOCK = "detection_output_param"
_ROW = 7


@host_layer("DetectionOutput", bottoms=(3, 4), blocks=(_BLOCK, "transform_param"), resizes=True, bounded=detections)
class DetectionOutput(HostLayer):
    """Gives rows of (image, label, score, left, top, right, bottom): by image, then label, then falling score.

    A fourth bottom and `transform_param` serve only the fork's window of pictures.
    """

    _files: ResultFiles | None = None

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
        if param.visualize:
            message = "sets visualize, but caffec shows no window"
            warn(layer.problem("ignored-field", message, _BLOCK, "visualize", help="draw the rows of the layer's top"))
        count_priors(layer, param, bottoms)
        self._files = open_result_files(layer)
        return [(1, 1, 1, _ROW)]

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        offsets, scores, priors = read_predictions(self.layer, self.settings, bottoms)
        images = len(scores)
        # An untrained or diverged net overflows, and its boxes are then infinite, as in the fork.
        with np.errstate(all="ignore"):
            found = [self._detect(image, offsets[image], scores[image], priors) for image in range(images)]
        if self._files:
            self._files.add(found)
        rows = np.concatenate([np.empty((0, _ROW)), *found])
        if not len(rows):
            rows = np.full((images, _ROW), -1.0)
            rows[:, 0] = range(images)
        return [rows[None, None]]

    def position(self) -> dict[str, Any]:
        return self._files.position() if self._files else {}

    def seek(self, position: dict[str, Any]) -> None:
        if self._files:
            self._files.seek(position)

    def _detect(self, image: int, offsets: Array, scores: Array, priors: Array) -> Array:
        param = self.settings
        labels, places = _candidates(scores, param)
        coding = Coding(proto.enum_name(param, "code_type"), param.variance_encoded_in_target)
        boxes = coding.decode(offsets[places, 0 if param.share_location else labels], priors[:, places])
        boxes = boxes.clip(0, 1) if param.clip else boxes
        confidences = scores[places, labels]
        kept = _suppress(boxes, confidences, labels, param)
        return np.column_stack([np.full(len(kept), image), labels[kept], confidences[kept], boxes[kept]])


def _candidates(scores: Array, param: Message) -> tuple[Array, Array]:
    """The label and prior of each class's best scores, by label and then by falling score."""
    threshold = param.confidence_threshold if param.HasField("confidence_threshold") else -np.inf
    top_k = param.nms_param.top_k if param.nms_param.HasField("top_k") and param.nms_param.top_k >= 0 else None
    chosen = []
    for label, column in enumerate(np.ascontiguousarray(scores.T)):
        places = np.flatnonzero((column > threshold) & (label != param.background_label_id))
        chosen.append(places[np.argsort(-column[places], kind="stable")[:top_k]])
    return np.repeat(np.arange(len(chosen)), [len(places) for places in chosen]), np.concatenate(chosen)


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
