"""SSD's DetectionEvaluate: marks each detection as true or false, for the solver to work out the mean precision."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffec.ir.types import Array, Shape
from caffec.layers.base import host_layer
from caffec.layers.forks.neighbours import writer
from caffec.layers.forks.ssd.blobs import TRUTH_WIDTH, Truth, background_label, check_rows, read_truth
from caffec.layers.forks.ssd.boxes import overlaps, to_pixels
from caffec.layers.forks.ssd.label_files import ImageSize, check_resize, read_image_sizes
from caffec.layers.host import HostLayer

_BLOCK = "detection_evaluate_param"
_DETECTION_WIDTH = 7
RESULT_WIDTH = 5


@host_layer("DetectionEvaluate", bottoms=2, blocks=(_BLOCK,), resizes=True)
class DetectionEvaluate(HostLayer):
    """Gives (-1, label, objects, -1, -1) for each class, then (image, label, score, true, false) for each detection.

    A detection of a difficult object that is not evaluated is neither true nor false.
    """

    # Counted only if there are sizes to look up.
    _images_seen = 0
    _sizes: Sequence[ImageSize] = ()

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        layer = self.layer
        param = self._param = layer.message.detection_evaluate_param
        if param.num_classes == 0:
            raise layer.problem("missing-field", "needs a num_classes of 1 or more", _BLOCK, "num_classes")
        layer.check_table(param.num_classes)
        if not param.overlap_threshold > 0:
            raise layer.problem("bad-value", "needs an overlap_threshold above 0", _BLOCK, "overlap_threshold")
        check_resize(layer, param, _BLOCK)
        if param.name_size_file:
            self._sizes = read_image_sizes(param.name_size_file, layer.span(_BLOCK, "name_size_file"))
        self._classes = np.setdiff1d(np.arange(param.num_classes), [background_label(param)])
        # An image with neither objects nor detections leaves no trace in the bottoms, but has its line of sizes.
        source = writer(layer, 1)
        self._batch_size = int(source.message.data_param.batch_size) if source else 0
        self._check_shapes(bottoms)
        return [(1, 1, len(self._classes), RESULT_WIDTH)]

    def _check_shapes(self, bottoms: Sequence[Shape]) -> None:
        check_rows(self.layer, bottoms, 0, _DETECTION_WIDTH, "detections")
        check_rows(self.layer, bottoms, 1, TRUTH_WIDTH, "ground truth")

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        self._check_shapes([bottom.shape for bottom in bottoms])
        truth = read_truth(self.layer, self._param, bottoms)
        counted = truth.labels[~truth.difficult | self._param.evaluate_difficult_gt]
        counts = np.full((len(self._classes), RESULT_WIDTH), -1.0)
        counts[:, 1] = self._classes
        counts[:, 2] = np.bincount(counted, minlength=self._param.num_classes)[self._classes]

        detections = bottoms[0].reshape(-1, _DETECTION_WIDTH)
        if (detections[:, 1] == background_label(self._param)).any() and self._param.background_label_id < 2**31:
            message = "gets a detection with the background's label"
            raise self.layer.problem("bad-label", message, "bottom", 0, help="check both layers' background_label_id")
        images = np.unique(detections[detections[:, 0] > -1, 0]).astype(np.intp).tolist()
        results = [counts]
        for image in images:
            own = detections[(detections[:, 0] == image) & (detections[:, 1] != -1)]
            size = self._sizes[(self._images_seen + image) % len(self._sizes)] if self._sizes else None
            with np.errstate(all="ignore"):
                results.append(self._judge(own, truth.select(truth.images == image), size))
        if self._sizes:
            self._images_seen += self._batch_size or int(max([*images, *truth.images, 0])) + 1
        return [np.concatenate(results)[None, None]]

    def _judge(self, detections: Array, objects: Truth, size: ImageSize | None) -> Array:
        """One image's rows: by label, and by falling score where the image has such an object."""
        labels = detections[:, 1]
        detections = detections[np.lexsort((-detections[:, 2] * np.isin(labels, objects.labels), labels))]
        rows = np.column_stack([detections[:, :3], np.zeros(len(labels)), np.ones(len(labels))])
        if not len(objects.labels):
            return rows
        found, wanted = (boxes.astype(np.float32) for boxes in (detections[:, 3:], objects.boxes))
        if size:
            found, wanted = (to_pixels(x, size.height, size.width, self._param.resize_param) for x in (found, wanted))
        table = overlaps(found, wanted, border=1 if size else 0)
        table = np.where((detections[:, 1:2] == objects.labels) & (table > 0), table, 0)
        hits = np.flatnonzero(table.max(1) >= self._param.overlap_threshold)
        nearest = table[hits].argmax(1)
        # Only an object's best detection is true.
        rows[hits[np.unique(nearest, return_index=True)[1]], 3:] = 1, 0
        if not self._param.evaluate_difficult_gt:
            rows[hits[objects.difficult[nearest]], 3:] = 0
        return rows

    def position(self) -> dict[str, Any]:
        return {"images": self._images_seen} if self._sizes else {}

    def seek(self, position: dict[str, Any]) -> None:
        self._images_seen = int(position["images"])
