"""Takes square filters to Winograd's domain, packed in panels."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from caffec.backends.cpu.native import cook_toom
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val, minimum
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.packing import dense_result, is_streamed, require_vectors
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.opset import Op
from caffec.ir.types import Shape

_TASK_ROWS = 64
_ROWS_AHEAD = 6


@dataclass(frozen=True)
class WinogradFilters(Op):
    """(group, tap, depth, column) to (group, panel, point, depth, column of the panel)."""

    tile: int
    kernel: int
    width: int
    # Whether the filters are turned through 180 degrees first, as the data gradient needs.
    flipped: bool

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        ((groups, taps, depth, columns),) = shapes
        self.require(self.tile in cook_toom.TILES.get(self.kernel, ()) and taps == self.kernel**2, shapes)
        self.require(self.width > 0, shapes)
        return [(groups, math.ceil(columns / self.width), (self.tile + self.kernel - 1) ** 2, depth, self.width)]


def filter_function(binder: Binder, tile: int, kernel: int) -> int:
    return binder.function(_filter_kernel, tile, kernel)


@native.kernel(WinogradFilters, needs=dense_result)
def bind_filters(node: Node[WinogradFilters], binder: Binder) -> list[Launch]:
    op, source, packed = node.op, node.inputs[0], node.outputs[0]
    groups, panels, points, depth, width = packed.shape
    require_vectors(width, binder)
    group_stride, tap_stride, depth_stride, step = source.layout.strides
    first_tap = (op.kernel**2 - 1) * tap_stride if op.flipped else 0
    group, panel = np.arange(groups)[:, None, None], np.arange(panels)[:, None]
    first, count = pieces(depth, math.ceil(depth / _TASK_ROWS))
    start = first_tap + group * group_stride + panel * width * step + first * depth_stride
    tasks = task_table(
        [
            binder.address(source) + start * binder.itemsize,
            binder.address(packed) + ((group * panels + panel) * points * depth + first) * width * binder.itemsize,
            count,
            source.shape[3] - panel * width,
        ]
    )
    arguments = [
        -tap_stride if op.flipped else tap_stride,
        depth_stride,
        step,
        width,
        depth * width,
        int(is_streamed(packed, binder)),
    ]
    return [binder.launch(filter_function(binder, op.tile, op.kernel), arguments, tasks)]


def _filter_kernel(k: Emitter, tile: int, kernel: int) -> None:
    arguments, task, _ = kernel_inputs(k)
    tap_stride, depth_stride, step, width, point_stride, streams = arguments.take(6)
    source, packed, rows, columns = task.take(4)
    size = tile + kernel - 1

    def transform(row: Val, column: Val, store: Callable[[Val, Val, Val], None]) -> None:
        mask = k.first_lanes(minimum(columns - column, k.lanes))
        start, destination = row * depth_stride + column * step, k.advance(packed, row * width + column)
        for lane in range(k.lanes):
            k.prefetch(k.advance(source, start + depth_stride * _ROWS_AHEAD + step * lane), level=2)
        cook_toom.in_two_dimensions(
            k,
            cook_toom.to_points,
            cook_toom.transforms(tile, kernel).taps,
            lambda i, j: k.gather(source, start + (i * kernel + j) * tap_stride, step, mask),
            lambda i, j, value: store(destination, (i * size + j) * point_stride, value),
        )

    for row in k.range(0, rows):
        for column in k.range(0, width, k.lanes):
            with k.when(streams.equals(0)):
                transform(row, column, k.store)
            with k.when(streams.differs(0)):
                transform(row, column, k.stream)
