"""Copies the right operand of a product into panels: rows of one tile's width, padded with zeros."""

import math
from dataclasses import dataclass

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, kernel_inputs, offsets, pieces, task_table
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.tiles import panel_width
from caffec.backends.cpu.native.transposing import Staging, staging_function
from caffec.diagnostics import InternalError
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import ANY, Need, row_major
from caffec.ir.opset import Op
from caffec.ir.target import Target
from caffec.ir.types import Shape

_TASK_ROWS = 1024
_ROWS_AHEAD = 8
_MIN_STREAMED_BYTES = 8 << 20


@dataclass(frozen=True)
class Pack(Op):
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
    return binder.target.is_x86 and packed.nbytes >= _MIN_STREAMED_BYTES


def dense_result(node: Node) -> Needs:
    return [ANY] * len(node.inputs), Need(row_major(node.outputs[0].rank), dense=True)


@native.kernel(Pack, needs=dense_result)
def bind_pack(node: Node[Pack], binder: Binder) -> list[Launch]:
    source, packed = node.inputs[0], node.outputs[0]
    groups, panels, depth, width = packed.shape
    require_vectors(width, binder)
    group_stride, tap_stride, depth_stride, step = source.layout.strides
    rows = np.add.outer(np.array(node.op.taps) * tap_stride, offsets(source.shape[2:3], [depth_stride]))
    group, panel = np.arange(groups)[:, None, None], np.arange(panels)[:, None]
    first, count = pieces(depth, math.ceil(depth / _TASK_ROWS))
    tasks = task_table(
        [
            binder.address(source) + (group * group_stride + panel * width * step) * binder.itemsize,
            binder.table(rows) + first * 4,
            count,
            np.minimum(width, source.shape[3] - panel * width),
            binder.address(packed) + ((group * panels + panel) * depth + first) * width * binder.itemsize,
        ]
    )
    # If each column lies in one piece, squares of it are transposed in registers.
    staging = staging_function(binder) if np.all(np.diff(rows.ravel()) == 1) else 0
    return [binder.launch(pack_function(binder), [step, width, staging], tasks)]


def pack_function(binder: Binder) -> int:
    return binder.function(_pack_kernel)


def _pack_kernel(k: Emitter) -> None:
    arguments, task, _ = kernel_inputs(k)
    step, width, staging = arguments.take(3)
    source, rows, count, columns, panel = task.take(5)
    with k.when(step.equals(1)):
        copy_rows(k, source, rows, count, columns, panel, width)
    with k.when(step.differs(1)):
        transposed = select(staging.differs(0) & columns.equals(width), count & -k.lanes, 0)
        for row in k.range(0, transposed, k.lanes):
            start = k.advance(source, k.offset(rows, row))
            k.call(staging, *Staging(start, k.lanes, 1, width, step, k.advance(panel, row * width), width))
        # Gathering down the rows comes back to the same lines of the source while they are still in cache.
        for column in k.range(0, width, k.lanes):
            mask = k.first_lanes(minimum(columns - column, k.lanes))
            for row in k.range(transposed, count):
                gathered = k.gather(source, k.offset(rows, row) + column * step, step, mask)
                k.store(panel, row * width + column, gathered)


def copy_rows(k: Emitter, source: Val, rows: Val, count: Val, columns: Val, panel: Val, width: Val) -> None:
    """Fill a panel from contiguous rows. `rows` is a table of their offsets in `source`."""
    for row in k.range(0, count):
        start, destination = k.advance(source, k.offset(rows, row)), k.advance(panel, row * width)
        ahead = k.advance(source, k.offset(rows, minimum(row + _ROWS_AHEAD, count - 1)))
        for column, mask in k.vectors(columns):
            k.prefetch(k.advance(ahead, column), level=2)
            k.store(destination, column, k.load(start, column, mask))
        for column in k.range((columns + k.lanes - 1) & -k.lanes, width, k.lanes):
            k.store(destination, column, k.filled(0))
