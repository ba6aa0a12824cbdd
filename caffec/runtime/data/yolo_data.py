"""What MobileNet-YOLO adds to AnnotatedData: crops by jitter, a changing size, and its own form of the ground truth."""

from collections.abc import Sequence

import numpy as np

from caffec import proto
from caffec.ir.net import Layer
from caffec.ir.types import Array
from caffec.runtime.data.draws import Purpose, fractions

_BLOCK = "annotated_data_param"
# For each image, unless one has more objects.
ROWS, ROW_WIDTH = 300, 5
_BATCHES_PER_SIZE = 10
# The part of the jitter that a crop may have, each as likely as the next.
_JITTER_SHARES = (0, 0.5, 1, 1, 1)


def wants_yolo_rows(layer: Layer) -> bool:
    kind = layer.message.annotated_data_param.yolo_data_type
    if kind not in (0, 1):
        raise layer.problem("bad-value", "needs a yolo_data_type of 0 or 1", _BLOCK, "yolo_data_type")
    return bool(kind)


def yolo_rows(layer: Layer, images: Sequence[Array]) -> Array:
    """From each image's objects, to (image, 1, row, 5): the class from 0, and the box's centre and sides."""
    if not layer.message.annotated_data_param.train_diffcult:
        images = [objects[objects[:, 6] == 0] for objects in images]
    rows = np.zeros((len(images), 1, max(ROWS, *map(len, images)), ROW_WIDTH))
    for [own], objects in zip(rows, images, strict=True):
        starts, ends = objects[:, 2:4], objects[:, 4:6]
        own[: len(objects)] = np.hstack([objects[:, :1] - 1, (starts + ends) / 2, ends - starts])
    return rows


class SizeSchedule:
    """Which of several `resize_param`s each batch gets. All ranks agree."""

    def __init__(self, layer: Layer) -> None:
        chances = [each.prob for each in proto.values_of(layer.message.transform_param, "resize_param")]
        if chances[1:] and not (min(chances) >= 0 and abs(sum(chances) - 1) <= 0.01):
            text = "needs the probs of its resize_params to add up to 1"
            raise layer.problem("bad-resize", text, "transform_param", "resize_param")
        self._bounds = np.cumsum(chances[:-1])

    def choose(self, batch: int, seed: int) -> int:
        [fraction] = fractions(seed, Purpose.INPUT_SIZE, 1, batch // _BATCHES_PER_SIZE)
        return int(np.searchsorted(self._bounds, fraction, "right"))


class Jitter:
    """It takes the place of `CropSampling` in a layer without batch samplers."""

    def __init__(self, layer: Layer, keeps_shape: bool) -> None:
        self._amount = layer.message.annotated_data_param.yolo_data_jitter
        self._keeps_shape = keeps_shape
        if not 0 <= self._amount < 1:
            raise layer.problem("bad-value", "needs a yolo_data_jitter from 0 to below 1", _BLOCK, "yolo_data_jitter")

    @staticmethod
    def is_wanted(layer: Layer) -> bool:
        param = layer.message.annotated_data_param
        return not param.batch_sampler and bool(param.yolo_data_type or param.HasField("yolo_data_jitter"))

    def choose(self, objects: Array, height: int, width: int, number: int, seed: int) -> Array | None:
        draws = fractions(seed, Purpose.SAMPLING, 5, number)
        amount = self._amount * _JITTER_SHARES[int(draws[0] * len(_JITTER_SHARES))]
        sides = 1 - amount * draws[[1, 1 if self._keeps_shape else 2]]
        corner = draws[3:] * (1 - sides)
        return np.concatenate([corner, corner + sides]).astype(np.float32) if amount else None
