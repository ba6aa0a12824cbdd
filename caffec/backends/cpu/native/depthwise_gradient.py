"""The weight gradient of a convolution with one filter for each channel: the sums of all taps stay in registers."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import maximum, minimum, select
from caffec.backends.cpu.native.direct import DirectWeightGrad, as_filters
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.images import CHANNELS_LAST, Image, vector_blocks
from caffec.backends.cpu.native.launch import Binder, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, row_major
from caffec.ir.opset import ConvWeightGrad
from caffec.ir.types import Shape
from caffec.ir.window import Window

_MAX_TAPS = 49
# A partial sum has so many pixels, in runs of so many; neither is long enough to drift.
_PIXELS_PER_SUM = 512
_PIXELS_PER_RUN = 16


def suits(window: Window, x: Shape, dy: Shape, groups: int) -> bool:
    return len(x) == 4 and 1 < groups == x[1] == dy[1] and math.prod(window.kernel) <= _MAX_TAPS


@dataclass(frozen=True)
class DepthwiseWeightGrad(DirectWeightGrad):
    """(x, dy), with the result of its parent."""

    def fits(self, x: Shape, dy: Shape) -> bool:
        is_convolved = dy[2:] == self.window.convolved(x[2:]) and min(self.window.pad) >= 0
        return suits(self.window, x, dy, self.groups) and is_convolved and 0 < self.sums <= math.prod(dy) // dy[1]


def weight_grad(op: ConvWeightGrad, x: Value, dy: Value) -> Value:
    partial = DepthwiseWeightGrad(op.window, op.groups, math.ceil(dy.size // op.groups / _PIXELS_PER_SUM))
    return as_filters(ops.emit(partial, x, dy), (op.groups, 1, *op.window.kernel), add_up=True)


def _needs(node: Node) -> Needs:
    return [CHANNELS_LAST, CHANNELS_LAST], Need(row_major(3), dense=True)


@native.kernel(DepthwiseWeightGrad, needs=_needs)
def bind_weight_grad(node: Node[DepthwiseWeightGrad], binder: Binder) -> list[Launch]:
    (x, dy), (sums, taps, channels) = node.operands, node.outputs[0].shape
    first, count = pieces(dy.size // channels, sums)
    results = binder.address(node.outputs[0]) + np.arange(sums) * (taps * channels * binder.itemsize)
    words = [*Image.of(x, binder), *Image.of(dy, binder), channels, binder.shared_zeros(channels)]
    function = binder.function(_weight_grad_kernel, node.op.window, channels % binder.lanes)
    return [binder.launch(function, words, task_table([results, first, first + count]))]


def _weight_grad_kernel(k: Emitter, window: Window, tail: int) -> None:
    words, task, _ = kernel_inputs(k)
    x, dy, (channels, zeros) = words.record(Image), words.record(Image), words.take(2)
    result, first, stop = task.take(3)
    taps = list(np.ndindex(window.kernel))
    # For each pixel of a run, the address of what each tap sees. Caffe multiplies the padding too.
    table, pixel = k.stack(8 * len(taps) * _PIXELS_PER_RUN), k.variable(first)
    for index, mask in k.vectors(channels * len(taps)):
        k.store(result, index, k.filled(0), mask)
    for _ in k.repeat(lambda: pixel.value < stop):
        line, column = pixel.value // dy.width, pixel.value % dy.width
        image, row = line // dy.height, line % dy.height
        count = minimum(minimum(stop - pixel.value, dy.width - column), _PIXELS_PER_RUN)
        for each in k.range(0, count):
            for number, tap in enumerate(taps):
                axes = zip((row, column + each), tap, window.stride, window.dilation, window.pad, strict=True)
                i, j = (place * stride + (index * dilation - pad) for place, index, stride, dilation, pad in axes)
                is_inside = (minimum(i, j) >= 0) & (maximum(i - x.height, j - x.width) < 0)
                k.set_word(table, each * len(taps) + number, select(is_inside, x.pixel(k, image, i, j), zeros))
        # Channels are outermost here, which the CPU's prefetcher cannot follow. The next run is fetched in order.
        newest = [
            row * window.stride[0] + (window.extent[0] - 1 - window.pad[0] - i)
            for i in range(min(window.stride[0], window.kernel[0]))
        ]
        next_diffs = dy.pixel(k, image, row, column + count)
        next_seen = [x.pixel(k, image, each, (column + count) * window.stride[1]) for each in newest]
        for ((channel, live),) in vector_blocks(k, channels, tail, 1):
            totals, mask = [k.variable(k.filled(0)) for _ in taps], k.some_lanes(live)
            for each in k.range(0, count):
                diffs = k.load(dy.pixel(k, image, row, column + each), channel, mask)
                fetched = (channel * count + each * k.lanes) * k.itemsize
                k.prefetch(next_diffs + fetched, level=2)
                for start, part in itertools.product(next_seen, range(min(window.stride[1], 2))):
                    k.prefetch(start + fetched * window.stride[1] + part * k.target.vector_bytes, level=2)
                for number, total in enumerate(totals):
                    seen = k.load(k.word(table, each * len(taps) + number), channel, mask)
                    total.value = k.fma(seen, diffs, total.value)
            for number, total in enumerate(totals):
                place = channels * number + channel
                k.store(result, place, k.load(result, place, mask) + total.value, mask)
        pixel.value += count
