"""Max and average pooling and their gradients, vectorised across channels.

All compute each pixel of their result from a rectangle of their input, so no two tasks write to one place.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter, Mask
from caffec.backends.cpu.native.codegen.values import I32, Val, maximum, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode, bind_epilogue
from caffec.backends.cpu.native.images import Image, all_channels_last, channel_blocks, channel_tail, line_tasks
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.opset import MAX_POOL_FLOOR, AvePool, AvePoolGrad, MaxPool, MaxPoolGrad, Pool, QuantisedMaxPool
from caffec.ir.target import LINE_BYTES
from caffec.ir.types import Array

_PREFETCH_BYTES = 2048


class _Axis(NamedTuple):
    """Tables for one spatial axis."""

    size: Word
    # For each position of the result, the range of the input that it is computed from.
    starts: Word
    stops: Word
    # For each position of the window, its length in an average.
    lengths: Word


def _axis(op: Pool, axis: int, input_size: int, binder: Binder) -> _Axis:
    kernel, stride, pad = op.window.kernel[axis], op.window.stride[axis], op.window.pad[axis]
    result = np.arange(op.size[axis])
    bounds: tuple[Array, Array]
    if isinstance(op, MaxPoolGrad | AvePoolGrad):
        image_size, windows = op.size[axis], np.arange(input_size)
        bounds = (result + pad - kernel) // stride + 1, (result + pad) // stride + 1
    else:
        image_size, windows = input_size, result
        bounds = result * stride - pad, result * stride - pad + kernel
    starts, stops = (binder.table(np.minimum(np.maximum(bound, 0), input_size)) for bound in bounds)
    lengths = np.minimum(np.maximum(image_size + 2 * pad - windows * stride, 1), kernel)
    return _Axis(op.size[axis], starts, stops, binder.table(lengths, binder.dtype))


@native.kernel(MaxPool, MaxPoolGrad, AvePool, AvePoolGrad, needs=all_channels_last, epilogue=True)
@native.kernel(QuantisedMaxPool, needs=all_channels_last)
def bind_pool(node: Node[Pool], binder: Binder) -> list[Launch]:
    op, x = node.op, node.inputs[0]
    indexed = isinstance(op, MaxPool) and op.indexed
    # The places of the maxima are written beside the epilogue, which an op of two results never has.
    others = [node.outputs[1]] if indexed else node.operands[1:]
    stored = Node(op, node.inputs, node.outputs[:1], node.role) if indexed else node
    epilogue, epilogue_words = bind_epilogue(stored, binder)
    axes = [word for axis in (0, 1) for word in _axis(op, axis, x.shape[2 + axis], binder)]
    images = [word for value in [x, *others] for word in Image.of(value, binder)]
    tail = channel_tail(x.shape[1], binder.target.lanes(x.dtype))
    function = binder.function(_KERNELS[type(op)], tail, epilogue, len(others), dtype=x.dtype)
    result = node.outputs[0]
    tasks = line_tasks(result.shape, math.prod(op.window.kernel))
    return [binder.launch(function, [x.shape[1], *axes, *images, *epilogue_words], tasks)]


class _Pixel(NamedTuple):
    """A block of channels of one pixel of the result."""

    image: Val
    row: Val
    column: Val
    number: Val
    vectors: Sequence[tuple[Val, Mask]]


class _Walk:
    def __init__(self, k: Emitter, tail: int, epilogue: EpilogueCode, other_images: int) -> None:
        words, task, scratch = kernel_inputs(k)
        self.k, self.tail = k, tail
        self.first_line, self.stop_line = task.take(2)
        self.channels = words.next()
        self.rows, self.columns = words.record(_Axis), words.record(_Axis)
        self.input, *self.others = (Image.read(words, scratch) for _ in range(1 + other_images))
        self.epilogue = Epilogue(k, epilogue, words)
        # Only training has the places of maxima, and its images seldom fit in the caches.
        self.prefetches = other_images > 0
        self.pixels_ahead = k.integer(_PREFETCH_BYTES // k.itemsize) // maximum(self.channels, 1) + 1

    def pixels(self) -> Iterator[_Pixel]:
        k = self.k
        for line in k.range(self.first_line, self.stop_line):
            image, row = line // self.rows.size, line % self.rows.size
            for column in k.range(0, self.columns.size):
                for vectors in channel_blocks(k, self.channels, self.tail):
                    yield _Pixel(image, row, column, line * self.columns.size + column, vectors)

    def bounds(self, pixel: _Pixel) -> list[Val]:
        axes = (self.rows, pixel.row), (self.columns, pixel.column)
        return [self.k.offset(table, index) for axis, index in axes for table in (axis.starts, axis.stops)]

    def window(self, pixel: _Pixel) -> Iterator[tuple[Val, Val]]:
        top, bottom, left, right = self.bounds(pixel)
        for row in self.k.range(top, bottom):
            for column in self.k.range(left, right):
                yield row, column

    def load(self, image: Image, pixel: _Pixel, row: Val, column: Val, element: Any = None) -> list[Val]:
        address = self.visit(image, pixel, row, column, element)
        return [self.k.load(address, channel, mask, element) for channel, mask in pixel.vectors]

    def visit(self, image: Image, pixel: _Pixel, row: Val, column: Val, element: Any, writes: bool = False) -> Val:
        """Gives the address at this row and column, and prefetches the same channels further on."""
        k, address = self.k, image.pixel(self.k, pixel.image, row, column, element)
        if self.prefetches:
            later = k.advance(address, image.pixel_stride * self.pixels_ahead, element)
            for channel, _ in pixel.vectors[:: LINE_BYTES // k.target.vector_bytes]:
                k.prefetch(k.advance(later, channel, element), 1, writes)
        return address

    def reciprocal_area(self, row: Val, column: Val) -> Val:
        k = self.k
        return k.splat(1 / (k.scalar(self.rows.lengths, row) * k.scalar(self.columns.lengths, column)))

    def place(self, row: Val, column: Val, width: Val) -> Val:
        return self.k.splat((row * width + column).cast("trunc", I32))

    def store(self, pixel: _Pixel, results: Sequence[Val]) -> None:
        if self.prefetches:
            later = minimum(pixel.number + 2 * self.pixels_ahead, self.stop_line * self.columns.size - 1)
            self.epilogue.prefetch_row(later, pixel.vectors[0][0], len(pixel.vectors) * self.k.lanes)
        store = self.epilogue.row(pixel.number)
        for (channel, mask), result in zip(pixel.vectors, results, strict=True):
            store(channel, result, mask)


def _max_pool(k: Emitter, tail: int, epilogue: EpilogueCode, indexed: int) -> None:
    walk = _Walk(k, tail, epilogue, indexed)
    for pixel in walk.pixels():
        top, bottom, left, right = walk.bounds(pixel)
        is_empty = (top >= bottom) | (left >= right)
        best = [k.variable(select(is_empty, k.filled(0), MAX_POOL_FLOOR)) for _ in pixel.vectors]
        places = [k.variable(select(is_empty, -1, walk.place(top, left, walk.input.width))) for _ in pixel.vectors]
        for row, column in walk.window(pixel):
            here = walk.place(row, column, walk.input.width)
            for seen, value, place in zip(walk.load(walk.input, pixel, row, column), best, places, strict=True):
                better = seen > value.value
                value.value, place.value = select(better, seen, value.value), select(better, here, place.value)
        walk.store(pixel, [value.value for value in best])
        for image in walk.others:
            address = walk.visit(image, pixel, pixel.row, pixel.column, I32, writes=True)
            for (channel, mask), place in zip(pixel.vectors, places, strict=True):
                k.store(address, channel, place.value, mask)


def _max_pool_bytes(k: Emitter, tail: int, epilogue: EpilogueCode, other_images: int) -> None:
    walk = _Walk(k, tail, epilogue, other_images)
    for pixel in walk.pixels():
        best = [k.variable(k.filled(0)) for _ in pixel.vectors]
        for row, column in walk.window(pixel):
            for seen, value in zip(walk.load(walk.input, pixel, row, column), best, strict=True):
                value.value = k.math("umax", value.value, seen)
        walk.store(pixel, [value.value for value in best])


def _max_pool_grad(k: Emitter, tail: int, epilogue: EpilogueCode, other_images: int) -> None:
    walk = _Walk(k, tail, epilogue, other_images)
    for pixel in walk.pixels():
        here = walk.place(pixel.row, pixel.column, walk.columns.size)
        totals = [k.variable(k.filled(0)) for _ in pixel.vectors]
        for row, column in walk.window(pixel):
            diffs, places = (
                walk.load(walk.input, pixel, row, column),
                walk.load(walk.others[0], pixel, row, column, I32),
            )
            for total, diff, place in zip(totals, diffs, places, strict=True):
                total.value = select(place.equals(here), total.value + diff, total.value)
        walk.store(pixel, [total.value for total in totals])


def _ave_pool(k: Emitter, tail: int, epilogue: EpilogueCode, other_images: int) -> None:
    walk = _Walk(k, tail, epilogue, other_images)
    for pixel in walk.pixels():
        totals = [k.variable(k.filled(0)) for _ in pixel.vectors]
        top, bottom, left, right = walk.bounds(pixel)
        # Each row is summed by itself, so that a large window does not drift.
        for row in k.range(top, bottom):
            lines = [k.variable(k.filled(0)) for _ in pixel.vectors]
            for column in k.range(left, right):
                for line, seen in zip(lines, walk.load(walk.input, pixel, row, column), strict=True):
                    line.value += seen
            for total, line in zip(totals, lines, strict=True):
                total.value += line.value
        share = walk.reciprocal_area(pixel.row, pixel.column)
        walk.store(pixel, [total.value * share for total in totals])


def _ave_pool_grad(k: Emitter, tail: int, epilogue: EpilogueCode, other_images: int) -> None:
    walk = _Walk(k, tail, epilogue, other_images)
    for pixel in walk.pixels():
        totals = [k.variable(k.filled(0)) for _ in pixel.vectors]
        for row, column in walk.window(pixel):
            share = walk.reciprocal_area(row, column)
            for total, diff in zip(totals, walk.load(walk.input, pixel, row, column), strict=True):
                total.value = k.fma(diff, share, total.value)
        walk.store(pixel, [total.value for total in totals])


_KERNELS = {
    MaxPool: _max_pool,
    QuantisedMaxPool: _max_pool_bytes,
    MaxPoolGrad: _max_pool_grad,
    AvePool: _ave_pool,
    AvePoolGrad: _ave_pool_grad,
}
