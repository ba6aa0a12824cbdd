"""Resizing, given as one matrix (outputs, inputs) for each axis. The spelling follows from the matrices' form."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from caffec.compiler.rewrites.spelling import basic, shuffles
from caffec.compiler.rewrites.spelling.arithmetic import mul
from caffec.compiler.rewrites.spelling.draft import Blob, unary
from caffec.compiler.rewrites.spelling.indexing import take
from caffec.compiler.rewrites.spelling.refusals import Unspellable, first_of
from caffec.compiler.rewrites.spelling.views import Tensor, stored, stored_order, transpose
from caffec.ir.types import Array

# Weights that differ by less are the same but for rounding in float32.
_ROUNDING = 1e-6


class _Filter(NamedTuple):
    """A strided filter along one axis, and the gain of each output, which makes up for the taps that miss the image."""

    taps: Array
    stride: int
    pad: int
    gains: Array


def aligned_matrix(before: int, after: int) -> Array:
    """Linear, with the corner pixels aligned."""
    distances: Array = np.abs(np.subtract.outer(np.linspace(0, before - 1, after), np.arange(before)))
    return (1 - distances).clip(0)


def resize(x: Tensor, matrices: Mapping[int, Array]) -> Tensor:
    order, restore = stored_order(x)
    changed = {order.index(axis): m for axis, m in matrices.items() if not _are_close(m, np.eye(m.shape[1]))}
    if not changed:
        return x
    blob = stored(transpose(x, order))
    if blob.ndim != 4 or not changed.keys() <= {2, 3}:
        return restore(_by_axis(blob, changed))
    rows, columns = (changed.get(axis, np.eye(blob.shape[axis])) for axis in (2, 3))
    return restore(first_of(lambda: _in_one(blob, rows, columns), lambda: _by_axis(blob, changed)))


def _are_close(a: Array, b: Array) -> bool:
    return a.shape == b.shape and bool(np.abs(a - b).max() <= _ROUNDING)


def _by_axis(x: Tensor, matrices: Mapping[int, Array]) -> Tensor:
    for axis, matrix in matrices.items():
        places = matrix.argmax(1)
        only_picks = _are_close(matrix, np.equal.outer(places, np.arange(matrix.shape[1])))
        is_regular = only_picks and len(set(np.diff(places))) == 1
        x = take(x, axis, places) if is_regular else basic.mix(stored(x), axis, matrix)
    return x


def _in_one(x: Blob, *matrices: Array) -> Tensor:
    size = tuple(len(matrix) for matrix in matrices)
    block = tuple(after // before for before, after in zip(x.shape[2:], size, strict=True))
    if all(_are_close(m, np.eye(m.shape[1]).repeat(n, 0)) for m, n in zip(matrices, block, strict=True)):
        return shuffles.repeat_pixels(x, block)
    if "Interp" in x.draft.vocabulary and all(_are_close(m, aligned_matrix(*m.shape[::-1])) for m in matrices):
        return unary("Interp", x, (*x.shape[:2], *size), interp_param={"height": size[0], "width": size[1]})
    grows = min(block) > 0
    down, across = (_as_filter(matrix, grows) for matrix in matrices)
    taps = np.outer(down.taps, across.taps)
    y = basic.depthwise(x, taps, (down.stride, across.stride), (down.pad, across.pad), transposed=grows)
    return mul(y, np.outer(down.gains, across.gains))


def _as_filter(matrix: Array, grows: bool) -> _Filter:
    """Deconvolution's matrix is Convolution's transposed. Its taps are read off the middle."""
    shifts = matrix.T if grows else matrix
    count, length = shifts.shape
    stride, middle = length // count, count // 2
    reach = np.flatnonzero(shifts[middle]) - middle * stride
    if stride and length == stride * count and reach.size:
        pad = int(max(0, -reach[0], reach[-1] + 1 - stride))
        taps = np.pad(shifts[middle], pad)[middle * stride :][: stride + 2 * pad]
        plain = np.zeros((count, length + 2 * pad))
        for row in range(count):
            plain[row, row * stride :][: len(taps)] = taps
        plain = plain[:, pad : pad + length].T if grows else plain[:, pad : pad + length]
        sums = plain.sum(1)
        gains = np.where(np.abs(sums - 1) > _ROUNDING, 1 / np.where(sums, sums, 1), 1)
        if _are_close(plain * gains[:, None], matrix):
            return _Filter(taps, stride, pad, gains)
    raise Unspellable("is not one filter")
