"""Boxes as rows of (left, top, right, bottom), in fractions of the image unless said otherwise."""

from typing import NamedTuple

import numpy as np

from caffec import proto
from caffec.ir.types import Array
from caffec.proto import Message


def areas(boxes: Array, border: int = 0) -> Array:
    """A `border` of 1 is for pixels, where a box includes its last row and column. An inverted box has no area."""
    width, height = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
    return np.where((width >= 0) & (height >= 0), (width + border) * (height + border), 0)


def intersections(rows: Array, columns: Array, border: int = 0) -> Array:
    """The area that each pair of boxes shares."""
    left, top, right, bottom = np.ascontiguousarray(columns.T)
    width = np.minimum(rows[:, 2:3], right) - np.maximum(rows[:, 0:1], left)
    height = np.minimum(rows[:, 3:4], bottom) - np.maximum(rows[:, 1:2], top)
    return np.where((width >= 0) & (height >= 0), (width + border) * (height + border), 0)


def share(part: Array, whole: Array) -> Array:
    """`part / whole`, and 0 where there is no part."""
    result: Array = np.divide(part, whole, out=np.zeros_like(part), where=part > 0)
    return result


def overlaps(rows: Array, columns: Array, border: int = 0) -> Array:
    """The intersection over union of each pair. Ties decide matches, so float32 rounds here just as in the fork."""
    shared = intersections(rows, columns, border)
    return share(shared, areas(rows, border)[:, None] + areas(columns, border) - shared)


def project(boxes: Array, window: Array) -> Array:
    """The parts of the boxes that lie in a window, in fractions of the window."""
    left, top, right, bottom = window
    width, height = right - left, bottom - top
    projected: Array = (boxes - np.array([left, top, left, top])) / np.array([width, height, width, height])
    return projected.clip(0, 1)


def letterbox(resize: Message, height: int, width: int) -> Array:
    """Where FIT_LARGE_SIZE_AND_PAD puts an image of this size."""
    stretch = width / height / (resize.width / resize.height)
    x, y = (1 - min(stretch, 1)) / 2, (1 - min(1 / stretch, 1)) / 2
    return np.array([x, y, 1 - x, 1 - y], np.float32)


def to_pixels(boxes: Array, height: int, width: int, resize: Message) -> Array:
    """From the net's input back to the image that `resize`, a ResizeParameter, made it from."""
    mode, sides = proto.enum_name(resize, "resize_mode"), np.array([width, height] * 2, np.float32)
    units = sides
    if mode == "FIT_SMALL_SIZE" and resize.height_scale and resize.width_scale:
        units = np.array([resize.width_scale, resize.height_scale] * 2, np.float32)
    elif mode == "FIT_LARGE_SIZE_AND_PAD":
        # The fork leaves a box that lies wholly in the padding where it is.
        frame = letterbox(resize, height, width)
        is_inside = (boxes[:, :2] < frame[2:]) & (boxes[:, 2:] > frame[:2])
        boxes = np.where(is_inside.all(1, keepdims=True), project(boxes, frame), boxes)
    pixels: Array = np.clip(boxes * units, 0, sides)
    return pixels


class Coding(NamedTuple):
    """How a net states a box as offsets from a prior. `priors` is the boxes and then their variances: (2, count, 4)."""

    code_type: str
    # Whether the offsets are left unscaled by the variances.
    variance_in_target: bool

    def decode(self, offsets: Array, priors: Array) -> Array:
        corners, variances = priors
        moves = offsets if self.variance_in_target else offsets * variances
        sizes = corners[:, 2:] - corners[:, :2]
        if self.code_type == "CENTER_SIZE":
            centres = _centres(corners) + moves[:, :2] * sizes
            halves = np.exp(moves[:, 2:]) * sizes / 2
            return np.hstack([centres - halves, centres + halves])
        boxes: Array = corners + (moves if self.code_type == "CORNER" else moves * np.tile(sizes, 2))
        return boxes

    def encode(self, boxes: Array, priors: Array) -> Array:
        corners, variances = priors
        sizes = corners[:, 2:] - corners[:, :2]
        if self.code_type == "CENTER_SIZE":
            shifts = (_centres(boxes) - _centres(corners)) / sizes
            moves = np.hstack([shifts, np.log((boxes[:, 2:] - boxes[:, :2]) / sizes)])
        else:
            moves = (boxes - corners) / (1 if self.code_type == "CORNER" else np.tile(sizes, 2))
        return moves if self.variance_in_target else moves / variances


def _centres(boxes: Array) -> Array:
    centres: Array = (boxes[:, :2] + boxes[:, 2:]) / 2
    return centres
