"""The weight gradient of a convolution with one filter for each channel: the sums of all taps stay in registers."""

import math
from dataclasses import dataclass
from itertools import chain

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter, Mask
from caffec.backends.cpu.native.codegen.values import Val, minimum, select
from caffec.backends.cpu.native.direct import DirectWeightGrad, as_filters
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.images import CHANNELS_LAST, Image, shared_taps, vector_blocks
from caffec.backends.cpu.native.launch import Binder, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.prefetching import prefetch_bytes
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, row_major
from caffec.ir.opset import ConvWeightGrad
from caffec.ir.types import Shape
from caffec.ir.window import Window

_MAX_TAPS = 49
# A partial sum has too few pixels to drift. They are taken in short runs, so that memory is read nearly in order.
_PIXELS_PER_SUM = 512
_PIXELS_PER_RUN = 4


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
    image = Image.of(x, binder)
    zeros = binder.shared_zeros((image.width - 1) * image.pixel_stride + channels)
    function = binder.function(_weight_grad_kernel, node.op.window, channels % binder.lanes)
    words = [*image, *Image.of(dy, binder), channels, zeros]
    return [binder.launch(function, words, task_table([results, first, first + count]))]


def _weight_grad_kernel(k: Emitter, window: Window, tail: int) -> None:
    words, task, _ = kernel_inputs(k)
    x, dy, (channels, zeros) = words.record(Image), words.record(Image), words.take(2)
    result, first, stop = task.take(3)
    (height, width), (row_stride, stride), (row_gap, gap) = window.kernel, window.stride, window.dilation
    shared = shared_taps(width, stride, gap)

    def slide(image: Val, row: Val, left: Val, count: Val, channel: Val, mask: Mask) -> None:
        """Take one vector of channels along a run of pixels."""
        tops = [row * row_stride + (i * row_gap - window.pad[0]) for i in range(height)]
        # Caffe multiplies the padding too.
        starts = [select((top >= 0) & (top < x.height), x.pixel(k, image, top, 0), zeros) for top in tops]

        def load(column: Val, tap: int) -> list[Val]:
            place = column * stride + (tap * gap - window.pad[1])
            seen = [k.variable(k.filled(0)) for _ in starts]
            with k.when((place >= 0) & (place < x.width)):
                for each, start in zip(seen, starts, strict=True):
                    each.value = k.load(start, place * x.pixel_stride + channel, mask)
            return [each.value for each in seen]

        totals = [[k.variable(k.filled(0)) for _ in starts] for _ in range(width)]
        held = [list(map(k.variable, load(left, tap))) for tap in range(shared)]
        for column in k.range(left, left + count):
            prefetch(image, row, left, tops[-1], channel * count + (column - left) * k.lanes)
            seen = [[each.value for each in tap] for tap in held] + [load(column, tap) for tap in range(shared, width)]
            diffs = k.load(dy.pixel(k, image, row, column), channel, mask)
            for total, each in zip(chain(*totals), chain(*seen), strict=True):
                total.value = k.fma(each, diffs, total.value)
            for variable, each in zip(chain(*held), chain(*seen[stride:]), strict=False):
                variable.value = each
        for i, j in np.ndindex(height, width):
            place = channels * (i * width + j) + channel
            k.store(result, place, k.load(result, place, mask) + totals[j][i].value, mask)

    def prefetch(image: Val, row: Val, left: Val, bottom: Val, done: Val) -> None:
        """As much of the next line as is `done` of this one, in order. The CPU's prefetcher cannot follow a slide."""
        prefetch_bytes(k, k.advance(dy.pixel(k, image, row + 1, left), done), k.target.vector_bytes)
        for more in range(min(row_stride, height)):
            start = x.pixel(k, image, bottom + (row_stride - more), left * stride)
            prefetch_bytes(k, k.advance(start, done * stride), min(stride, width) * k.target.vector_bytes)

    for index, mask in k.vectors(channels * (height * width)):
        k.store(result, index, k.filled(0), mask)
    pixel = k.variable(first)
    for _ in k.repeat(lambda: pixel.value < stop):
        line, column = pixel.value // dy.width, pixel.value % dy.width
        count = minimum(minimum(stop - pixel.value, dy.width - column), _PIXELS_PER_RUN)
        for ((channel, live),) in vector_blocks(k, channels, tail, 1):
            slide(line // dy.height, line % dy.height, column, count, channel, k.some_lanes(live))
        pixel.value += count
