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

from caffec.export.onnx.tensors import FLOAT, Tensor, cast, floats, integers, node
from caffec.ir.types import Array, Shape


class BatchIsFixed(Exception):
    """Something depends on the batch size in a way that the export cannot express."""


@dataclass(frozen=True)
class Linear:
    """slope * batch + offset, or one over that."""

    slope: Fraction
    offset: Fraction
    inverted: bool = False

    def at(self, batch: int) -> Fraction:
        return self.slope * batch + self.offset


BATCH = Linear(Fraction(1), Fraction(0))
Size = int | Linear
Sizes = tuple[Size, ...]


def fixed(sizes: Sequence[Size]) -> Shape:
    whole = tuple(size for size in sizes if isinstance(size, int))
    if len(whole) < len(sizes):
        raise BatchIsFixed("slides a window along the batch axis")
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
        if isinstance(first, int | float):
            return self._fit(samples)
        if isinstance(first, tuple) and len(set(map(len, samples))) == 1:
            return tuple(self.merge(column) for column in zip(*samples, strict=True))
        if dataclasses.is_dataclass(first) and len(set(map(type, samples))) == 1:
            columns = {
                field.name: [getattr(each, field.name) for each in samples] for field in dataclasses.fields(first)
            }
            return type(samples[0])(**{name: self.merge(column) for name, column in columns.items()})
        raise BatchIsFixed("does other work at another batch size")

    def _fit(self, samples: Sequence[float]) -> Linear:
        if all(map(math.isfinite, samples)):
            exact = isinstance(samples[0], int)
            for inverted in (False,) if exact or 0 in samples else (False, True):
                points = [1 / Fraction(sample) if inverted else Fraction(sample) for sample in samples]
                slope = (points[1] - points[0]) / (self.probes[1] - self.probes[0])
                line = Linear(slope, points[0] - slope * self.probes[0], inverted)
                if math.isclose(line.at(self.probes[2]), points[2], rel_tol=0 if exact else 1e-6):
                    return line
        raise BatchIsFixed("has a size that is not linear in the batch size")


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


class Batch:
    """Computes, in ONNX, the numbers that follow from the batch size."""

    def __init__(self, axis: BatchAxis, inputs: Mapping[str, Tensor]) -> None:
        self.axis = axis
        self._size = integers(1)
        if axis.inputs:
            name, position = next(iter(axis.inputs.items()))
            self._size = node("Gather", node("Shape", inputs[name]), integers(position))

    def sizes(self, sizes: Sequence[Size]) -> Tensor:
        if all(isinstance(size, int) for size in sizes):
            return integers(fixed(sizes))
        lines = [size if isinstance(size, Linear) else Linear(Fraction(0), Fraction(size)) for size in sizes]
        divisor = math.lcm(*(part.denominator for line in lines for part in (line.slope, line.offset)))
        result = self._size * integers([int(line.slope * divisor) for line in lines])
        result = result + integers([int(line.offset * divisor) for line in lines])
        return result if divisor == 1 else result / integers(divisor)

    def number(self, number: float | Linear) -> Tensor:
        if not isinstance(number, Linear):
            return floats(number)
        result = cast(self._size, FLOAT) * float(number.slope) + float(number.offset)
        return node("Reciprocal", result) if number.inverted else result

    def constant(self, arrays: Sequence[Array]) -> Tensor:
        """One of the IR's constants, given as it is at each probe."""
        if all(np.array_equal(array, arrays[0], equal_nan=True) for array in arrays):
            return floats(arrays[0])
        if arrays[0].ndim == 0:
            return self.number(self.axis.merge([float(array) for array in arrays]))
        if all(np.array_equal(array, np.arange(array.size)) for array in arrays):
            return node("Range", 0, self.number(self.axis.merge([array.size for array in arrays])), 1)
        raise BatchIsFixed("uses a table made for one batch size")
