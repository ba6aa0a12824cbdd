"""YoloDetectionOutput and Yolov3DetectionOutput: decode boxes, and suppress those that overlap whatever their class."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from caffec.ir.types import Array, Shape
from caffec.layers.base import host_layer
from caffec.layers.forks.suppression import survivors
from caffec.layers.forks.yolo import heads
from caffec.layers.forks.yolo.heads import CLASSES, OBJECT
from caffec.layers.host import HostLayer
from caffec.proto import Message

_V2, _V3 = "yolo_detection_output_param", "yolov3_detection_output_param"
_ROW = 7


class _Detector(HostLayer):
    """Gives SSD's rows of (image, label, score, left, top, right, bottom), by image and falling score.

    Labels count from 1. A box can only have its best class, since it would suppress itself under any other.
    """

    block: ClassVar[str]

    @property
    def settings(self) -> Message:
        return getattr(self.layer.message, self.block)

    @abstractmethod
    def _read_anchors(self) -> list[Array]:
        """For each bottom, in cells."""

    @abstractmethod
    def _scores(self, cells: Array) -> tuple[Array, Array]:
        """The score of each prediction's best class, and whether that is high enough."""

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if not 0 <= self.settings.nms_threshold <= 1:
            raise self.layer.problem("bad-suppression", "needs an nms_threshold from 0 to 1", self.block)
        self._check(bottoms)
        self._anchors = self._read_anchors()
        return [(1, 1, 1, _ROW)]

    def _check(self, bottoms: Sequence[Shape]) -> None:
        for index, shape in enumerate(bottoms):
            heads.check_head(self.layer, index, shape, self.settings.num_box, self.settings.num_classes)
            if shape[0] != bottoms[0][0]:
                message = f"gets batches of {bottoms[0][0]} and of {shape[0]} images"
                raise self.layer.problem("shape-mismatch", message, "bottom", index)

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        self._check([bottom.shape for bottom in bottoms])
        images, threshold = len(bottoms[0]), self.settings.nms_threshold
        # An untrained or diverged net overflows, and its boxes are then infinite, as in the fork.
        with np.errstate(all="ignore"):
            rows = np.concatenate([self._candidates(*pair) for pair in zip(bottoms, self._anchors, strict=True)])
            rows = rows[np.argsort(-rows[:, 2], kind="stable")]
            by_image = [rows[rows[:, 0] == image] for image in range(images)]
            kept = [each[survivors(each[:, 3:], lambda overlap: overlap >= threshold)] for each in by_image]
        if len(rows):
            return [np.concatenate(kept)[None, None]]
        nothing = np.full((1, 1, images, _ROW), -1.0)
        nothing[..., 0] = range(images)
        return [nothing]

    def _candidates(self, head: Array, anchors: Array) -> Array:
        cells = heads.by_cell(head, len(anchors))
        scores, passes = self._scores(cells)
        labels = cells[passes][:, CLASSES:].argmax(axis=1) + 1
        corners = heads.edges(heads.decode(cells, anchors)[passes])
        return np.column_stack([passes.nonzero()[0], labels, scores[passes], *corners]).astype(head.dtype)


@host_layer("YoloDetectionOutput", bottoms=(1, 2), blocks=(_V2,), resizes=True)
class YoloDetectionOutput(_Detector):
    block = _V2

    def _read_anchors(self) -> list[Array]:
        param = self.settings
        if param.coords != 4:
            raise self.layer.problem("bad-value", "needs coords to be 4", _V2, "coords")
        return [heads.read_anchors(self.layer, _V2, range(param.num_box))[: param.num_box]] * len(self.layer.bottoms)

    def _scores(self, cells: Array) -> tuple[Array, Array]:
        scores = heads.sigmoid(cells[..., OBJECT]) * heads.softmax(cells[..., CLASSES:]).max(axis=-1)
        return scores, scores >= self.settings.confidence_threshold


@host_layer("Yolov3DetectionOutput", bottoms=(1, None), blocks=(_V3,), resizes=True)
class Yolov3DetectionOutput(_Detector):
    block = _V3

    def _read_anchors(self) -> list[Array]:
        param, count = self.settings, len(self.layer.bottoms)
        group = len(param.mask) // count
        demands = {
            "mask_group_num": (param.mask_group_num == count, f"mask_group_num to be {count}"),
            "anchors_scale": (len(param.anchors_scale) >= count and all(param.anchors_scale), "an anchors_scale"),
            "mask": (group >= param.num_box, f"{param.num_box} values of mask"),
        }
        for field, (is_met, demand) in demands.items():
            if not is_met:
                raise self.layer.problem("missing-field", f"needs {demand} for each of its bottoms", _V3, field)
        anchors = heads.read_anchors(self.layer, _V3, param.mask)
        masks = [param.mask[index * group :][: param.num_box] for index in range(count)]
        return [anchors[mask] / scale for mask, scale in zip(masks, param.anchors_scale, strict=False)]

    def _scores(self, cells: Array) -> tuple[Array, Array]:
        scores = heads.sigmoid(cells[..., OBJECT]) * heads.sigmoid(cells[..., CLASSES:].max(axis=-1))
        return scores, scores > self.settings.confidence_threshold
