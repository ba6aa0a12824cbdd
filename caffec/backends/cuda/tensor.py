"""A value as a kernel sees it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from caffec.ir.layout import Layout, Order, row_major
from caffec.ir.types import ITEMSIZES, Shape


class Tensor(NamedTuple):
    """The address counts bytes, and the strides count elements."""

    address: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: str

    @classmethod
    def packed(cls, address: int, shape: Shape, dtype: str, order: Order | None = None) -> Tensor:
        return cls(address, shape, Layout.packed(shape, order or row_major(len(shape))).strides, dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """Its first address, and the one after its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.address, self.address + (reach + 1) * self.itemsize

    def overlaps(self, other: Tensor) -> bool:
        return self.span[0] < other.span[1] and other.span[0] < self.span[1]

    def lies_in(self, order: Order) -> bool:
        """Whether it is dense with its axes in this order. An axis of one element may have any stride."""
        strides = zip(self.shape, self.strides, Layout.packed(self.shape, order).strides, strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in strides)

    def reshaped(self, *shape: int) -> Tensor:
        """Only for a tensor that is packed in row-major order."""
        return Tensor.packed(self.address, shape, self.dtype)

    def with_axes(self, axes: Iterable[int]) -> Tensor:
        """These axes in this order, and the first position of any other."""
        axes = list(axes)
        return self._replace(
            shape=tuple(self.shape[axis] for axis in axes), strides=tuple(self.strides[axis] for axis in axes)
        )

    def narrowed(self, start: int, size: int) -> Tensor:
        """A stretch of the first axis."""
        address = self.address + start * self.strides[0] * self.itemsize
        return self._replace(address=address, shape=(size, *self.shape[1:]))

    def at(self, index: int) -> Tensor:
        """One position of the first axis, which disappears."""
        return self.narrowed(index, 1).with_axes(range(1, len(self.shape)))

    def along(self, axis: int, shape: Shape) -> Tensor:
        """This vector laid along one axis of a shape, and repeated along the others."""
        return self._replace(shape=shape, strides=tuple(self.strides[0] * (n == axis) for n in range(len(shape))))

    def repeated(self, count: int) -> Tensor:
        """With a new first axis, along which nothing changes."""
        return self._replace(shape=(count, *self.shape), strides=(0, *self.strides))

    def transposed(self) -> Tensor:
        """With the last two axes swapped."""
        *leading, rows, columns = range(len(self.shape))
        return self.with_axes([*leading, columns, rows])
