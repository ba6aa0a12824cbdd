"""Convolution of bytes, on the same tables and blocks as the direct product. Each step takes four bytes at once."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from caffec.backends.cpu.native import depthwise, direct, vecmat
from caffec.backends.cpu.native.byte_packing import PackBytes
from caffec.backends.cpu.native.codegen.dot_products import BYTES_PER_LANE, dot_product_of
from caffec.backends.cpu.native.convolution import winograd_speed
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder
from caffec.backends.cpu.native.matmul import Vecmat
from caffec.backends.cpu.native.packing import filter_matrices, is_packed
from caffec.backends.cpu.native.product import Left, Part, Right, launch_product
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.tiles import panel_width
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, channels_last, round_up, row_major
from caffec.ir.opset import Conv, QuantisedConv
from caffec.ir.target import Target
from caffec.ir.types import Shape

# A layer with fewer products for each item takes longer to be quantised for than it saves.
_MIN_PRODUCTS = 50_000
# With few pixels, reading the weights takes longer than any instructions, and bytes are a quarter as much.
_FEW_PIXELS = 4
# So many bytes of weights come from memory in each run.
_MIN_STREAMED = 8 << 20


def weight_limit(node: Node[Conv], target: Target) -> int:
    """See `KernelTable.int8_limit`."""
    op, (x, w), shape, dot = node.op, node.inputs, node.outputs[0].shape, dot_product_of(target)
    if depthwise.suits(x, shape, op.groups, target):
        return dot.limit if w.shape[1] == 1 and dot.speed >= 1 else 0
    pixels = math.prod(shape[2:])
    if x.rank < 3 or (op.groups > 1 and w.shape[1] % BYTES_PER_LANE) or w.size * pixels < _MIN_PRODUCTS:
        return 0
    return dot.limit if pixels <= _FEW_PIXELS or dot.speed >= winograd_speed(node, target) else 0


@dataclass(frozen=True)
class IntegerConv(direct.DirectConv):
    """(padded x, packed filters). A step takes four channels; or if `planar`, four taps along the last axis."""

    planar: bool

    def require_filters(self, shapes: list[Shape]) -> None:
        self.require_images(shapes, self.outputs)
        kernel, channels = self.window.kernel, shapes[0][1] // self.groups
        self.require(bool(kernel) and (kernel[-1] if self.planar else channels) % BYTES_PER_LANE == 0, shapes)
        self.require(not self.planar or self.window.dilation[-1] == 1, shapes)
        depth = channels * math.prod(kernel) // BYTES_PER_LANE
        self.require(is_packed(shapes[1], self.groups, (depth,), self.outputs // self.groups), shapes)

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(dtypes == ["uint8", "int32"], dtypes)
        return ["float32"]


@native.lowering(QuantisedConv)
def lower_quantised_conv(node: Node[QuantisedConv], target: Target) -> Sequence[Value]:
    """What is added to make whole steps meets weights of 0."""
    window, groups, (x, w, factors) = node.op.window, node.op.groups, node.inputs
    if groups == 1 and x.size == x.shape[1] and w.size >= _MIN_STREAMED:
        return [_one_row(x, w, factors, target)]
    planar = x.shape[1] < BYTES_PER_LANE and window.dilation[-1] == 1
    if planar:
        matrices = ops.transpose(ops.reshape(w, (1, w.shape[0], math.prod(w.shape[1:-1]), w.shape[-1])), (0, 2, 3, 1))
        x = _extended(x, x.rank - 1, -w.shape[-1] % BYTES_PER_LANE)
        window = dataclasses.replace(window, kernel=(*w.shape[2:-1], round_up(w.shape[-1], BYTES_PER_LANE)))
    else:
        matrices, x = filter_matrices(w, groups, False), _extended(x, 1, -x.shape[1] % BYTES_PER_LANE)
    packed = ops.emit(PackBytes(panel_width(matrices.shape[3], target, w.dtype), "int32"), matrices, factors)
    sums = ops.emit(IntegerConv(window, groups, w.shape[0], planar), x, packed)
    if offset := dot_product_of(target).offset:
        sums += ops.broadcast(ops.sum(ops.round_weights(w, factors), range(1, w.rank)) * offset, sums.shape, [1])
    return [sums]


def _one_row(x: Value, w: Value, factors: Value, target: Target) -> Value:
    """Memory sets its speed, so it is multiplied in floating point, by the kernel that skips zeros."""
    pack = PackBytes(vecmat.panel_width(w.shape[0], target, w.dtype), "int8")
    row, packed = ops.cast(ops.reshape(x, (1, x.size)), w.dtype), ops.emit(pack, filter_matrices(w, 1, False), factors)
    sums = ops.emit(Vecmat(w.shape[0]), row, packed, x.graph.constant([0] * x.size))
    return ops.reshape(sums, (1, w.shape[0], *x.shape[2:]))


def _extended(x: Value, axis: int, count: int) -> Value:
    return ops.pad(x, [(0, count)] + [(0, 0)] * (x.rank - 1 - axis))


def _needs(node: Node[IntegerConv]) -> Needs:
    rank = node.inputs[0].rank
    image = Need(row_major(rank) if node.op.planar else channels_last(rank))
    return [image, Need(row_major(4), dense=True)], Need(channels_last(rank))


@native.kernel(IntegerConv, needs=_needs, epilogue=True)
def bind_conv(node: Node[IntegerConv], binder: Binder, producer: Launch | None = None) -> list[Launch]:
    op, (x, packed), shape = node.op, node.operands, node.outputs[0].shape
    channels = x.shape[1] // op.groups
    starts, taps = direct.window_tables(op, x, shape[2:], binder)
    steps = (taps.reshape(-1, channels).T.ravel() if op.planar else taps)[::BYTES_PER_LANE]
    left = Left(x, starts, binder.table(steps), channels * x.layout.strides[1], run=channels, producer=producer)
    part = Part(0, math.prod(shape) // shape[1], 0, len(steps))
    return [launch_product(node, binder, left, Right(packed), [part], op.groups)]
