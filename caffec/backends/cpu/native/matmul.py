"""Matrix products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from caffec.backends.cpu.native import vecmat
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.epilogue import EpilogueCode, epilogue_code
from caffec.backends.cpu.native.launch import Binder
from caffec.backends.cpu.native.packing import Pack, is_packed, pack
from caffec.backends.cpu.native.product import Left, Part, Right, launch_product, load_functions, repeat_product
from caffec.backends.cpu.native.product_kernel import product_function
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.tiles import bind_tiles, panel_width
from caffec.ir import ops
from caffec.ir.graph import Kind, Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import ANY, Need, row_major
from caffec.ir.opset import Matmul, Op, Transpose
from caffec.ir.target import Target
from caffec.ir.types import Shape
from caffec.ir.vision import BatchedMatmul

_ROWS = Need(row_major(2))


@dataclass(frozen=True)
class PackedMatmul(Op):
    """(a, packed b)."""

    columns: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        (rows, depth), packed = shapes
        self.require(is_packed(packed, 1, (depth,), self.columns), shapes)
        return [(rows, self.columns)]

    def flops(self, shapes: list[Shape]) -> int:
        return 2 * math.prod(shapes[0]) * self.columns


@dataclass(frozen=True)
class Vecmat(PackedMatmul):
    """(one row, a large b in wider panels, what zero times each row of b adds up to: 0 or NaN)."""

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(len(shapes) == 3 and shapes[0] == (1, *shapes[2]), shapes)
        return super().infer(shapes[:2])

    def infer_types(self, dtypes: list[str]) -> list[str]:
        """b may be int8."""
        return super().infer_types(dtypes[::2] if dtypes[1] == "int8" else dtypes)


@native.lowering(Matmul)
def lower_matmul(node: Node[Matmul], target: Target) -> Sequence[Value] | None:
    a, b = node.inputs
    if b.invariant and not a.invariant:
        matrices, columns = ops.broadcast(b, (1, 1, *b.shape), (2, 3)), b.shape[1]
        if b.size >= vecmat.MIN_ELEMENTS and a.shape[0] == 1:
            packed = ops.emit(Pack(vecmat.panel_width(columns, target, b.dtype), (0,)), matrices)
            return [ops.emit(Vecmat(columns), a, packed, ops.sum(b * 0, [1]))]
        return [ops.emit(PackedMatmul(columns), a, pack(matrices, target))]
    if _is_transposed_param(b) and not _is_param(a):
        # Weights that change at every step are not worth transposing: (a b) is (b' a')', and a is the smaller.
        return [ops.transpose(ops.matmul(ops.transpose(b), ops.transpose(a)))]
    return None


def _is_param(value: Value) -> bool:
    return value.producer is None and any(
        port.kind is Kind.PARAM and each is value for port, each in value.graph.inputs.items()
    )


def _is_transposed_param(value: Value) -> bool:
    view = value.producer
    return view is not None and isinstance(view.op, Transpose) and _is_param(view.inputs[0])


def _left(a: Value, binder: Binder) -> Left:
    rows, steps = (
        binder.offset_table([size], [stride]) for size, stride in zip(a.shape, a.layout.strides, strict=True)
    )
    return Left(a, rows, steps, run=a.shape[1] if a.layout.strides[1] == 1 else 1)


def _matmul_needs(node: Node) -> Needs:
    return [ANY, _ROWS], _ROWS


@native.kernel(Matmul, needs=_matmul_needs, epilogue=True)
def bind_matmul(node: Node[Matmul], binder: Binder) -> list[Launch]:
    a, b = node.operands
    # The columns may be the batch, so the next batch size may want a tile of any width.
    for vectors in binder.target.tile_widths:
        bind_tiles(binder, vectors * binder.lanes)
        product_function(binder, False, vectors * binder.lanes, epilogue_code(node))
    right = Right(b, binder.offset_table(b.shape[:1], b.layout.strides[:1]))
    return [launch_product(node, binder, _left(a, binder), right, [Part(0, a.shape[0], 0, a.shape[1])])]


def _batched_needs(node: Node) -> Needs:
    return [ANY, Need(row_major(3))], Need(row_major(3))


@native.kernel(BatchedMatmul, needs=_batched_needs, epilogue=True)
def bind_batched_matmul(node: Node[BatchedMatmul], binder: Binder) -> list[Launch]:
    a, b = node.operands
    (batch, rows, depth), a_strides, b_strides = a.shape, a.layout.strides, b.layout.strides
    left = Left(a, binder.offset_table([batch, rows], a_strides[:2]), binder.offset_table([depth], a_strides[2:]))
    right = Right(b, binder.offset_table([depth], b_strides[1:2]))
    first = launch_product(node, binder, left, right, [Part(0, rows, 0, depth)])
    return [repeat_product(first, batch, rows, b_strides[0] * binder.itemsize)]


def _packed_needs(node: Node) -> Needs:
    return [ANY, *(Need(row_major(value.rank), dense=True) for value in node.operands[1:])], _ROWS


def _load_both_kernels(binder: Binder, columns: int, depth: int, dtype: str, epilogue: EpilogueCode) -> None:
    """The next batch size may take the other one. `dtype` is the matrix's."""
    load_functions(binder, panel_width(columns, binder.target, binder.dtype), columns, depth, epilogue)
    vecmat.vecmat_function(binder, dtype, epilogue)


@native.kernel(PackedMatmul, Vecmat, needs=_packed_needs, epilogue=True)
def bind_packed_matmul(node: Node[Any], binder: Binder) -> list[Launch]:
    a, packed, *_ = node.operands
    if a.shape[1] * node.op.columns >= vecmat.MIN_ELEMENTS:
        binder.foresee(_load_both_kernels, node.op.columns, a.shape[1], packed.dtype, epilogue_code(node))
    if isinstance(node.op, Vecmat):
        return vecmat.bind(node, binder)
    return [launch_product(node, binder, _left(a, binder), Right(packed), [Part(0, a.shape[0], 0, a.shape[1])])]
