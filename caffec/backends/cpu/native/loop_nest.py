"""An index space of any strides as tasks, each a nest of three loops: cutting them, and running one."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter, Mask
from caffec.backends.cpu.native.codegen.values import HELD_AS, Val, select
from caffec.backends.cpu.native.launch import REMEMBERED_CUTS, Binder, Words, pieces
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Value
from caffec.ir.layout import Access, Order
from caffec.ir.types import ITEMSIZES, Array, Shape

DEPTH = 3
_TASK_ELEMENTS = 16384
_MAX_TASKS = 256
_MIN_FOLDED = 64
# When an operand is read across its rows, tasks are this narrow, so that the lines it touches stay in cache.
_TRANSPOSING_WIDTH = 128


class Loop(NamedTuple):
    size: int
    # One for each operand.
    strides: tuple[int, ...]
    reduced: bool = False


def merge_axes(shape: Shape, order: Order, strides: Sequence[Sequence[int]], reduced: Sequence[int] = ()) -> list[Loop]:
    """At least DEPTH loops, innermost first. The innermost is read as the last axis of `order` is."""
    loops: list[Loop] = []
    for axis in reversed(order):
        loop = Loop(shape[axis], tuple(each[axis] for each in strides), axis in reduced)
        inner = loops[-1] if loops else None
        if inner and loop.size == 1:
            continue
        if inner and inner.reduced == loop.reduced and loop.strides == tuple(inner.size * s for s in inner.strides):
            loops[-1] = inner._replace(size=inner.size * loop.size)
        elif (
            inner
            and inner.size == 1
            and inner.reduced == loop.reduced
            and all(map(_is_read_alike, inner.strides, loop.strides))
        ):
            loops[-1] = loop
        else:
            loops.append(loop)
    return loops + [Loop(1, (0,) * len(strides))] * (DEPTH - len(loops))


def _is_read_alike(stride: int, other: int) -> bool:
    """Whether code for the one reads along the other. Only strides of 0 and 1 can have code of their own."""
    return stride > 1 or stride == other


def across(axis: int, values: Sequence[Value]) -> list[Loop]:
    """The loops over all axes but one, in the order in which the first value lies in memory."""
    shape = values[0].shape
    order = tuple(each for each in values[0].layout.order if each != axis and shape[each] > 1)
    return merge_axes(shape, order, [value.layout.strides for value in values])


def piece_counts(loops: Sequence[Loop], transposing: bool, may_cut_reductions: bool = True, work: int = 1) -> list[int]:
    """Into how many pieces to cut each loop, if each position stands for `work` elements.

    It depends on shapes alone, and so does the order of sums.
    """
    counts = [1] * DEPTH + [loop.size for loop in loops[DEPTH:]]
    wanted = min(_MAX_TASKS, math.prod(loop.size for loop in loops) * work // _TASK_ELEMENTS)
    if transposing and not loops[0].reduced:
        counts[0] = math.ceil(loops[0].size / _TRANSPOSING_WIDTH)
    for level in reversed(range(DEPTH)):
        loop = loops[level]
        limit = loop.size
        if loop.reduced:
            # Each piece makes a partial result, which must be small beside what was folded into it.
            folded = math.prod(inner.size for inner in loops[: level + 1] if inner.reduced)
            limit = min(limit, folded // _MIN_FOLDED) if may_cut_reductions else 1
        more = max(1, wanted // math.prod(counts))
        counts[level] = max(1, min(limit, counts[level] * more))
    return counts


class Tasks(NamedTuple):
    """Each array has a row for each task."""

    # The trip counts of the DEPTH loops.
    sizes: Array
    # Where each operand starts.
    offsets: Array
    # Which of the `part_count` partial results of a reduction the task adds to.
    parts: Array
    part_count: int


def cut(loops: Sequence[Loop], counts: Sequence[int], lanes: int) -> Tasks:
    """The arrays are shared, and not to be changed."""
    return _cut(tuple(loops), tuple(counts), lanes)


@functools.lru_cache(REMEMBERED_CUTS)
def _cut(loops: tuple[Loop, ...], counts: tuple[int, ...], lanes: int) -> Tasks:
    if math.prod(counts) == 1:
        sizes = np.array([[loop.size for loop in loops[:DEPTH]]])
        return Tasks(sizes, np.zeros((1, len(loops[0].strides)), np.int64), np.zeros(1, np.int64), 1)
    cuts = [
        pieces(loop.size, count, 1 if level else lanes)
        for level, (loop, count) in enumerate(zip(loops, counts, strict=True))
    ]
    indices = np.indices([len(starts) for starts, _ in reversed(cuts)]).reshape(len(loops), -1)[::-1]
    starts = np.stack([starts[index] for (starts, _), index in zip(cuts, indices, strict=True)], axis=1)
    sizes = np.stack([sizes[index] for (_, sizes), index in zip(cuts[:DEPTH], indices, strict=False)], axis=1)
    parts, part_count = np.zeros(len(starts), np.int64), 1
    for loop, (each, _), index in zip(loops, cuts, indices, strict=True):
        if loop.reduced:
            parts, part_count = parts + index * part_count, part_count * len(each)
    return Tasks(sizes, starts @ np.array([loop.strides for loop in loops]), parts, part_count)


def launch(
    binder: Binder,
    function: int,
    words: Sequence[int],
    addresses: Sequence[int],
    loops: Sequence[Loop],
    tasks: Tasks,
    dtypes: Sequence[str] = (),
    scratch: int = 0,
) -> Launch:
    """The kernel reads its own `words`, and then a `Nest`. Without `dtypes`, all operands have the binder's."""
    itemsizes = np.array([ITEMSIZES[dtype] for dtype in dtypes]) if dtypes else binder.itemsize
    strides = [stride for loop in loops[:DEPTH] for stride in loop.strides]
    table = np.concatenate([tasks.sizes, tasks.offsets * itemsizes + addresses], axis=1)
    return binder.launch(function, [*words, *strides], table, scratch)


def launch_over(
    binder: Binder,
    function: int,
    words: Sequence[int],
    values: Sequence[Value],
    loops: Sequence[Loop],
    work: int = 1,
    transposing: bool = False,
) -> Launch:
    """Cut the loops into tasks, for operands that are these values, of whatever types."""
    tasks = cut(loops, piece_counts(loops, transposing, work=work), binder.lanes if loops[0].strides[0] == 1 else 1)
    addresses = [binder.address(value) for value in values]
    return launch(binder, function, words, addresses, loops, tasks, [value.dtype for value in values])


class Nest:
    """A task's loops, in a kernel. The innermost is left to the kernel: `length` elements, `steps` apart."""

    def __init__(self, k: Emitter, arguments: Words, task: Words, operands: int, elements: Sequence[Any] = ()) -> None:
        self._k, self._elements = k, elements or [k.real] * operands
        self.steps, self.row_strides, self._outer = (arguments.take(operands) for _ in range(DEPTH))
        self.length, self.height, self._planes = task.take(DEPTH)
        # Of the row that `rows` has come to, among those of its plane.
        self.row = k.integer(0)
        self._starts = task.take(operands)
        self._row_visits = select(self.row_strides[-1].equals(0), self.height, 1)
        # How often the task comes to each row of the last operand.
        self.visits = self._row_visits * select(self._outer[-1].equals(0), self._planes, 1)

    def rows(self) -> Iterator[tuple[list[Val], Val]]:
        """Each operand's address for one row, and how often the task has been there before in the last operand."""
        k, middle, outer = self._k, self.row_strides, self._outer
        for i in k.range(0, self._planes):
            for j in k.range(0, self.height):
                self.row = j
                operands = zip(self._starts, outer, middle, self._elements, strict=True)
                row = [k.advance(start, i * a + j * b, element) for start, a, b, element in operands]
                yield row, select(outer[-1].equals(0), i * self._row_visits, 0) + select(middle[-1].equals(0), j, 0)


def load_along(k: Emitter, address: Val, index: Val, access: Access, step: Val, mask: Mask, dtype: str) -> Val:
    """A vector of an operand's elements along the innermost loop."""
    element = HELD_AS[dtype]
    if access is Access.STRIDED:
        return k.gather(address, index * step, step, mask, element)
    return k.load(address, index, mask, element) if access is Access.UNIT else k.splat(k.scalar(address, 0, element))
