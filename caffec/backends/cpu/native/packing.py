"""Copies the right operand of a product into panels: rows of one tile's width, padded with zeros."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.tiles import panel_width
from caffec.backends.cpu.native.transposing import Staging, staging_function
from caffec.diagnostics import InternalError
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import ANY, Need, row_major
from caffec.ir.opset import Packing
from caffec.ir.target import Target
from caffec.ir.types import Shape

_TASK_ROWS = 1024
_ROWS_AHEAD = 8
_MIN_STREAMED_BYTES = 8 << 20
# What is kept for a later run is out of the caches by then, unless it is small.
_MIN_STREAMED_KEPT_BYTES = 256 << 10


@dataclass(frozen=True)
class Pack(Packing):
    """(group, tap, depth, column) to (group, panel, tap and depth, column of the panel), with the taps reordered."""

    width: int
    taps: tuple[int, ...]

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        ((groups, taps, depth, columns),) = shapes
        self.require(self.width > 0 and len(self.taps) == taps and sorted(self.taps) == list(range(taps)), shapes)
        return [(groups, math.ceil(columns / self.width), taps * depth, self.width)]


def is_packed(shape: Shape, groups: int, rows: Shape, columns: int) -> bool:
    """Whether it is the shape of so many matrices in panels."""
    return shape[-1] > 0 and shape == (groups, math.ceil(columns / shape[-1]), *rows, shape[-1])


def require_vectors(width: int, binder: Binder) -> None:
    if width % binder.lanes:
        raise InternalError(f"a panel of {width} columns is not whole vectors")


def filter_matrices(w: Value, groups: int, transposed: bool) -> Value:
    """Convolution weights as (group, tap, depth, column). The columns are outputs, or channels if `transposed`."""
    grouped = ops.reshape(w, (groups, w.shape[0] // groups, w.shape[1], math.prod(w.shape[2:])))
    return ops.transpose(grouped, (0, 3, 1, 2) if transposed else (0, 3, 2, 1))


def pack(matrices: Value, target: Target, taps: tuple[int, ...] | None = None) -> Value:
    width = panel_width(matrices.shape[3], target, matrices.dtype)
    return ops.emit(Pack(width, taps or tuple(range(matrices.shape[1]))), matrices)


def is_streamed(packed: Value, binder: Binder) -> bool:
    """Whether it is to be written past the caches, which saves reading the lines that it replaces."""
    least = _MIN_STREAMED_KEPT_BYTES if packed.storage.variable else _MIN_STREAMED_BYTES
    return binder.target.is_x86 and packed.nbytes >= least


def dense_result(node: Node) -> Needs:
    return [ANY] * len(node.inputs), Need(row_major(node.outputs[0].rank), dense=True)


class _Arguments(NamedTuple):
    staging: Word
    run_stride: Word
    row_stride: Word
    column_stride: Word
    width: Word
    streams: Word


class _Task(NamedTuple):
    source: Word
    runs: Word
    # In each run.
    rows: Word
    # A table of where each of those goes in the panel.
    places: Word
    columns: Word
    panel: Word


@native.kernel(Pack, needs=dense_result)
def bind_pack(node: Node[Pack], binder: Binder) -> list[Launch]:
    """Rows are taken in the order in which they lie, in runs that can be transposed in registers."""
    source, packed = node.inputs[0], node.outputs[0]
    groups, panels, depth, width = packed.shape
    require_vectors(width, binder)
    group_stride, run_stride, row_stride, step = source.layout.strides
    places = np.argsort(node.op.taps)[:, None] * source.shape[2] + np.arange(source.shape[2])
    if places.shape[1] == 1 or (len(places) > 1 and run_stride < row_stride):
        places, run_stride, row_stride = places.T, row_stride, run_stride
    if run_stride == places.shape[1] * row_stride:
        places = places.reshape(1, -1)
    cuts = math.ceil(depth / _TASK_ROWS)
    first_run, runs = pieces(len(places), cuts)
    first_row, rows = pieces(places.shape[1], cuts if len(places) == 1 else 1, binder.lanes)
    group, panel = np.arange(groups)[:, None, None], np.arange(panels)[:, None]
    start = group * group_stride + panel * width * step + first_run * run_stride + first_row * row_stride
    task = _Task(
        binder.address(source) + start * binder.itemsize,
        runs,
        rows,
        binder.table(places) + (first_run * places.shape[1] + first_row) * 4,
        np.minimum(width, source.shape[3] - panel * width),
        binder.address(packed) + (group * panels + panel) * depth * width * binder.itemsize,
    )
    arguments = _Arguments(
        staging_function(binder), run_stride, row_stride, step, width, int(is_streamed(packed, binder))
    )
    return [binder.launch(pack_function(binder), arguments, task_table(task), binder.lanes * width)]


def pack_function(binder: Binder) -> int:
    return binder.function(_pack_kernel)


def _pack_kernel(k: Emitter) -> None:
    words, task_words, scratch = kernel_inputs(k)
    (staging, run_stride, row_stride, step, width, streams), task = words.record(_Arguments), task_words.record(_Task)
    is_staged = step.differs(1)
    pitch = select(is_staged, width, row_stride)
    for run in k.range(0, task.runs):
        for first in k.range(0, task.rows, k.lanes):
            start = k.advance(task.source, run * run_stride + first * row_stride)
            count = minimum(task.rows - first, k.lanes)
            with k.when(is_staged):
                k.call(staging, *Staging(start, count, row_stride, task.columns, step, scratch, width))
            for row in k.range(0, count):
                source = k.advance(select(is_staged, scratch, start), row * pitch)
                destination = k.advance(task.panel, k.offset(task.places, run * task.rows + first + row) * width)
                for column in k.range(0, width, k.lanes):
                    k.prefetch(k.advance(source, column + pitch * _ROWS_AHEAD), level=2)
                    vector = k.load(source, column, k.first_lanes(minimum(task.columns - column, k.lanes)))
                    with k.when(streams.equals(0)):
                        k.store(destination, column, vector)
                    with k.when(streams.differs(0)):
                        k.stream(destination, column, vector)
