"""The free batch axis.

Shapes in the IR are concrete. So a net is expanded at three batch sizes: two give each number that differs as a
linear function of the batch, and the third confirms it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from caffec.export.onnx.image import Free, ImageAxes, SizeIsFixed
from caffec.export.onnx.tensors import FLOAT, Tensor, cast, floats, integers, narrow, node, zeros_like
from caffec.ir.types import Array, Shape


@dataclass(frozen=True)
class Linear:
    """slope * batch + offset, or one over that."""

    slope: Fraction
    offset: Fraction
    inverted: bool = False

    def at(self, batch: int) -> Fraction:
        return self.slope * batch + self.offset


BATCH = Linear(Fraction(1), Fraction(0))
Size = int | Linear | Free
Sizes = tuple[Size, ...]


def fixed(sizes: Sequence[Size]) -> Shape:
    whole = tuple(size for size in sizes if isinstance(size, int))
    if len(whole) < len(sizes):
        is_batch = any(isinstance(size, Linear) for size in sizes)
        raise SizeIsFixed("slides a window along the batch axis" if is_batch else "is made for one height and width")
    return whole


@dataclass(frozen=True)
class BatchAxis:
    """The free axis of each input that has one, and the sizes to try it at."""

    inputs: Mapping[str, int] = dataclasses.field(default_factory=dict)
    probes: tuple[int, ...] = (1,)
    # The net may need its batch to be a multiple of this.
    step: int = 1

    def shapes(self, declared: Mapping[str, Shape], batch: int) -> dict[str, Shape]:
        free = self.inputs.items()
        return {
            **declared,
            **{name: (*declared[name][:axis], batch, *declared[name][axis + 1 :]) for name, axis in free},
        }

    def size_in(self, shapes: Mapping[str, Shape]) -> int:
        return next((shapes[name][axis] for name, axis in self.inputs.items()), 0)

    def merge(self, samples: Sequence[Any]) -> Any:
        """One number, tuple or record for those seen at each probe, with a `Linear` wherever they differ."""
        first = samples[0]
        if all(sample is first or sample == first for sample in samples):
            return first
        if isinstance(first, Free):
            raise SizeIsFixed("has a size that follows from both the batch and the image")
        if isinstance(first, int | float):
            return self._fit(samples)
        if isinstance(first, tuple) and len(set(map(len, samples))) == 1:
            return tuple(self.merge(column) for column in zip(*samples, strict=True))
        if dataclasses.is_dataclass(first) and len(set(map(type, samples))) == 1:
            columns = {
                field.name: [getattr(each, field.name) for each in samples] for field in dataclasses.fields(first)
            }
            return type(samples[0])(**{name: self.merge(column) for name, column in columns.items()})
        raise SizeIsFixed("does other work at another batch size")

    def _fit(self, samples: Sequence[float]) -> Linear:
        if all(map(math.isfinite, samples)):
            exact = isinstance(samples[0], int)
            for inverted in (False,) if exact or 0 in samples else (False, True):
                points = [1 / Fraction(sample) if inverted else Fraction(sample) for sample in samples]
                slope = (points[1] - points[0]) / (self.probes[1] - self.probes[0])
                line = Linear(slope, points[0] - slope * self.probes[0], inverted)
                if math.isclose(line.at(self.probes[2]), points[2], rel_tol=0 if exact else 1e-6):
                    return line
        raise SizeIsFixed("has a size that is not linear in the batch size")


def candidate_axes(declared: Mapping[str, Shape]) -> Iterator[BatchAxis]:
    """In order of preference. Recurrent nets have time first and the batch second."""
    shaped = {name: shape for name, shape in declared.items() if shape and 0 not in shape}
    if not shaped:
        return
    leader, leading = next(iter(shaped.items()))
    together = {name: 0 for name, shape in shaped.items() if shape[0] == leading[0]}
    choices = [together, {leader: 0}] if len(together) > 1 else [together]
    # A recurrent layer has `cont` of shape (time, batch), and may have a static input and an initial state.
    if len(leading) > 1 and leading[:2] in list(shaped.values())[1:]:
        static = {name: 0 for name, shape in shaped.items() if shape[0] == leading[1]}
        timed = {name: 1 for name, shape in shaped.items() if shape[:2] in (leading[:2], (1, leading[1]))}
        choices.append(static | timed)
    for inputs in choices:
        # A batch that happens to equal another size can change the graph, hence the second try.
        yield BatchAxis(inputs, (7, 11, 13))
        yield BatchAxis(inputs, (17, 19, 23))
        size = BatchAxis(inputs).size_in(declared)
        yield BatchAxis(inputs, (2 * size, 3 * size, 5 * size), size)


def reduce_axis(kind: str, x: Tensor, shape: Sizes, axis: int) -> Tensor:
    """ReduceSum, ReduceMax or, along a fixed axis, ReduceMean. The axis stays, with 1 for its size."""
    if not isinstance(shape[axis], int) and kind != "ReduceMean":
        # Once an axis has had 1 for its size, OpenCV 4 never reduces it again. So it gets an item that changes nothing.
        widths = [0] * len(shape) + [int(each == axis) for each in range(len(shape))]
        x = node("Pad", x, integers(widths), 0 if kind == "ReduceSum" else -math.inf)
    return node(kind, x, integers([axis])) if kind == "ReduceSum" else node(kind, x, axes=[axis])


class Batch:
    """Computes, in ONNX, what follows from the batch size, and from the image's if that is free too.

    OpenCV 4 has no sizes that it works out at run time, so `sizes` is the last resort. That uses Size, which OpenCV 4
    refuses, and never Shape, which it evaluates once and for a batch of one.
    """

    def __init__(self, axis: BatchAxis, image: ImageAxes, inputs: Mapping[str, tuple[Tensor, Sequence[Size]]]) -> None:
        self.axis, self.image = axis, image
        for x, shape in inputs.values():
            image.note(x, shape)
        # The batch size as an integer, and a column with a 1 for each item.
        self._size, self._ones = integers(1), floats([[1]])
        if axis.inputs:
            name, position = next(iter(axis.inputs.items()))
            x, shape = inputs[name]
            if position:
                x, shape = narrow(x, 0, 0, 1), (1, *shape[1:])
            for other in (number for number, size in enumerate(shape) if isinstance(size, Free)):
                x, shape = narrow(x, other, 0, 1), (*shape[:other], 1, *shape[other + 1 :])
            rows = self.reshape(x, tuple(shape), (BATCH, math.prod(fixed(shape[position + 1 :]))))
            column = narrow(rows, 1, 0, 1)
            self._size, self._ones = node("Size", column), zeros_like(column) + 1
        self._count = reduce_axis("ReduceSum", self._ones, (BATCH, 1), 0)

    def reshape(self, x: Tensor, before: Sizes, after: Sizes) -> Tensor:
        """Also in place of Squeeze and Unsqueeze, with which OpenCV 4 misplaces a free axis."""
        x, before = x.view_of or (x, before)
        if before == after:
            return x
        if x.array is not None:
            return floats(x.array.reshape(fixed(after)))
        if not before:
            # OpenCV 4 reshapes neither from nor to a scalar.
            view = x * floats(np.ones(fixed(after)))
        elif not after:
            view = node("ReduceMax", x, keepdims=0)
        elif len(after) == 2 and len(before) > 2 and before[0] == after[0]:
            view = node("Flatten", x, axis=1)
        else:
            view = node("Reshape", x, self._target(before, after))
        view.view_of = x, before
        return view

    def _target(self, before: Sizes, after: Sizes) -> Tensor:
        """Reshape's second input, where 0 copies a size and -1 infers one."""
        target = list(after)
        free = [axis for axis, size in enumerate(after) if not isinstance(size, int)]
        moved = [axis for axis in free if before[axis : axis + 1] != (after[axis],)]
        for axis in set(free) - set(moved):
            target[axis] = 0
        if len(moved) == 1 or len(free) == 1:
            target[(moved or free)[0]] = -1
        return self.sizes(target)

    def expand(self, x: Tensor, before: Sizes, after: Sizes) -> Tensor:
        """Repeat the axes that have 1 for a size. Not by Expand, which OpenCV 4 ties to the first batch size."""
        repeats = [new if old == 1 else 1 for old, new in zip(before, after, strict=True)]
        while BATCH in repeats:
            axis = repeats.index(BATCH)
            line = tuple(BATCH if each == axis else 1 for each in range(len(after)))
            x, repeats[axis] = self.reshape(self._ones, (BATCH, 1), line) * x, 1
        if set(repeats) <= {1}:
            return x
        # A constant may lack leading axes, and Tile does not add them.
        x = x if x.array is None else floats(x.array.reshape(fixed(before)))
        return node("Tile", x, self.sizes(repeats))

    def sizes(self, sizes: Sequence[Size]) -> Tensor:
        if all(isinstance(size, int) for size in sizes):
            return integers(fixed(sizes))
        lines = [
            Linear(Fraction(0), Fraction(x)) if isinstance(x, int) else x for x in sizes if not isinstance(x, Free)
        ]
        if len(lines) < len(sizes):
            parts = [self.image.integer(x) * integers([1]) if isinstance(x, Free) else self.sizes([x]) for x in sizes]
            return node("Concat", *parts, axis=0)
        divisor = math.lcm(*(part.denominator for line in lines for part in (line.slope, line.offset)))
        result = self._size * integers([int(line.slope * divisor) for line in lines])
        result = result + integers([int(line.offset * divisor) for line in lines])
        return result if divisor == 1 else result / integers(divisor)

    def number(self, number: float | Linear | Free) -> Tensor:
        """A constant without axes, or else of shape (1, 1)."""
        if isinstance(number, Free):
            result = cast(self.image.integer(number) * integers([[1]]), FLOAT)
            result.value_of = number
            return result
        if not isinstance(number, Linear):
            return floats(number)
        result = self._count if number.slope == 1 else self._count * float(number.slope)
        result = result + float(number.offset) if number.offset else result
        return floats(1) / result if number.inverted else result

    def arange(self, size: Size) -> Tensor:
        if size == BATCH:
            return self.reshape(node("CumSum", self._ones, integers(0)) - 1, (BATCH, 1), (BATCH,))
        stop = node("Gather", self.sizes([size]), integers(0))
        return cast(node("Range", integers(0), stop, integers(1)), FLOAT)

    def constant(self, arrays: Sequence[Array]) -> Tensor:
        """One of the IR's constants, given as it is at each probe."""
        if all(np.array_equal(array, arrays[0], equal_nan=True) for array in arrays):
            return floats(arrays[0])
        if arrays[0].ndim == 0:
            return self.reshape(self.number(self.axis.merge([float(array) for array in arrays])), (1, 1), ())
        if all(np.array_equal(array, np.arange(array.size)) for array in arrays):
            return self.arange(self.axis.merge([array.size for array in arrays]))
        raise SizeIsFixed("uses a table made for one batch size")
