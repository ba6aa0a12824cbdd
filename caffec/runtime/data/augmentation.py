"""What SSD does to an annotated image before `Transform` has it: distort, expand and crop, with its objects."""

import math
from typing import NamedTuple

import numpy as np

from caffec import proto
from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape
from caffec.layers.forks.ssd.boxes import areas, intersections, project, share
from caffec.layers.forks.ssd.prior_box import is_faceboxes
from caffec.runtime.data.crop_sampling import CropSampling
from caffec.runtime.data.distortion import Distortion
from caffec.runtime.data.draws import Purpose, fractions
from caffec.runtime.data.images import to_bytes
from caffec.runtime.data.transform import BLOCK, Place, Transform
from caffec.runtime.data.yolo_data import Jitter

# An object is a row of (label, instance, left, top, right, bottom, difficult).
OBJECT_WIDTH = 7
BOX = np.s_[:, 2:6]
# The fork does not expand by less.
_MIN_EXPANSION = 1.01
# FaceBoxes drops faces that are no larger, in pixels.
_MIN_FACE_SIDE = 15
# In pixels. It keeps crops of one scale at one size.
_ROUNDING = 0.01


class _Area(NamedTuple):
    """In an image's pixels. It may reach outside the image."""

    top: int
    left: int
    height: int
    width: int

    def window(self, height: int, width: int) -> Array:
        """In fractions of an image of this size."""
        corners = [self.left, self.top, self.left + self.width, self.top + self.height]
        return np.array(corners, np.float32) / np.array([width, height] * 2, np.float32)


class Augmentation:
    """It works out which part of the image survives before it touches a pixel, and never builds the expanded image."""

    def __init__(self, layer: Layer, transform: Transform) -> None:
        param = self._param = layer.message.transform_param
        self._layer = layer
        self.transform = transform
        self._distortion = Distortion(layer) if param.HasField("distort_param") else None
        pads = bool(transform.resizing and transform.resizing.mode == "FIT_LARGE_SIZE_AND_PAD")
        self._sampling = Jitter(layer, pads) if Jitter.is_wanted(layer) else CropSampling(layer)
        self._emit_type = param.HasField("emit_constraint") and proto.enum_name(param.emit_constraint, "emit_type")
        self._is_faceboxes = is_faceboxes(layer)
        if not 1 <= param.expand_param.max_expand_ratio < math.inf:
            raise layer.problem("bad-value", "needs a max_expand_ratio of 1 or more", BLOCK, "expand_param")
        means = transform.mean_values if transform.mean_image is None else transform.mean_image
        self._filling = means.mean((1, 2)) if len(means) else np.zeros(1)

    def __call__(self, pixels: Array, objects: Array, number: int, seed: int, name: str) -> tuple[Array, Array]:
        """`pixels` is (height, width, channels), and `number` the record's place in the stream."""
        height, width, channels = pixels.shape
        area = _Area(0, 0, height, width)
        if expanded := self._expand(height, width, number, seed):
            area, objects = expanded, self._emit(objects, expanded.window(height, width), height, width)
        crop = self._sampling.choose(objects[BOX], area.height, area.width, number, seed)
        if crop is not None:
            # The objects follow the crop's whole pixels, and so stay on what they mark.
            part = _in_pixels(crop, area.height, area.width)
            objects = self._emit(objects, part.window(area.height, area.width), area.height, area.width)
            area = part._replace(top=area.top + part.top, left=area.left + part.left)

        top, left = max(area.top, 0), max(area.left, 0)
        visible = pixels[top : max(area.top + area.height, 0), left : max(area.left + area.width, 0)]
        if self._distortion and visible.size:
            visible = self._distortion(visible, number, seed, name)
        if visible.shape[:2] == area[2:]:
            return visible, objects
        self._layer.check_size((area.height, area.width, channels))
        self.transform.check_mean_values(channels)
        canvas = np.empty((area.height, area.width, channels), pixels.dtype)
        # A row at a time is many times faster than a pixel at a time.
        canvas[0] = to_bytes(self._filling) if pixels.dtype == np.uint8 else self._filling
        canvas[1:] = canvas[0]
        canvas[top - area.top :, left - area.left :][: visible.shape[0], : visible.shape[1]] = visible
        return canvas, objects

    def _expand(self, height: int, width: int, number: int, seed: int) -> _Area | None:
        param = self._param.expand_param
        if param.max_expand_ratio < _MIN_EXPANSION:
            return None
        chance, size, row, column = fractions(seed, Purpose.EXPANSION, 4, number).tolist()
        if chance >= param.prob:
            return None
        ratio = 1 + size * (param.max_expand_ratio - 1)
        rows, columns = int(height * ratio), int(width * ratio)
        return _Area(-int(row * (rows - height)), -int(column * (columns - width)), rows, columns)

    def follow(self, objects: Array, before: Shape, resized: Shape, cropped: Shape, place: Place) -> Array:
        """The objects after `Transform`, given the image's height and width at each of its stages."""
        resizing, (top, left, is_mirrored) = self.transform.resizing, place
        window = _Area(top, left, *cropped).window(*resized)
        if resizing:
            objects = objects.copy()
            objects[BOX] = resizing.move(objects[BOX], *before)
        objects = self._emit(objects, window, *resized)
        if is_mirrored:
            objects[:, [2, 4]] = 1 - objects[:, [4, 2]]
        if resizing:
            objects[BOX] = resizing.rescale(objects[BOX], window, *before)
        return objects

    def _emit(self, objects: Array, window: Array, height: int, width: int) -> Array:
        """Those that a window on an image of this size keeps, in fractions of the window. None has an area of 0."""
        boxes, constraint = objects[BOX], self._param.emit_constraint
        moved = objects.copy()
        moved[BOX] = project(boxes, window)
        kept = areas(moved[BOX]) > 0
        if self._emit_type == "MIN_OVERLAP":
            kept &= share(intersections(window[None], boxes)[0], areas(boxes)) > constraint.emit_overlap
        elif self._emit_type == "CENTER":
            centres = (boxes[:, :2] + boxes[:, 2:]) / 2
            kept &= ((centres >= window[:2]) & (centres <= window[2:])).all(1)
            if self._is_faceboxes:
                kept &= ((boxes[:, 2:] - boxes[:, :2]) * [width, height] > _MIN_FACE_SIDE).all(1)
        emitted: Array = moved[kept]
        return emitted


def _in_pixels(crop: Array, height: int, width: int) -> _Area:
    """At least one pixel, and none outside the image."""
    left, top, right, bottom = (crop * np.array([width, height] * 2, np.float32)).tolist()
    row, column = min(int(top), height - 1), min(int(left), width - 1)
    rows, columns = (max(1, int(side + _ROUNDING)) for side in (bottom - top, right - left))
    return _Area(row, column, min(rows, height - row), min(columns, width - column))
