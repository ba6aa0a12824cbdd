"""Reshapes, transpositions and broadcasts, put off until a layer must read them.

A chain of them often cancels, or adds up to a shuffle. Only what remains of it needs a Permute.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from caffec.compiler.rewrites.spelling import basic, shuffles
from caffec.compiler.rewrites.spelling.draft import Blob, Draft, unary
from caffec.compiler.rewrites.spelling.refusals import Unspellable
from caffec.ir.types import Array, Shape

# Nested loops over a blob's elements, outermost first, each a count and a stride.
Loops = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class View:
    """The elements of `source` in the order of `loops`, as an array of `shape`."""

    source: Blob
    shape: Shape
    loops: Loops
    # The operator that it is owed to.
    label: str = field(default="", compare=False)
    # The shapes that it had while its elements were still in order.
    shapes: tuple[Shape, ...] = field(default=(), compare=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_permuted(self) -> bool:
        strides = [stride for _, stride in self.loops if stride]
        return strides != sorted(strides, reverse=True)

    @property
    def is_in_order(self) -> bool:
        return self.loops == _in_order(self.source.shape)


# An array is a constant.
Tensor = Blob | View | Array


def _merged(loops: Iterable[tuple[int, int]]) -> Loops:
    merged: list[tuple[int, int]] = []
    for count, stride in loops:
        if merged and merged[-1][1] == count * stride:
            merged[-1] = merged[-1][0] * count, stride
        elif count > 1:
            merged.append((count, stride))
    return tuple(merged)


def _in_order(shape: Shape) -> Loops:
    return _merged([(math.prod(shape), 1)])


def _permuted(shape: Shape, order: Sequence[int]) -> Loops:
    return _merged((shape[axis], math.prod(shape[axis + 1 :])) for axis in order)


def _view(x: Blob | View) -> View:
    return x if isinstance(x, View) else View(x, x.shape, _in_order(x.shape), x.draft.label, (x.shape,))


def _simplest(view: View) -> Blob | View:
    return view.source if view.is_in_order and view.shape == view.source.shape else view


def _loops_by_axis(view: View) -> list[Loops] | None:
    """None if an axis ends in the middle of a loop that it does not divide."""
    pending, axes = list(view.loops), []
    for size in view.shape:
        loops = []
        while size > 1:
            count, stride = pending.pop(0)
            if count > size and count % size == 0:
                pending.insert(0, (count // size, stride))
                count, stride = size, stride * (count // size)
            if size % count:
                return None
            loops.append((count, stride))
            size //= count
        axes.append(tuple(loops))
    return axes


def _with_axes(x: Blob | View) -> tuple[View, list[Loops]]:
    view = _view(x)
    axes = _loops_by_axis(view)
    return _with_axes(stored(view)) if axes is None else (view, axes)


def _rearranged(view: View, shape: Shape, axes: Iterable[Loops]) -> Blob | View:
    label = view.label if view.is_permuted else view.source.draft.label
    return _simplest(replace(view, shape=shape, loops=_merged(itertools.chain(*axes)), label=label))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    view = replace(_view(x), shape=tuple(shape))
    if view.is_in_order:
        return _simplest(replace(view, shapes=(*view.shapes, view.shape), label=view.source.draft.label))
    for before in view.shapes:
        for loops, spelling in _shuffles(before, view.shape):
            if loops == view.loops:
                return spelling(basic.reshape(view.source, before))
    return view


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if isinstance(x, np.ndarray):
        return x.transpose(order)
    view, axes = _with_axes(x)
    return _rearranged(view, tuple(view.shape[axis] for axis in order), (axes[axis] for axis in order))


def with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else reshape(x, (1,) * (rank - x.ndim) + x.shape)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    """By NumPy's rules."""
    x = with_rank(x, len(shape))
    if isinstance(x, np.ndarray):
        return np.broadcast_to(x, shape)
    if x.shape == shape:
        return x
    view, axes = _with_axes(x)
    return _rearranged(view, shape, (loops or ((size, 0),) for loops, size in zip(axes, shape, strict=True)))


def compact(x: Tensor) -> Tensor:
    """With 1 for the size of each axis along which it only repeats."""
    if isinstance(x, np.ndarray):
        return np.asarray(x[tuple(slice(None if stride else 1) for stride in x.strides)])
    axes = _loops_by_axis(x) if isinstance(x, View) else None
    if isinstance(x, Blob) or axes is None:
        return x
    axes = [loops if any(stride for _, stride in loops) else () for loops in axes]
    shape = tuple(size if loops else 1 for size, loops in zip(x.shape, axes, strict=True))
    return _simplest(replace(x, shape=shape, loops=_merged(itertools.chain(*axes))))


def stored_order(x: Tensor) -> tuple[list[int], Callable[[Tensor], Tensor]]:
    """The order of axes that undoes a transposition, and what applies it again to a result.

    Work done between the two needs no Permute, if a later transposition undoes that in turn.
    """
    order = list(range(x.ndim))
    axes = _loops_by_axis(x) if isinstance(x, View) and x.is_permuted else None
    if not isinstance(x, View) or axes is None or any(len(loops) > 1 for loops in axes):
        return order, lambda y: y
    strides = {axis: loops[0][1] for axis, loops in enumerate(axes) if loops and loops[0][1]}
    for place, axis in zip(strides, sorted(strides, key=lambda axis: -strides[axis]), strict=True):
        order[place] = axis

    def restore(y: Tensor) -> Tensor:
        y = transpose(y, [order.index(axis) for axis in range(x.ndim)])
        return replace(y, label=x.label) if isinstance(y, View) and y.is_permuted else y

    return order, restore


def draft_of(*tensors: Tensor) -> Draft:
    return next(_view(x).source.draft for x in tensors if not isinstance(x, np.ndarray))


def stored(x: Tensor, draft: Draft | None = None) -> Blob:
    """The blob that holds it. A constant needs the `draft`."""
    if isinstance(x, Blob):
        return x
    if isinstance(x, np.ndarray):
        if draft is None:
            raise Unspellable("works on a constant")
        return draft.add("Parameter", [], [x.shape], [x], parameter_param={"shape": {"dim": x.shape}})[0]
    draft = x.source.draft
    if x not in draft.known:
        reader, draft.label = draft.label, x.label
        try:
            draft.known[x] = _store(x)
        except Unspellable as refusal:
            refusal.label = refusal.label or x.label
            raise
        finally:
            draft.label = reader
    return draft.known[x]


def _store(view: View) -> Blob:
    if view.is_in_order:
        return basic.reshape(view.source, view.shape)
    if all(stride for _, stride in view.loops):
        return basic.reshape(_permute(view), view.shape)
    if compact(view).shape == view.shape:
        # Some axis both repeats and moves on, so each loop becomes an axis of its own.
        batch = (1,) * (view.shape[0] == 1)
        view, shape = replace(view, shape=(*batch, *(count for count, _ in view.loops))), view.shape
        return basic.reshape(_store(view), shape)
    y = stored(compact(view))
    for axis in reversed(range(view.ndim)):
        y = basic.tile(y, axis, view.shape[axis] // y.shape[axis])
    return y


def _permute(view: View) -> Blob:
    x = view.source
    # A channel shuffle may end in another shape, and may take the batch for more channels.
    for shape in [x.shape, (1, math.prod(x.shape[:2]), *x.shape[2:])] if x.ndim > 2 else []:
        for loops, spelling in _shuffles(shape, shape):
            if loops == view.loops:
                return spelling(basic.reshape(x, shape))
    orders = itertools.permutations(range(x.ndim)) if x.ndim <= 4 else ()
    order = next((each for each in orders if _permuted(x.shape, each) == view.loops), None)
    if order is None:
        batch = [(1, math.prod(x.shape))] * (x.shape[0] == 1)
        loops = (*batch, *view.loops)
        by_stride = sorted(loops, key=lambda loop: -loop[1])
        x, order = basic.reshape(x, tuple(count for count, _ in by_stride)), tuple(map(by_stride.index, loops))
    return unary("Permute", x, tuple(x.shape[axis] for axis in order), permute_param={"order": order})


def _shuffles(before: Shape, after: Shape) -> Iterator[tuple[Loops, Callable[[Blob], Blob]]]:
    """The shuffles that lead from one shape to the other, each with the order in which it reads."""
    if before == after and len(before) > 1:
        batch, channels, pixels = *before[:2], math.prod(before[2:])
        for groups in (each for each in range(2, channels // 2 + 1) if channels % each == 0):
            loops = _permuted((batch, groups, channels // groups, pixels), (0, 2, 1, 3))
            yield loops, functools.partial(shuffles.shuffle_channels, groups=groups)
    if not len(before) == len(after) == 4 or before[0] != after[0] or before[2:] == after[2:]:
        return
    grows = after[2] * after[3] > before[2] * before[3]
    (batch, _, height, width), large = (before, after) if grows else (after, before)
    if large[2] % height or large[3] % width:
        return
    channels, block = large[1], (large[2] // height, large[3] // width)
    size, blocks = math.prod(block), (batch, channels, height, block[0], width, block[1])
    if not grows:
        yield _permuted(blocks, (0, 1, 3, 5, 2, 4)), lambda x: shuffles.unshuffle_pixels(x, block)
        yield (
            _permuted(blocks, (0, 3, 5, 1, 2, 4)),
            lambda x: shuffles.shuffle_channels(shuffles.unshuffle_pixels(x, block), channels),
        )
    elif before[1] == channels:
        loops = _merged([(batch * channels * height, width), (block[0], 0), (width, 1), (block[1], 0)])
        yield loops, lambda x: shuffles.repeat_pixels(x, block)
    elif before[1] == channels * size:
        yield (
            _permuted((batch, channels, *block, height, width), (0, 1, 4, 2, 5, 3)),
            lambda x: shuffles.shuffle_pixels(x, block),
        )
        yield (
            _permuted((batch, *block, channels, height, width), (0, 3, 4, 1, 5, 2)),
            lambda x: shuffles.shuffle_pixels(shuffles.shuffle_channels(x, size), block),
        )
