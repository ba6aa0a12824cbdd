"""NVCaffe's augmentation: each image is resized and stretched at random before it is cropped."""

import math
from collections.abc import Callable

import numpy as np

from caffec.ir.net import TRAIN, Layer
from caffec.ir.types import Array, Shape
from caffec.proto import Message, enum_name
from caffec.runtime.data.datums import Images
from caffec.runtime.data.draws import Purpose, draw
from caffec.runtime.data.images import MAX_SIDE, resize
from caffec.runtime.data.loader import Workers

_BLOCK = "transform_param"
_RANGES = ("img_rand_resize", "rand_resize_ratio", "vertical_stretch", "horizontal_stretch")
# One for each range, one for the side of a square that grows, and two for the crop.
_DRAWS = len(_RANGES) + 3
_RESOLUTION = 2**32


class RandomResize:
    """Gives images that are already cropped."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._param = layer.message.transform_param
        self._crop = int(self._param.crop_size)
        if not self._crop:
            raise layer.problem("missing-field", "resizes at random, so it needs a crop_size", _BLOCK)
        self._ranges = [tuple(getattr(self._param, f"{name}_{end}") for end in ("lower", "upper")) for name in _RANGES]
        for name, (lower, upper) in zip(_RANGES, self._ranges, strict=True):
            if not 0 <= lower <= upper <= MAX_SIDE:
                message = f"needs {name}_lower to be from 0 to {name}_upper, and that at most {MAX_SIDE}"
                raise layer.problem("bad-resize", message, _BLOCK, f"{name}_lower")

    @staticmethod
    def is_wanted(param: Message) -> bool:
        return any(param.HasField(f"{name}_{end}") for name in _RANGES for end in ("lower", "upper"))

    def centre(self, image: Array) -> Array:
        top, left = (max(side - self._crop, 0) // 2 for side in image.shape[1:])
        return image[:, top : top + self._crop, left : left + self._crop]

    def output_shape(self, shape: Shape, name: str) -> Shape:
        if self._crop > min(shape[1:]) and not self._param.allow_upscale:
            text = f"has a crop_size of {self._crop}, but {name} is only {shape[1]} by {shape[2]}"
            raise self._layer.problem("crop-too-large", text, _BLOCK, "crop_size", help="set allow_upscale")
        return shape[0], self._crop, self._crop

    def __call__(
        self, images: Images, numbers: Array, seed: int, workers: Workers, name: Callable[[int], str]
    ) -> list[Array]:
        counters = numbers[:, None] * _DRAWS + np.arange(_DRAWS)
        shares = (draw(seed, Purpose.RANDOM_RESIZE, counters, _RESOLUTION) / _RESOLUTION).tolist()
        return workers.map(lambda index: self._cropped(images[index], shares[index], name(index)), range(len(images)))

    def _cropped(self, image: Array, shares: list[float], name: str) -> Array:
        self.output_shape(image.shape, name)
        *for_size, down, across = shares
        height, width = self._size(image.shape[1], image.shape[2], for_size)
        if (height, width) != image.shape[1:]:
            shrinks = height <= image.shape[1] and width <= image.shape[2]
            method = enum_name(self._param, "interpolation_algo_down" if shrinks else "interpolation_algo_up")
            image = resize(image.transpose(1, 2, 0), height, width, method).transpose(2, 0, 1)
        if self._layer.phase != TRAIN:
            return self.centre(image)
        top, left = int(down * (height - self._crop + 1)), int(across * (width - self._crop + 1))
        return image[:, top : top + self._crop, left : left + self._crop]

    def _size(self, height: int, width: int, shares: list[float]) -> Shape:
        (least, most), (least_ratio, most_ratio), *stretches = self._ranges
        for_side, for_ratio, for_square, *for_stretches = shares
        short = least + int(for_side * (most - least + 1)) if least else min(height, width)
        sides = [side * short / min(height, width) for side in (height, width)]
        if least_ratio >= 1 and most_ratio > 1:
            is_wide = width > height if width != height else for_square < 0.5
            sides[is_wide] = short * (least_ratio + for_ratio * (most_ratio - least_ratio))
        for axis, ((lower, upper), share) in enumerate(zip(stretches, for_stretches, strict=True)):
            sides[axis] *= lower + share * (upper - lower) if lower else 1
        limits = (MAX_SIDE, MAX_SIDE) if self._param.allow_upscale else (height, width)
        pairs = zip(sides, limits, strict=True)
        return tuple(max(min(math.floor(side + 0.5), limit), self._crop) for side, limit in pairs)
