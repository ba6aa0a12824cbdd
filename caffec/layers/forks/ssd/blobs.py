"""The blobs that SSD's layers pass to each other: predictions with their priors, and the ground truth."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape, shape_text
from caffec.proto import Message

# A row of the ground truth is (image, label, instance, left, top, right, bottom, difficult).
TRUTH_WIDTH = 8


def count_priors(layer: Layer, param: Message, bottoms: Sequence[Shape]) -> int:
    """Check that the first three bottoms, which are locations, scores and priors, agree."""
    priors = bottoms[2]
    count, rest = divmod(math.prod(priors[2:]), 4)
    if len(priors) < 3 or priors[0] == 0 or priors[1] != 2 or rest:
        message = f"needs priors of shape (1, 2, 4 * boxes), but gets {shape_text(priors)}"
        raise layer.problem("shape-mismatch", message, "bottom", 2)
    for index, (what, each) in enumerate([("locations", 4 * _box_sets(param)), ("scores", param.num_classes)]):
        shape = bottoms[index]
        if not shape or shape[:1] != bottoms[0][:1] or math.prod(shape[1:]) != count * each:
            message = f"needs {count * each} {what} an image for {count} priors, but gets {shape_text(shape)}"
            advice = "check num_classes, and each head's num_output against its PriorBox layer"
            raise layer.problem("shape-mismatch", message, "bottom", index, help=advice)
    return count


def read_predictions(layer: Layer, param: Message, bottoms: Sequence[Array]) -> tuple[Array, Array, Array]:
    """Offsets of (image, prior, box set, 4), scores of (image, prior, class), and priors of (2, prior, 4)."""
    images, count = len(bottoms[0]), count_priors(layer, param, [bottom.shape for bottom in bottoms])
    offsets = bottoms[0].reshape(images, count, _box_sets(param), 4)
    return offsets, bottoms[1].reshape(images, count, param.num_classes), bottoms[2][0].reshape(2, count, 4)


def _box_sets(param: Message) -> int:
    return 1 if param.share_location else int(param.num_classes)


def background_label(param: Message) -> int:
    """The field is unsigned, so a net without a background class writes -1 as 4294967295."""
    return (int(param.background_label_id) + 2**31) % 2**32 - 2**31


def label_fault(label: float, param: Message) -> str | None:
    """Why MultiBoxLoss or DetectionEvaluate, with these settings, cannot take an object of this label."""
    if label == background_label(param):
        return f"the label {label:g}, which is the background's"
    if not label >= 0:
        return f"the label {label:g}, which is not a class"
    if label >= param.num_classes and not getattr(param, "map_object_to_agnostic", False):
        return f"the label {label:g}, but the net's last class is {param.num_classes - 1}"
    return None


LABEL_ADVICE = "SSD's num_classes counts the background too, and no object may have the background's label"


class Truth(NamedTuple):
    """For each object."""

    images: Array
    labels: Array
    boxes: Array
    difficult: Array

    def select(self, which: Array) -> "Truth":
        return Truth(*(column[which] for column in self))


def check_rows(layer: Layer, bottoms: Sequence[Shape], index: int, width: int, what: str) -> None:
    shape = bottoms[index]
    if shape[-1:] != (width,):
        message = f"needs {what} of shape (1, 1, rows, {width}), but gets {shape_text(shape)}"
        raise layer.problem("shape-mismatch", message, "bottom", index)


def read_truth(layer: Layer, param: Message, bottoms: Sequence[Array]) -> Truth:
    """From the last bottom. A row whose image is -1 holds no object."""
    last = len(bottoms) - 1
    check_rows(layer, [bottom.shape for bottom in bottoms], last, TRUTH_WIDTH, "ground truth")
    rows = bottoms[last].reshape(-1, TRUTH_WIDTH)
    rows = rows[rows[:, 0] > -1]
    labels = np.trunc(rows[:, 1])
    for label, first in zip(*np.unique(labels, return_index=True), strict=True):
        if fault := label_fault(label, param):
            message = f"gets an object in image {rows[first, 0]:g} of its batch with {fault}"
            raise layer.problem("bad-label", message, "bottom", last, help=LABEL_ADVICE)
    return Truth(np.trunc(rows[:, 0]), labels.astype(np.intp), rows[:, 3:7], rows[:, 7] != 0)
