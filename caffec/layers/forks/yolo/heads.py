"""How a YOLO head lays out its predictions, and the boxes that they stand for.

A prediction is 4 numbers for its box, 1 for whether it holds an object, and 1 for each class. A box is (x, y, width,
height) with its centre first, in shares of the image.
"""

import math
from collections.abc import Sequence

import numpy as np

from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape, shape_text

OBJECT, CLASSES = 4, 5


def sigmoid(x: Array) -> Array:
    y: Array = 1 / (1 + np.exp(-x))
    return y


def softmax(x: Array) -> Array:
    grown = np.exp(x - x.max(axis=-1, keepdims=True))
    y: Array = grown / grown.sum(axis=-1, keepdims=True)
    return y


def read_anchors(layer: Layer, block: str, chosen: Sequence[int]) -> Array:
    """All the widths and heights in `biases`, which must reach as far as the `chosen` ones."""
    biases, needed = getattr(layer.message, block).biases, 2 * max(chosen, default=0) + 2
    if not chosen:
        raise layer.problem("missing-field", "needs one anchor or more to each cell", block)
    if len(biases) < needed or not all(0 < each < math.inf for each in biases):
        message = f"needs at least {needed} positive biases: a width and a height for each anchor"
        raise layer.problem("missing-field", message, block, "biases")
    return np.array(biases[: len(biases) // 2 * 2]).reshape(-1, 2)


def check_head(layer: Layer, index: int, shape: Shape, anchors: int, classes: int) -> None:
    channels = anchors * (CLASSES + classes)
    if classes == 0 or len(shape) != 4 or shape[1] != channels or 0 in shape[2:]:
        message = f"needs a map of {channels} channels for {anchors} anchors and {classes} classes"
        advice = "the head's num_output is anchors * (5 + classes), with 1 class or more"
        raise layer.problem("shape-mismatch", f"{message}, but gets {shape_text(shape)}", "bottom", index, help=advice)


def by_cell(head: Array, anchors: int) -> Array:
    """A view with the axes (image, row, column, anchor, number of the prediction)."""
    images, channels, *grid = head.shape
    return head.reshape(images, anchors, channels // anchors, *grid).transpose(0, 3, 4, 1, 2)


def grid_size(cells: Array) -> Array:
    """The numbers of columns and of rows, as a box has them."""
    return np.array(cells.shape[2:0:-1])


def decode(cells: Array, anchors: Array) -> Array:
    """The boxes of predictions `by_cell`, given anchors whose sizes are in cells."""
    grid = grid_size(cells).astype(cells.dtype)
    corners = np.indices(cells.shape[1:3], cells.dtype)[::-1].transpose(1, 2, 0)[:, :, None]
    sizes = np.exp(cells[..., 2:4]) * anchors.astype(cells.dtype)
    return np.concatenate([(corners + sigmoid(cells[..., :2])) / grid, sizes / grid], axis=-1)


def edges(boxes: Array) -> tuple[Array, Array]:
    """Left and top, and right and bottom."""
    return boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2
