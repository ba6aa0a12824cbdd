"""Convolution and its gradients as products over tables of offsets: any dimension, stride, dilation and groups."""

import dataclasses
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, offsets, pieces
from caffec.backends.cpu.native.margins import bind_margins
from caffec.backends.cpu.native.packing import filter_matrices, is_packed, pack
from caffec.backends.cpu.native.product import Left, Part, Right, launch_product
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir import ops
from caffec.ir.formula import IDENTITY
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import ANY, Need, channels_last, row_major
from caffec.ir.opset import Conv, ConvDataGrad, ConvWeightGrad, Map, Op
from caffec.ir.sizes import smaller
from caffec.ir.target import Target
from caffec.ir.types import Array, Shape
from caffec.ir.window import Window

# A weight gradient with fewer elements has too few tiles to share out, so its sum over pixels is cut instead.
_FEW_WEIGHTS = 160_000
_MAX_PARTIAL_SUMS = 16
_MIN_PIXELS_PER_SUM = 512
# With fewer channels, an image is best read in whatever layout it has.
_FEW_CHANNELS = 8


@dataclass(frozen=True)
class Product(Op):
    """A convolution, or one of its gradients, as a product with the register tile."""

    window: Window
    groups: int

    def require_images(self, shapes: list[Shape], outputs: int) -> None:
        """The first operand is the images, and the result has `outputs` columns."""
        x = shapes[0]
        self.require(len(shapes) == 2 and len(x) >= 2 and self.window.is_valid(len(x) - 2), shapes)
        self.require(self.groups > 0 and x[1] % self.groups == outputs % self.groups == 0, shapes)


@dataclass(frozen=True)
class DirectConv(Product):
    """(padded x, packed filters)."""

    outputs: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require_filters(shapes)
        size = self.window.unpadded.convolved(shapes[0][2:])
        self.require(all(n >= e for n, e in zip(shapes[0][2:], self.window.extent, strict=True)), shapes)
        return [(shapes[0][0], self.outputs, *size)]

    def require_filters(self, shapes: list[Shape]) -> None:
        self.require_images(shapes, self.outputs)
        depth = shapes[0][1] // self.groups * math.prod(self.window.kernel)
        self.require(is_packed(shapes[1], self.groups, (depth,), self.outputs // self.groups), shapes)

    def flops(self, shapes: list[Shape]) -> int:
        return 2 * math.prod(self.infer(shapes)[0]) * math.prod(self.window.kernel) * shapes[0][1] // self.groups


@dataclass(frozen=True)
class DirectDataGrad(DirectConv):
    """(dy padded by `_margins`, filters packed with their taps in order of phase), for an x of spatial `size`."""

    size: Shape

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require_filters(shapes)
        axes = zip(self.window.convolved(self.size), _margins(self.window), strict=True)
        self.require(shapes[0][2:] == tuple(count + before + after for count, (before, after) in axes), shapes)
        return [(shapes[0][0], self.outputs, *self.size)]

    def flops(self, shapes: list[Shape]) -> int:
        return super().flops(shapes) // math.prod(self.window.stride)


@dataclass(frozen=True)
class DirectWeightGrad(Product):
    """(padded x, dy) to (partial sum, channel of the group and tap, output)."""

    sums: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        x, dy = shapes
        self.require_images(shapes, dy[1])
        self.require(x[0] == dy[0] and self.fits(x, dy), shapes)
        return [(self.sums, x[1] // self.groups * math.prod(self.window.kernel), dy[1])]

    def fits(self, x: Shape, dy: Shape) -> bool:
        inside = all(n >= e for n, e in zip(x[2:], self.window.extent, strict=True))
        pixels = dy[0] * math.prod(dy[2:])
        return inside and dy[2:] == self.window.unpadded.convolved(x[2:]) and 0 < self.sums <= pixels

    def flops(self, shapes: list[Shape]) -> int:
        return 2 * math.prod(shapes[1]) * self.infer(shapes)[0][1]


def conv(op: Conv, x: Value, w: Value, target: Target) -> Value:
    padded = ops.pad(x, op.window.padding(x.shape[2:], op.window.convolved(x.shape[2:])))
    packed = pack(filter_matrices(w, op.groups, False), target)
    return ops.emit(DirectConv(op.window, op.groups, w.shape[0]), padded, packed)


def data_grad(op: ConvDataGrad, dy: Value, w: Value, target: Target) -> Value:
    taps = tuple(tap for phase in _taps_by_phase(op.window).values() for tap in phase)
    packed = pack(filter_matrices(w, op.groups, True), target, taps)
    direct = DirectDataGrad(op.window, op.groups, w.shape[1] * op.groups, op.size)
    return ops.emit(direct, ops.pad(dy, _margins(op.window)), packed)


def weight_grad(op: ConvWeightGrad, x: Value, dy: Value) -> Value:
    ((outputs, *filter_shape),) = op.infer([x.shape, dy.shape])
    is_pointwise = op.groups == math.prod(op.window.kernel) == 1 and not any(op.window.pad)
    if is_pointwise and (x.shape[1] > outputs or op.window.stride != op.window.kernel):
        # The first operand is read in place. If its pixels lie far apart, they all fall in a few sets of the cache.
        for axis, stride in enumerate(op.window.stride, start=2):
            x = ops.narrow(x, axis, 0, dy.shape[axis], stride)
        unstrided = ConvWeightGrad(dataclasses.replace(op.window, stride=op.window.kernel), 1)
        if x.shape[1] > outputs:
            return ops.transpose(weight_grad(unstrided, dy, x), (1, 0, *range(2, x.rank)))
        return weight_grad(unstrided, ops.emit(Map(IDENTITY), x), dy)
    is_small = math.prod(filter_shape) * outputs < _FEW_WEIGHTS
    sums = smaller(_MAX_PARTIAL_SUMS, math.ceil(dy.size // outputs / _MIN_PIXELS_PER_SUM)) if is_small else 1
    padded = ops.pad(x, op.window.padding(x.shape[2:], dy.shape[2:]))
    partial = ops.emit(DirectWeightGrad(op.window, op.groups, sums), padded, dy)
    return as_filters(partial, (outputs, *filter_shape), add_up=is_small)


def as_filters(partial_sums: Value, shape: Shape, add_up: bool) -> Value:
    """A DirectWeightGrad's result in the shape of the weights. Unless `add_up`, it has one sum at any image size."""
    total = ops.reshape(ops.sum(partial_sums, [0]) if add_up else partial_sums, (*shape[1:], shape[0]))
    return ops.transpose(total, (len(shape) - 1, *range(len(shape) - 1)))


def _image_need(x: Value) -> Need:
    return ANY if x.shape[1] < _FEW_CHANNELS else Need(channels_last(x.rank))


def needs(node: Node) -> Needs:
    x = node.inputs[0]
    return [_image_need(x), Need(row_major(4), dense=True)], Need(channels_last(x.rank))


def _weight_grad_needs(node: Node) -> Needs:
    x = node.inputs[0]
    return [_image_need(x), Need(channels_last(x.rank))], Need(row_major(3), dense=True)


def window_tables(op: Product, x: Value, positions: Shape, binder: Binder) -> tuple[int, Array]:
    """Where each position of the window starts, and where each tap and channel lies from there."""
    batch_stride, channel_stride, *strides = x.layout.strides
    moves = [stride * step for stride, step in zip(strides, op.window.stride, strict=True)]
    gaps = [stride * gap for stride, gap in zip(strides, op.window.dilation, strict=True)]
    starts = binder.offset_table([x.shape[0], *positions], [batch_stride, *moves])
    return starts, offsets([*op.window.kernel, x.shape[1] // op.groups], [*gaps, channel_stride])


def _group_stride(x: Value, groups: int) -> int:
    return x.shape[1] // groups * x.layout.strides[1]


def _run(x: Value, groups: int) -> int:
    return x.shape[1] // groups if x.layout.strides[1] == 1 else 1


def bind_conv(node: Node[DirectConv], binder: Binder, producer: Launch | None = None) -> list[Launch]:
    op, (x, packed) = node.op, node.operands
    shape = node.outputs[0].shape
    starts, taps = window_tables(op, x, shape[2:], binder)
    left = Left(x, starts, binder.table(taps), _group_stride(x, op.groups), run=_run(x, op.groups), producer=producer)
    part = Part(0, math.prod(shape) // shape[1], 0, len(taps))
    return [launch_product(node, binder, left, Right(packed), [part], op.groups)]


@native.kernel(DirectWeightGrad, needs=_weight_grad_needs)
def bind_weight_grad(node: Node[DirectWeightGrad], binder: Binder) -> list[Launch]:
    """The forward product with its two tables exchanged: the rows are taps, and the sum runs over pixels."""
    op, (x, dy) = node.op, node.operands
    sums, depth, outputs = node.outputs[0].shape
    starts, taps = window_tables(op, x, dy.shape[2:], binder)
    distance = x.layout.strides[-1] * math.prod(op.window.stride[-1:])
    adjacent = depth if _run(x, op.groups) == depth else 0
    left = Left(x, binder.table(np.tile(taps, sums)), starts, _group_stride(x, op.groups), distance, adjacent)
    pixel_axes = [0, *range(2, dy.rank)]
    pixels = binder.offset_table(*zip(*((dy.shape[axis], dy.layout.strides[axis]) for axis in pixel_axes), strict=True))
    shares = zip(*pieces(dy.size // outputs, sums), strict=True)
    parts = [Part(index * depth, depth, first, count) for index, (first, count) in enumerate(shares)]
    # Channels are neighbours in the image, but taps are neighbours in the weights.
    row_order = np.arange(sums * depth).reshape(sums, x.shape[1] // op.groups, -1).swapaxes(1, 2).ravel()
    return [launch_product(node, binder, left, Right(dy, pixels), parts, op.groups, row_order)]


# Pixel i of the data gradient receives from tap t only if i + pad and t * dilation are equal modulo the stride.
# That remainder is their phase, and each phase is a dense convolution of dy with its own taps.


def _taps_by_phase(window: Window) -> dict[Shape, list[int]]:
    phases: dict[Shape, list[int]] = defaultdict(list)
    for number, tap in enumerate(np.ndindex(window.kernel)):
        phases[tuple(t * d % s for t, d, s in zip(tap, window.dilation, window.stride, strict=True))].append(number)
    return phases


def _margins(window: Window) -> list[tuple[int, int]]:
    """For each axis, how far before and after its elements dy is read, in an image of any size."""
    reaches = zip(window.extent, window.pad, window.stride, strict=True)
    return [(max(0, (e - 1 - p) // s), max(0, math.ceil((e - 1 - p) / s))) for e, p, s in reaches]


def bind_data_grad(node: Node[DirectDataGrad], binder: Binder) -> list[Launch]:
    op, (dy, packed), window = node.op, node.operands, node.op.window
    batch, _, *size = node.outputs[0].shape
    batch_stride, channel_stride, *strides = dy.layout.strides
    channels = offsets([dy.shape[1] // op.groups], [channel_stride])
    tap_offsets = -(np.array(list(np.ndindex(window.kernel)), int) * window.dilation // window.stride) @ strides
    phases = _taps_by_phase(window)
    steps = np.add.outer(tap_offsets[[tap for taps in phases.values() for tap in taps]].astype(int), channels)
    first_taps = dict(zip(phases, itertools.accumulate(map(len, phases.values()), initial=0), strict=False))

    numbers = np.arange(batch * math.prod(size)).reshape(batch, *size)
    parts, starts, row_order, row = [], [], [], 0
    for first in np.ndindex(*np.minimum(size, window.stride).astype(int)):
        pixels = numbers[(slice(None), *map(slice, first, size, window.stride))]
        places = [divmod(i + pad, stride) for i, pad, stride in zip(first, window.pad, window.stride, strict=True)]
        phase = tuple(remainder for _, remainder in places)
        corner = sum((q + margin) * s for (q, _), (margin, _), s in zip(places, _margins(window), strides, strict=True))
        starts.append(corner + offsets(pixels.shape, [batch_stride, *strides]))
        row_order.append(pixels.ravel())
        taps = len(phases.get(phase, []))
        parts.append(Part(row, pixels.size, first_taps.get(phase, 0) * len(channels), taps * len(channels)))
        row += pixels.size
    margins = bind_margins(binder, dy, _margins(window), op.groups)
    tables = binder.table(np.concatenate(starts)), binder.table(steps)
    left = Left(dy, *tables, _group_stride(dy, op.groups), margins=margins, run=_run(dy, op.groups))
    order = np.concatenate(row_order) if len(parts) > 1 else None
    return [launch_product(node, binder, left, Right(packed), parts, op.groups, order)]
