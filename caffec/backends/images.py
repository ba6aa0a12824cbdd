"""A batch of images that a data layer leaves as bytes, for a device to crop and normalise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffec.ir.types import Array, Shape


@dataclass(frozen=True, eq=False)
class ByteImages:
    """It stands for (pixels - mean) * scale, cropped to `shape` and perhaps mirrored. `np.asarray` works that out."""

    shape: Shape
    # Contiguous, as (image, channel, row, column); or if `interleaved`, with the channel last.
    pixels: Array
    interleaved: bool
    # For each image, as int32: its crop's top row and left column, and whether it is mirrored.
    places: Array
    # Contiguous, in the batch's type. It broadcasts to one whole image of (channel, row, column).
    mean: Array
    scale: float
    compute_on_host: Callable[[], Array]

    @property
    def parts(self) -> list[Array]:
        return [self.pixels, self.places, self.mean]

    def copy(self) -> Array:
        return self.compute_on_host()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.compute_on_host(), dtype)
