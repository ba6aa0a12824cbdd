"""The maxima of rectangles whose sizes are data, from a sparse table.

The table holds the maximum of every block whose sides are powers of two, and four such blocks cover any rectangle.
A larger image adds levels to the table, but no new kind of kernel.
"""

import functools
from typing import NamedTuple

import numpy as np

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import shape_text
from caffec.layers.site import LayerSite


class Ranges(NamedTuple):
    start: Value
    stop: Value


class _Best(NamedTuple):
    """Maxima, and the pixel that each came from. Without a backward pass nothing reads or computes the pixels."""

    values: Value
    pixels: Value

    def merge(self, other: "_Best") -> "_Best":
        """A tie goes to the first pixel in row order."""
        wins = (other.values > self.values) + ops.equal(other.values, self.values) * (other.pixels < self.pixels)
        values = ops.where(ops.equal(other.values, other.values), ops.maximum(self.values, other.values), other.values)
        return _Best(values, ops.where(wins, other.pixels, self.pixels))


class RangeMaxima:
    """For images `x` and queries of any shape, `result` has that shape and then the channels. Empty ranges give 0."""

    def __init__(self, site: LayerSite, x: Value, images: Value, rows: Ranges, columns: Ranges) -> None:
        batch, channels, height, width = self._shape = x.shape
        area, row_levels = height * width, height.bit_length()
        entries = width.bit_length() * row_levels * batch * area
        if not 0 < entries <= 2 ** (np.finfo(x.dtype).nmant + 1):
            message = f"cannot pool regions of a blob of shape {shape_text(x.shape)}"
            raise site.error("blob-too-large" if entries else "empty-output", message, "bottom")
        values = ops.transpose(x, (0, 2, 3, 1))
        pixels = ops.iota_like(values, 0) * area + ops.iota_like(values, 1) * width + ops.iota_like(values, 2)
        table = _with_levels(_with_levels(_Best(values, pixels), 1), 2)

        def spread(per_query: Value) -> Value:
            return ops.broadcast(ops.reshape(per_query, (images.size,)), (images.size, channels), [0])

        (row_level, tops), (column_level, lefts) = _cover(site, rows, height), _cover(site, columns, width)
        planes = ((column_level * row_levels + row_level) * batch + images) * area
        places = [spread(planes + top * width + left) for top in tops for left in lefts]
        flat = [ops.reshape(each, (entries, channels)) for each in table]
        blocks = [_Best(*(ops.gather(each, place, 0) for each in flat)) for place in places]
        self._best = functools.reduce(_Best.merge, blocks)
        self._filled = spread((rows.stop > rows.start) * (columns.stop > columns.start))
        self.result = ops.reshape(ops.where(self._filled, self._best.values, 0), (*images.shape, channels))

    def backward(self, dy: Value) -> Value:
        batch, channels, height, width = self._shape
        shares = ops.where(self._filled, ops.reshape(dy, self._filled.shape), 0)
        dx = ops.scatter(shares, self._best.pixels, 0, batch * height * width)
        return ops.transpose(ops.reshape(dx, (batch, height, width, channels)), (0, 3, 1, 2))


def _with_levels(base: _Best, axis: int) -> _Best:
    """Stacks along axis 0 the maxima of 1, 2, 4... lines from each line on. Those that overhang are never read."""
    levels, size = [base], base.values.shape[axis]

    def lines(start: int, count: int) -> _Best:
        return _Best(*(ops.narrow(each, axis, start, count) for each in levels[-1]))

    for level in range(size.bit_length() - 1):
        half = 2**level
        merged = lines(0, size - half).merge(lines(half, size - half))
        levels.append(_Best(*(ops.concat(parts, axis) for parts in zip(merged, lines(0, half), strict=True))))
    return _Best(*(ops.concat(parts, 0) for parts in zip(*levels, strict=True)))


def _cover(site: LayerSite, ranges: Ranges, size: int) -> tuple[Value, list[Value]]:
    """The level of the two runs that cover each range, and where they start."""
    lengths = ops.reshape(ranges.stop - ranges.start, (ranges.start.size,))
    levels = np.array([max(length.bit_length() - 1, 0) for length in range(size + 1)])
    level, run = (
        ops.reshape(ops.gather(site.constant(each), lengths, 0), ranges.start.shape) for each in (levels, 2**levels)
    )
    return level, [ranges.start, ranges.stop - run]
