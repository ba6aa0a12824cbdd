"""Where a value's elements lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from caffec.ir import opset
from caffec.ir.types import Shape

# Axes from the slowest varying in memory to the fastest.
Order = tuple[int, ...]

# Of every buffer, in bytes. It suits every vector width, and CUDA's libraries.
ALIGNMENT = 256


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


class Access(Enum):
    """How the elements along one axis are reached."""

    UNIT = "unit"
    SPLAT = "splat"
    STRIDED = "strided"


class Layout(NamedTuple):
    """Strides and offset count elements.

    `order` and `dense` follow from the graph's structure and never from a size that happens to be 1, and
    only they choose code. That is why a new batch or image size needs no new kernel.
    """

    order: Order
    strides: tuple[int, ...]
    offset: int = 0
    dense: bool = False

    @classmethod
    def packed(cls, shape: Shape, order: Order) -> Layout:
        strides, stride = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis] = stride
            stride *= shape[axis] or 1
        return cls(order, tuple(strides), 0, True)

    def access(self, axis: int) -> Access:
        if self.strides[axis] == 0:
            return Access.SPLAT
        return Access.UNIT if axis == self.order[-1] and self.strides[axis] == 1 else Access.STRIDED

    def viewed(self, view: opset.View) -> Layout:
        """The layout of a view of this value. Only a dense row-major value can be reshaped."""
        order, strides, offset, dense = self
        match view:
            case opset.Reshape(shape):
                return Layout.packed(shape, row_major(len(shape)))._replace(offset=offset)
            case opset.Transpose(axes):
                moved = tuple(axes.index(axis) for axis in order)
                return Layout(moved, tuple(strides[axis] for axis in axes), offset, dense)
            case opset.Slice(axis, start, _, step):
                stepped = (*strides[:axis], strides[axis] * step, *strides[axis + 1 :])
                still_dense = dense and axis == order[0] and step == 1
                return Layout(order, stepped, offset + start * strides[axis], still_dense)
            case opset.Broadcast(shape, axes):
                every = range(len(shape))
                new = tuple(axis for axis in every if axis not in axes)
                spread = tuple(strides[axes.index(axis)] if axis in axes else 0 for axis in every)
                return Layout(new + tuple(axes[axis] for axis in order), spread, offset)
        raise NotImplementedError(view)


def prevailing_order(layouts: Sequence[Layout]) -> Order:
    """Row-major order is only the default, so any other order wins. A broadcast has no say."""
    default = row_major(len(layouts[0].order))
    orders = [layout.order for layout in layouts if 0 not in layout.strides]
    return next((order for order in orders if order != default and len(order) == len(default)), default)


@dataclass(frozen=True)
class Need:
    """What a kernel asks of one input or output.

    With an `order`, its last axis is contiguous. If `dense`, the whole is. With neither, any strides do.
    """

    order: Order | None = None
    dense: bool = False
    # Whether one element repeated along the last axis will do too.
    splat: bool = False

    def met_by(self, layout: Layout) -> bool:
        if self.order is None:
            return layout.dense or not self.dense
        if self.dense or not self.order:
            return layout.dense and layout.order == self.order
        access = layout.access(self.order[-1])
        return access is Access.UNIT or (self.splat and access is Access.SPLAT)


ANY = Need()
