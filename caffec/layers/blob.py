"""Blobs as pycaffe shows them, for Python layers and for scripts."""

import math
import operator
from typing import SupportsIndex

import numpy as np

from caffec.diagnostics import Diagnostic
from caffec.ir.net import MAX_AXES, MAX_ELEMENTS
from caffec.ir.types import Array, Shape, shape_text


class Blob:
    """Data and a gradient of one shape, zeros at first.

    As in Caffe, `data` and `diff` are views that cannot be assigned to, and they stay live until the blob
    outgrows its memory. A blob that has never been given a shape has no axes and yet no elements.
    """

    def __init__(self, dtype: str = "float32") -> None:
        self._dtype = dtype
        self._shape: Shape = ()
        self._count = 0
        self._capacity = 1
        # Each is allocated when it is first looked at.
        self._buffers: dict[str, Array] = {}

    def reshape(self, *dims: SupportsIndex) -> None:
        """The contents stay, in row order, unless the blob grows past the largest size it has had."""
        shape = tuple(operator.index(dim) for dim in dims)
        count = math.prod(shape)
        if any(size < 0 for size in shape) or count > MAX_ELEMENTS or len(shape) > MAX_AXES:
            limits = f"a blob has no negative sizes, and at most {MAX_AXES} axes and {MAX_ELEMENTS} elements"
            raise Diagnostic("bad-shape", f"a blob cannot have the shape {shape_text(shape)}", help=limits)
        if count > self._capacity:
            self._capacity, self._buffers = count, {}
        self._shape, self._count = shape, count

    def load(self, array: Array) -> None:
        """Take the array's shape, and copy its numbers into `data`."""
        self.reshape(*array.shape)
        self.data[...] = array

    @property
    def data(self) -> Array:
        return self._view("data")

    @property
    def diff(self) -> Array:
        return self._view("diff")

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def count(self) -> int:
        return self._count

    @property
    def num(self) -> int:
        return self._legacy_size(0)

    @property
    def channels(self) -> int:
        return self._legacy_size(1)

    @property
    def height(self) -> int:
        return self._legacy_size(2)

    @property
    def width(self) -> int:
        return self._legacy_size(3)

    def _legacy_size(self, axis: int) -> int:
        if len(self.shape) > 4:
            message = f"a blob of shape {shape_text(self.shape)} has no num, channels, height or width"
            raise Diagnostic("bad-axis", message, help="use its shape")
        return self.shape[axis] if axis < len(self.shape) else 1

    def _view(self, name: str) -> Array:
        if name not in self._buffers:
            self._buffers[name] = np.zeros(self._capacity, self._dtype)
        return self._buffers[name][: math.prod(self.shape)].reshape(self.shape)


def same_bits(first: Array, second: Array) -> bool:
    """Unlike equality, it holds of a NaN that nobody has touched."""
    bits = f"u{first.itemsize}"
    return bool((first.reshape(-1).view(bits) == second.reshape(-1).view(bits)).all())


class BlobList(list[Blob]):
    """A layer's params."""

    def __init__(self, dtype: str = "float32") -> None:
        super().__init__()
        self._dtype = dtype

    def add_blob(self, *dims: SupportsIndex) -> None:
        blob = Blob(self._dtype)
        blob.reshape(*dims)
        self.append(blob)
