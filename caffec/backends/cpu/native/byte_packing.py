"""Rounds weights to bytes, and copies them into panels."""

import math
from dataclasses import dataclass

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import HELD_AS, I32, maximum, minimum
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.packing import require_vectors
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.kernels import Needs
from caffec.ir.layout import ANY, Need, row_major
from caffec.ir.opset import Op
from caffec.ir.types import ITEMSIZES, Shape

_TASK_ROWS = 256


@dataclass(frozen=True)
class PackBytes(Op):
    """(matrices, a factor for each group and column): `Pack` of `round_weights`.

    Each element of the result, an "int8" or an "int32", holds as many rows of one tap as it has bytes.
    """

    width: int
    dtype: str

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        (groups, taps, depth, columns), factors = shapes
        self.require(self.width > 0 and factors == (groups * columns,) and self.dtype in ("int8", "int32"), shapes)
        return [(groups, math.ceil(columns / self.width), taps * math.ceil(depth / ITEMSIZES[self.dtype]), self.width)]

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(dtypes == ["float32"] * 2, dtypes)
        return [self.dtype]


def _needs(node: Node) -> Needs:
    return [ANY, Need((0,), dense=True)], Need(row_major(4), dense=True)


@native.kernel(PackBytes, needs=_needs)
def bind_pack(node: Node[PackBytes], binder: Binder) -> list[Launch]:
    (source, factors), packed = node.inputs, node.outputs[0]
    groups, panels, rows, width = packed.shape
    require_vectors(width, binder)
    (group_stride, *strides), (depth, columns) = source.layout.strides, source.shape[2:]
    group, panel = np.arange(groups)[:, None, None], np.arange(panels)[:, None]
    tasks = task_table(
        [
            binder.address(source) + (group * group_stride + panel * width * strides[2]) * binder.itemsize,
            binder.address(factors) + (group * columns + panel * width) * binder.itemsize,
            binder.address(packed) + (group * panels + panel) * rows * width * ITEMSIZES[packed.dtype],
            columns - panel * width,
            *pieces(rows, math.ceil(rows / _TASK_ROWS)),
        ]
    )
    return [binder.launch(binder.function(_pack_kernel, packed.dtype), [*strides, depth, width], tasks)]


def _pack_kernel(k: Emitter, dtype: str) -> None:
    arguments, task, _ = kernel_inputs(k)
    tap_stride, depth_stride, step, depth, width = arguments.take(5)
    source, factors, panel, columns, first, count = task.take(6)
    size = ITEMSIZES[dtype]
    rows_per_tap = (depth + size - 1) // size
    for column in k.range(0, width, k.lanes):
        live = minimum(columns - column, k.lanes)
        scales = k.load(factors, column, k.first_lanes(live))
        for row in k.range(first, first + count):
            tap, deep, word = row // rows_per_tap, row % rows_per_tap * size, k.filled(0, I32)
            for byte in range(size):
                start = tap * tap_stride + (deep + byte) * depth_stride + column * step
                mask = k.first_lanes(minimum(live, (depth - deep - byte) * k.lanes))
                rounded = k.math("floor", k.gather(source, start, step, mask) * scales + 0.5)
                word |= (maximum(minimum(rounded, 127), -127).cast("fptosi", I32) & 255) << (8 * byte)
            k.store(panel, row * width + column, word.resized(HELD_AS[dtype]))
