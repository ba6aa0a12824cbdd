"""Convolution with one filter for each channel, vectorised across channels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index, Mask, Variable
from caffec.backends.cpu.native.codegen.values import Val, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode, bind_epilogue
from caffec.backends.cpu.native.images import CHANNELS_LAST, Image, channel_blocks, channel_tail, line_tasks
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs
from caffec.backends.cpu.native.packing import Pack, filter_matrices, is_packed, require_vectors
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, round_up, row_major
from caffec.ir.opset import ConvWeightGrad, Op
from caffec.ir.target import Target
from caffec.ir.types import Shape
from caffec.ir.window import Window

# Windows with at most so many taps are unrolled.
MAX_UNROLLED_TAPS = 25


@dataclass(frozen=True)
class Depthwise(Op):
    """(x, packed filters). If `transposed`, the data gradient."""

    window: Window
    size: Shape
    transposed: bool

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        x, filters = shapes
        image, response = (self.size, x[2:]) if self.transposed else (x[2:], self.size)
        self.require(len(x) == 4 and self.window.is_valid(2) and response == self.window.convolved(image), shapes)
        self.require(filters[:2] == (1, 1) and is_packed(filters, 1, (math.prod(self.window.kernel),), x[1]), shapes)
        return [(*x[:2], *self.size)]

    def flops(self, shapes: list[Shape]) -> int:
        responses = shapes[0] if self.transposed else self.infer(shapes)[0]
        return 2 * math.prod(responses) * math.prod(self.window.kernel)


def conv(op: Depthwise, x: Value, w: Value, target: Target) -> Value:
    width = round_up(w.shape[0], target.lanes(w.dtype))
    taps = tuple(range(math.prod(op.window.kernel)))
    return ops.emit(op, x, ops.emit(Pack(width, taps), filter_matrices(w, 1, transposed=False)))


def weight_grad(op: ConvWeightGrad, x: Value, dy: Value) -> Value:
    """One reduction for each tap, which fusion makes a single pass."""
    window, padded = op.window, ops.pad(x, op.window.padding(x.shape[2:], dy.shape[2:]))
    seen = []
    for tap in np.ndindex(window.kernel):
        view = padded
        for axis, index in enumerate(tap):
            view = ops.narrow(view, 2 + axis, index * window.dilation[axis], dy.shape[2 + axis], window.stride[axis])
        seen.append(view)
    sums = [ops.unbroadcast(view * dy, [1]) for view in seen]
    columns = [ops.broadcast(each, (x.shape[1], 1), [0]) for each in sums]
    return ops.reshape(ops.concat(columns, 1), (x.shape[1], 1, *window.kernel))


class _Axis(NamedTuple):
    size: Word
    # Tables of, for each position of the result, the first input and tap that reach it, and how many do.
    inputs: Word
    taps: Word
    counts: Word
    # How far the input and the tap move from one of those to the next.
    input_step: Word
    tap_step: Word
    tap_stride: Word
    kernel: Word


def _steps(op: Depthwise, axis: int) -> tuple[int, int]:
    stride, dilation = op.window.stride[axis], op.window.dilation[axis]
    common = math.gcd(stride, dilation)
    return (-dilation // common, stride // common) if op.transposed else (dilation, 1)


def _axis(op: Depthwise, axis: int, input_size: int, strides: tuple[int, int], binder: Binder) -> _Axis:
    """Offsets count elements: `strides` are those of the input and of the taps along this axis."""
    stride, pad = op.window.stride[axis], op.window.pad[axis]
    result, reach = np.arange(op.size[axis])[:, None], np.arange(op.window.kernel[axis]) * op.window.dilation[axis]
    inputs, remainder = np.divmod(result + pad - reach, stride) if op.transposed else (result * stride - pad + reach, 0)
    reaches = (remainder == 0) & (inputs >= 0) & (inputs < input_size)
    first_tap = reaches.argmax(1)
    first_input = np.take_along_axis(inputs, first_tap[:, None], 1).clip(0, input_size)
    starts, taps, counts = map(binder.table, (first_input * strides[0], first_tap, reaches.sum(1)))
    input_step, tap_step = _steps(op, axis)
    return _Axis(
        op.size[axis],
        starts,
        taps,
        counts,
        input_step * strides[0],
        tap_step * strides[1],
        strides[1],
        op.window.kernel[axis],
    )


def _needs(node: Node) -> Needs:
    return [CHANNELS_LAST, Need(row_major(4), dense=True)], CHANNELS_LAST


@native.kernel(Depthwise, needs=_needs, epilogue=True)
def bind_depthwise(node: Node[Depthwise], binder: Binder) -> list[Launch]:
    op, (x, filters) = node.op, node.operands
    image, width = Image.of(x, binder), filters.shape[3]
    require_vectors(width, binder)
    rows = _axis(op, 0, image.height, (image.row_stride, op.window.kernel[1] * width), binder)
    columns = _axis(op, 1, image.width, (image.pixel_stride, width), binder)
    whole = tuple(math.ceil(taps / _steps(op, axis)[1]) for axis, taps in enumerate(op.window.kernel))
    epilogue, epilogue_words = bind_epilogue(node, binder)
    unrolled = whole if math.prod(whole) <= MAX_UNROLLED_TAPS else (0, 0)
    function = binder.function(_depthwise_kernel, channel_tail(x.shape[1], binder), unrolled, op.transposed, epilogue)
    words = [image.address, image.image_stride, binder.address(filters), binder.shared_zeros(width), x.shape[1]]
    words += [*rows, *columns, *epilogue_words]
    return [binder.launch(function, words, line_tasks(node.outputs[0].shape, math.prod(whole)))]


def _depthwise_kernel(
    k: Emitter, tail: int, unrolled: tuple[int, int], transposed: bool, epilogue_code: EpilogueCode
) -> None:
    words, task, _ = kernel_inputs(k)
    x, image_stride, filters, zeros, channels = words.take(5)
    rows, columns = words.record(_Axis), words.record(_Axis)
    epilogue = Epilogue(k, epilogue_code, words)

    def pixel_at(first: Val, i: Index, j: Index) -> Val:
        return k.advance(first, rows.input_step * i + columns.input_step * j)

    def weights_at(first: Val, i: Index, j: Index) -> Val:
        return k.advance(first, rows.tap_step * i + columns.tap_step * j)

    def add_tap(totals: Sequence[Variable], vectors: Sequence[tuple[Val, Mask]], pixel: Val, weights: Val) -> None:
        for total, (channel, mask) in zip(totals, vectors, strict=True):
            total.value = k.fma(k.load(pixel, channel, mask), k.load(weights, channel), total.value)

    def every_tap(height: Val, width: Val) -> Iterator[tuple[Val, Val]]:
        for i in k.range(0, height):
            for j in k.range(0, width):
                yield i, j

    def border_taps(seen: Val, taps: Val, top: Val, left: Val, height: Val, width: Val) -> Iterator[tuple[Val, Val]]:
        """Going forward, Caffe multiplies the padding too, so a NaN weight reaches every pixel."""
        if transposed:
            for i, j in every_tap(height, width):
                yield pixel_at(seen, i, j), weights_at(taps, i, j)
            return
        for tap in np.ndindex(unrolled) if all(unrolled) else every_tap(rows.kernel, columns.kernel):
            i, j = tap[0] - top, tap[1] - left
            is_inside = (i >= 0) & (i < height) & (j >= 0) & (j < width)
            yield select(is_inside, pixel_at(seen, i, j), zeros), weights_at(filters, *tap)

    for line in k.range(*task.take(2)):
        row = line % rows.size
        line_start = k.advance(x, line // rows.size * image_stride + k.offset(rows.inputs, row))
        top, height = k.offset(rows.taps, row), k.offset(rows.counts, row)
        for column in k.range(0, columns.size):
            seen = k.advance(line_start, k.offset(columns.inputs, column))
            left, width = k.offset(columns.taps, column), k.offset(columns.counts, column)
            taps = k.advance(filters, top * rows.tap_stride + left * columns.tap_stride)
            is_whole = height.equals(unrolled[0] or -1) & width.equals(unrolled[1])
            store = epilogue.row(line * columns.size + column)
            for vectors in channel_blocks(k, channels, tail):
                totals = [k.variable(k.filled(0)) for _ in vectors]
                with k.when(is_whole):
                    for tap in np.ndindex(unrolled):
                        add_tap(totals, vectors, pixel_at(seen, *tap), weights_at(taps, *tap))
                with k.when(is_whole ^ 1):
                    for pixel, weights in border_taps(seen, taps, top, left, height, width):
                        add_tap(totals, vectors, pixel, weights)
                for total, (channel, mask) in zip(totals, vectors, strict=True):
                    store(channel, total.value, mask)
