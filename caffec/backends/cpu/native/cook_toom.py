"""The transforms of Winograd's F(m, r): m outputs of an r-tap correlation from m + r - 1 products.

They evaluate polynomials at 0, at pairs of opposite points, and at infinity. Opposite points share their even
and odd terms, which halves the work.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val
from caffec.ir.types import Array

# For each size of kernel, the sizes of output tile. Larger ones lose too much precision.
TILES = {3: (2, 4), 5: (2,), 7: (2,)}
# By the number of products. Points near 1 in size lose less to rounding than the usual 1 and 2.
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5), 8: (0, 1, -1, 0.5, -0.5, 2, -2)}


class Transforms(NamedTuple):
    """result = outputs.T @ ((taps @ filter) * (inputs @ signal)). Each matrix has a row for each point."""

    inputs: Array
    taps: Array
    outputs: Array


@functools.cache
def transforms(outputs: int, taps: int) -> Transforms:
    size = outputs + taps - 1
    points = np.array(_POINTS[size], float)
    others = [np.delete(points, index) for index in range(size - 1)]
    basis = [[*polyfromroots(roots), 0] for roots in others] + [polyfromroots(points)]
    scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)] + [1]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Transforms(np.array(basis), powers(taps) / np.array(scales)[:, None], powers(outputs))


def to_points(k: Emitter, matrix: Array, values: Sequence[Val]) -> list[Val]:
    """matrix @ values."""
    results = [_combine(k, matrix[0], values)]
    for row, opposite in zip(matrix[1:-1:2], matrix[2:-1:2], strict=True):
        shared, flipped = (_combine(k, (row + sign * opposite) / 2, values) for sign in (1, -1))
        results += [shared + flipped, shared - flipped]
    return [*results, _combine(k, matrix[-1], values)]


def from_points(k: Emitter, matrix: Array, values: Sequence[Val]) -> list[Val]:
    """matrix.T @ values."""
    terms, rows = [values[0], values[-1]], [matrix[0], matrix[-1]]
    for index in range(1, len(values) - 1, 2):
        terms += [values[index] + values[index + 1], values[index] - values[index + 1]]
        rows += [(matrix[index] + sign * matrix[index + 1]) / 2 for sign in (1, -1)]
    return [_combine(k, column, terms) for column in np.transpose(rows)]


def in_two_dimensions(
    k: Emitter,
    transform: Callable[[Emitter, Array, Sequence[Val]], list[Val]],
    matrix: Array,
    load: Callable[[int, int], Val],
    store: Callable[[int, int, Val], None],
) -> None:
    """Apply `to_points` or `from_points` down the columns of a square, then along its rows."""
    size = matrix.shape[1] if transform is to_points else matrix.shape[0]
    columns = [transform(k, matrix, [load(row, column) for row in range(size)]) for column in range(size)]
    for row, values in enumerate(zip(*columns, strict=True)):
        for column, value in enumerate(transform(k, matrix, values)):
            store(row, column, value)


def _combine(k: Emitter, weights: Array, values: Sequence[Val]) -> Val:
    terms = [(float(weight), value) for weight, value in zip(weights, values, strict=True) if abs(weight) > 1e-12]
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = k.fma(value, weight, total)
    return total
