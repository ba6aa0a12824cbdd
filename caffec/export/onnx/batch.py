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
    """Which axis of which inputs is free, and the sizes to try it at. With no `inputs`, none is."""

    inputs: tuple[str, ...] = ()
    axis: int = 0
    probes: tuple[int, ...] = (1,)
    # The net may need its batch to be a multiple of this.
    step: int = 1

    def shapes(self, declared: Mapping[str, Shape], batch: int) -> dict[str, Shape]:
        resized = {
            name: (*declared[name][: self.axis], batch, *declared[name][self.axis + 1 :]) for name in self.inputs
        }
        return {**declared, **resized}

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
    choices = [(tuple(name for name, shape in shaped.items() if shape[0] == leading[0]), 0), ((leader,), 0)]
    sequences = tuple(name for name, shape in shaped.items() if len(shape) > 1 and shape[:2] == leading[:2])
    if any(len(shaped[name]) == 2 for name in sequences[1:]):
        choices.append((sequences, 1))
    for names, axis in dict.fromkeys(choices):
        # A batch that happens to equal another size can change the graph, hence the second try.
        yield BatchAxis(names, axis, (7, 11, 13))
        yield BatchAxis(names, axis, (17, 19, 23))
        yield BatchAxis(names, axis, tuple(leading[axis] * factor for factor in (2, 3, 5)), leading[axis])


class Batch:
    """Computes, in ONNX, the numbers that follow from the batch size."""

    def __init__(self, axis: BatchAxis, inputs: Mapping[str, Tensor]) -> None:
        self.axis = axis
        self._size = integers(1)
        if axis.inputs:
            self._size = node("Gather", node("Shape", inputs[axis.inputs[0]]), integers(axis.axis))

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
