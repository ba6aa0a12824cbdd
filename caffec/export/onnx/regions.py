"""Region pooling in ops that every ONNX engine has. OpenCV 4 and TensorRT lack MaxRoiPool, and ONNX lacks R-FCN's."""

import functools
import math

import numpy as np

from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.diagnostics import Diagnostic
from caffec.export.onnx.image import SizeIsFixed
from caffec.ir import ops, vision
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.sizes import is_traced
from caffec.ir.types import shape_text
from caffec.ir.vision import Bins

# Places in a table are worked out in float32.
_MAX_TABLE_ROWS = 2**24


def _clamped(number: Value, limit: int) -> Value:
    return ops.where(number > 0, ops.minimum(ops.floor(number), limit), 0)


def _ranges(starts: Value, stops: Value, size: int) -> tuple[Value, Value]:
    """The first line of each bin, and its number of lines."""
    first = _clamped(starts, size)
    return first, ops.where(starts < stops, _clamped(stops, size) - first, 0)


def _stack_levels(x: Value, axis: int) -> Value:
    """Along axis 0, the maxima of 1, 2, 4... lines from each line on. Those that would overhang are never read."""
    levels, size = [x], x.shape[axis]
    for level in range(size.bit_length() - 1):
        head, rest = ops.split(levels[-1], axis, [2**level, size - 2**level])
        levels.append(ops.maximum(levels[-1], ops.concat([rest, head], axis)))
    return ops.concat(levels, 0)


def _max_pool(x: Value, bins: Bins) -> Value:
    """From a table of the maximum of every block whose sides are powers of two. Four such blocks cover any bin."""
    graph, (batch, channels, height, width) = x.graph, x.shape
    grid = (*bins.tops.shape, bins.lefts.shape[1])
    count, table_rows = math.prod(grid), width.bit_length() * height.bit_length() * batch * height * width
    if table_rows > _MAX_TABLE_ROWS:
        message = f"pools regions of a blob of shape {shape_text(x.shape)}, which is too large to export to ONNX"
        layer = graph.role.layer
        raise layer.problem("not-exportable", message) if layer else Diagnostic("not-exportable", message)
    table = ops.reshape(_stack_levels(_stack_levels(ops.transpose(x, (0, 2, 3, 1)), 1), 2), (table_rows, channels))

    def column(value: Value, axes: list[int]) -> Value:
        return ops.reshape(ops.broadcast(value, grid, axes), (count,))

    def cover(starts: Value, stops: Value, size: int, axis: int) -> tuple[Value, Value, list[Value]]:
        """Each bin's length, the level of the two runs that cover it, and where they start."""
        first, length = (column(each, [0, axis]) for each in _ranges(starts, stops, size))
        levels = np.array([max(each.bit_length() - 1, 0) for each in range(size + 1)])
        level, run = (ops.gather(graph.constant(each), length, 0) for each in (levels, 2**levels))
        return length, level, [first, first + length - run]

    def across_channels(value: Value) -> Value:
        return ops.broadcast(value, (count, channels), [0])

    rows, row_level, tops = cover(bins.tops, bins.bottoms, height, 1)
    columns, column_level, lefts = cover(bins.lefts, bins.rights, width, 2)
    plane = (column_level * height.bit_length() + row_level) * batch + column(_clamped(bins.images, batch - 1), [0])
    places = [across_channels((plane * height + top) * width + left) for top in tops for left in lefts]
    maxima = functools.reduce(ops.maximum, [ops.gather(table, place, 0) for place in places])
    y = ops.where(across_channels(rows * columns) > 0, maxima, 0)
    return ops.transpose(ops.reshape(y, (*grid, channels)), (0, 3, 1, 2))


def _position_sensitive_pool(x: Value, bins: Bins) -> Value:
    """A product with the shares of the rows in each bin's mean, and then a sum with those of the columns."""
    (batch, channels, height, width), (count, rows), columns = x.shape, bins.tops.shape, bins.lefts.shape[1]
    depth = channels // (rows * columns)

    def shares(starts: Value, stops: Value, size: int) -> Value:
        """(region, bin, line)."""
        first, length = (ops.broadcast(each, (*starts.shape, size), [0, 1]) for each in _ranges(starts, stops, size))
        line = ops.iota_like(first, 2)
        return (line >= first) * (line < first + length) / ops.maximum(length, 1)

    shape = (count, rows, batch, height)
    images = ops.broadcast(_clamped(bins.images, batch - 1), shape, [0])
    down = ops.broadcast(shares(bins.tops, bins.bottoms, height), shape, [0, 1, 3])
    down = ops.reshape(down * ops.equal(images, ops.iota_like(images, 2)), (count, rows, batch * height))
    across = ops.reshape(shares(bins.lefts, bins.rights, width), (count, columns * width))

    def means(pixels: Value) -> Value:
        by_row = ops.transpose(ops.reshape(pixels, (batch, depth, rows, columns, height, width)), (2, 0, 4, 1, 3, 5))
        by_row = ops.reshape(by_row, (rows, batch * height, depth * columns * width))
        lines = ops.batched_matmul(ops.transpose(down, (1, 0, 2)), by_row)
        lines = ops.reshape(ops.transpose(lines, (1, 0, 2)), (count, rows * depth, columns * width))
        terms = ops.reshape(lines * ops.broadcast(across, lines.shape, [0, 2]), (count, rows * depth * columns, width))
        return ops.transpose(ops.reshape(ops.sum(terms, [2]), (count, rows, depth, columns)), (0, 2, 1, 3))

    # Even with a share of 0 a NaN or an infinity would reach every bin, so they are counted apart. A NaN is both signs.
    below, above = x < math.inf, x > -math.inf
    infinities = ops.where(means(1 - below) > 0, math.inf, 0) + ops.where(means(1 - above) > 0, -math.inf, 0)
    return means(ops.where(below * above > 0, x, 0)) + infinities


def expand_region_pooling(graph: Graph) -> None:
    # That leaves out the places of the maxima, which only a gradient reads.
    remove_dead_nodes(graph)
    expansions = {vision.RegionMaxPool: _max_pool, vision.PositionSensitivePool: _position_sensitive_pool}

    def rule(node: Node) -> list[Value] | None:
        expand = expansions.get(type(node.op))
        is_empty = any(value.size == 0 for value in node.inputs)
        if expand and is_traced(node.inputs[0].shape):
            raise SizeIsFixed("region pooling is made for one height and width")
        return [expand(node.inputs[0], Bins(*node.inputs[1:]))] if expand and not is_empty else None

    graph.rewrite(rule)
