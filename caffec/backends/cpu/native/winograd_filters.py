"""Takes square filters to Winograd's domain, packed in panels."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from caffec.backends.cpu.native import cook_toom
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.packing import dense_result, is_streamed, require_vectors
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.transposing import Staging, staging_function
from caffec.ir.graph import Node
from caffec.ir.layout import round_up
from caffec.ir.opset import Packing
from caffec.ir.types import Shape

_TASK_ROWS = 64
_ROWS_AHEAD = 6


@dataclass(frozen=True)
class WinogradFilters(Packing):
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
    group, panel = np.arange(groups)[:, None, None], np.arange(panels)[:, None]
    first, count = pieces(depth, math.ceil(depth / _TASK_ROWS))
    start = group * group_stride + panel * width * step + first * depth_stride
    tasks = task_table(
        [
            binder.address(source) + start * binder.itemsize,
            binder.address(packed) + ((group * panels + panel) * points * depth + first) * width * binder.itemsize,
            count,
            np.minimum(width, source.shape[3] - panel * width),
        ]
    )
    arguments = [
        staging_function(binder),
        int(op.flipped),
        tap_stride,
        depth_stride,
        step,
        width,
        depth * width,
        int(is_streamed(packed, binder)),
    ]
    scratch = round_up(op.kernel**2, binder.lanes) * width
    return [binder.launch(filter_function(binder, op.tile, op.kernel), arguments, tasks, scratch)]


def _filter_kernel(k: Emitter, tile: int, kernel: int) -> None:
    arguments, task, staged = kernel_inputs(k)
    staging, flipped, tap_stride, depth_stride, step, width, point_stride, streams = arguments.take(8)
    source, packed, rows, columns = task.take(4)
    size, taps = tile + kernel - 1, kernel**2
    first_tap = k.advance(staged, flipped * width * (taps - 1))
    pitch = select(flipped.differs(0), 0 - width, width)

    def transform(row: Val, column: Val, store: Callable[[Val, Val, Val], None]) -> None:
        mask = k.first_lanes(minimum(columns - column, k.lanes))
        destination = k.advance(packed, row * width + column)
        cook_toom.in_two_dimensions(
            k,
            cook_toom.to_points,
            cook_toom.transforms(tile, kernel).taps,
            lambda i, j: k.load(first_tap, (i * kernel + j) * pitch + column, mask),
            lambda i, j, value: store(destination, (i * size + j) * point_stride, value),
        )

    for row in k.range(0, rows):
        for column in k.range(0, columns):
            k.prefetch(k.advance(source, (row + _ROWS_AHEAD) * depth_stride + column * step), level=2)
        for tap in range(0, taps, k.lanes):
            start, count = k.advance(source, row * depth_stride + tap * tap_stride), min(taps - tap, k.lanes)
            k.call(staging, *Staging(start, count, tap_stride, columns, step, k.advance(staged, tap * width), width))
        for column in k.range(0, width, k.lanes):
            with k.when(streams.equals(0)):
                transform(row, column, k.store)
            with k.when(streams.differs(0)):
                transform(row, column, k.stream)
