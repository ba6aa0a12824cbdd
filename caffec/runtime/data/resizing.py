"""SSD's `resize_param` in `transform_param`: what it does to an image, and to the boxes on it."""

import numpy as np

from caffec import proto
from caffec.ir.net import Layer
from caffec.ir.types import Array
from caffec.layers.forks.ssd.boxes import letterbox
from caffec.proto import Message
from caffec.runtime.data.draws import Purpose, fractions
from caffec.runtime.data.images import MAX_SIDE, opencv, per_channel, resize

_PATH = ("transform_param", "resize_param")
_BORDERS = {"CONSTANT": "BORDER_CONSTANT", "MIRRORED": "BORDER_REFLECT_101", "REPEAT_NEAREST": "BORDER_REPLICATE"}


class Resizing:
    def __init__(self, layer: Layer, param: Message) -> None:
        self._param = param
        self._layer = layer
        self.mode = proto.enum_name(param, "resize_mode")
        if not all(0 < side <= MAX_SIDE for side in (param.height, param.width)):
            raise layer.problem("bad-resize", f"needs a height and a width from 1 to {MAX_SIDE} to resize to", *_PATH)
        self._interpolations = [param.Interp_mode.Name(each) for each in param.interp_mode] or ["LINEAR"]

    def size(self, height: int, width: int) -> tuple[int, int]:
        """The height and width that an image gets."""
        return self._fitted(height, width) if self.mode == "FIT_SMALL_SIZE" else (self._param.height, self._param.width)

    def _fitted(self, height: int, width: int) -> tuple[int, int]:
        """Before any padding. The fork rounds down in float32, which decides the size of the net's input."""
        param, real = self._param, np.float32
        if self.mode == "WARP":
            return param.height, param.width
        aspect, wanted = real(width) / real(height), real(param.width) / real(param.height)
        if aspect < wanted if self.mode == "FIT_SMALL_SIZE" else aspect > wanted:
            fitted = max(1, int(real(param.width) / aspect)), param.width
        else:
            fitted = param.height, max(1, int(aspect * real(param.height)))
        self._layer.check_limit(max(fitted), 4 * MAX_SIDE, "would stretch an image to {} pixels", *_PATH)
        return fitted if self.mode == "FIT_SMALL_SIZE" else (min(fitted[0], param.height), min(fitted[1], param.width))

    def __call__(self, pixels: Array, number: int, seed: int) -> Array:
        """`pixels` is (height, width, channels), and `number` the record's place in the stream."""
        cv2, param, choices = opencv(), self._param, self._interpolations
        choice = int(fractions(seed, Purpose.INTERPOLATION, 1, number)[0] * len(choices)) if choices[1:] else 0
        height, width = self._fitted(*pixels.shape[:2])
        pixels = resize(pixels, height, width, f"INTER_{choices[choice]}")
        if self.mode != "FIT_LARGE_SIZE_AND_PAD":
            return pixels
        rows, columns = param.height - height, param.width - width
        margins = (rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)
        border = getattr(cv2, _BORDERS[proto.enum_name(param, "pad_mode")])
        fill = per_channel(self._layer, param.pad_value or [0], pixels, *_PATH, "pad_value")
        return np.atleast_3d(cv2.copyMakeBorder(pixels, *margins, border, value=fill.tolist()))

    def move(self, boxes: Array, height: int, width: int) -> Array:
        """Where the boxes on an image of this size are after resizing."""
        corner: Array | float = 0
        if self.mode == "FIT_LARGE_SIZE_AND_PAD":
            frame = letterbox(self._param, height, width)
            corner, boxes = np.tile(frame[:2], 2), boxes * np.tile(frame[2:] - frame[:2], 2)
        moved: Array = np.hstack([np.maximum(boxes[:, :2], 0), np.minimum(boxes[:, 2:], 1)]) + corner
        return moved

    def rescale(self, boxes: Array, window: Array, height: int, width: int) -> Array:
        """With `height_scale` and `width_scale`, boxes count in those many pixels, and not in the crop's sides."""
        param = self._param
        if self.mode != "FIT_SMALL_SIZE" or not (param.height_scale and param.width_scale):
            return boxes
        sides = np.array([width, height]) * max(param.height / height, param.width / width) * (window[2:] - window[:2])
        scaled: Array = boxes * np.tile(sides / [param.width_scale, param.height_scale], 2)
        return scaled
