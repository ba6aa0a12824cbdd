"""Pooling and alignment of regions, and their gradients.

Regions overlap, so a task of a gradient owns some channels of the result and adds every region into them in turn.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index
from caffec.backends.cpu.native.codegen.values import I32, I64, Val, maximum, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.images import CHANNELS_LAST, channel_blocks, channel_tail, line_tasks
from caffec.backends.cpu.native.launch import Binder, Words, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.strided import Strided, strided_words
from caffec.ir import vision
from caffec.ir.graph import Node
from caffec.ir.kernels import Needs
from caffec.ir.layout import ANY, Need, row_major
from caffec.ir.target import LINE_BYTES
from caffec.ir.types import Array

# Only for cutting work into tasks.
_USUAL_BIN_PIXELS = 8
_TASKS_PER_THREAD = 2
# Position-sensitive pooling sums so many planes at once, which spreads the cost of walking a bin.
_MAX_PLANES = 8

_ROW_MAJOR = Need(row_major(4))


def _channels_last(node: Node) -> Needs:
    return [CHANNELS_LAST, *[ANY] * (len(node.operands) - 1)], CHANNELS_LAST


def _channel_tasks(channels: int, binder: Binder) -> Array:
    """The first and the number. No two share a cache line of a pixel."""
    return task_table(pieces(channels, binder.threads * _TASKS_PER_THREAD, LINE_BYTES // binder.itemsize))


def _real(k: Emitter, number: Val) -> Val:
    return number.cast("sitofp", k.real)


def _clamped(number: Val, limit: Index) -> Val:
    """As an integer from 0 to `limit`. Clamped as a float first, since converting one out of range is undefined."""
    return minimum(select(number > 0, minimum(number, 2.0**31), 0).cast("fptosi", I64), limit)


def _clear(k: Emitter, address: Val, count: Val) -> None:
    for index, mask in k.vectors(count):
        k.store(address, index, k.filled(0), mask)


def _clear_channels(k: Emitter, dx: Strided, first: Val, count: Val) -> None:
    for image in k.range(0, dx.shape[0]):
        for row in k.range(0, dx.shape[2]):
            for column in k.range(0, dx.shape[3]):
                _clear(k, dx.at(image, first, row, column), count)


def _add(k: Emitter, address: Val, index: Index, amount: Val) -> None:
    k.set_scalar(address, index, k.scalar(address, index) + amount)


class _Bin(NamedTuple):
    image: Val
    top: Val
    bottom: Val
    left: Val
    right: Val

    @property
    def area(self) -> Val:
        return (self.bottom - self.top) * (self.right - self.left)


class _Bins:
    def __init__(self, k: Emitter, words: Words) -> None:
        self._images = Strided(k, words, 1)
        self._tops, self._bottoms, self._lefts, self._rights = (Strided(k, words, 2) for _ in range(4))

    def inside(self, x: Strided, region: Val, i: Val, j: Val) -> _Bin:
        def bounds(start: Val, stop: Val, size: Val) -> tuple[Val, Val]:
            first = _clamped(start, size)
            return first, select(start < stop, _clamped(stop, size), first)

        rows = bounds(self._tops.read(region, i), self._bottoms.read(region, i), x.shape[2])
        columns = bounds(self._lefts.read(region, j), self._rights.read(region, j), x.shape[3])
        return _Bin(_clamped(self._images.read(region), x.shape[0] - 1), *rows, *columns)


def _bins_of_lines(k: Emitter, y: Strided, first: Index, stop: Val) -> Iterator[tuple[Val, Val, Val]]:
    """The region, row and column of each bin. Lines are the rows of all the regions' grids, numbered through."""
    for line in k.range(first, stop):
        region, i = line // y.shape[2], line % y.shape[2]
        for j in k.range(0, y.shape[3]):
            yield region, i, j


@native.kernel(vision.RegionMaxPool, needs=_channels_last)
def bind_max_pool(node: Node[vision.RegionMaxPool], binder: Binder) -> list[Launch]:
    shape = node.outputs[0].shape
    function = binder.function(_region_max_pool, channel_tail(shape[1], binder.lanes), bool(node.op.indexed))
    return [binder.launch(function, strided_words(node, binder), line_tasks(shape, _USUAL_BIN_PIXELS))]


def _region_max_pool(k: Emitter, tail: int, indexed: bool) -> None:
    words, task, _ = kernel_inputs(k)
    x, bins, y = Strided(k, words, 4), _Bins(k, words), Strided(k, words, 4)
    all_places = Strided(k, words, 4, I32) if indexed else None
    for region, i, j in _bins_of_lines(k, y, *task.take(2)):
        own = bins.inside(x, region, i, j)
        is_empty, first_line = own.area.equals(0), own.image * x.shape[2]
        corner = select(is_empty, -1, (first_line + own.top) * x.shape[3] + own.left)
        for vectors in channel_blocks(k, x.shape[1], tail):
            best = [k.variable(select(is_empty, k.filled(0), -math.inf)) for _ in vectors]
            places = [k.variable(k.splat(corner.cast("trunc", I32))) for _ in vectors]
            for row in k.range(own.top, own.bottom):
                for column in k.range(own.left, own.right):
                    pixel = x.at(own.image, 0, row, column)
                    here = k.splat(((first_line + row) * x.shape[3] + column).cast("trunc", I32))
                    for (channel, mask), value, place in zip(vectors, best, places, strict=True):
                        seen, held = k.load(pixel, channel, mask), value.value
                        stays = (seen <= held) | held.differs(held)
                        value.value, place.value = select(stays, held, seen), select(stays, place.value, here)
            for (channel, mask), value, place in zip(vectors, best, places, strict=True):
                k.store(y.at(region, 0, i, j), channel, value.value, mask)
                if all_places:
                    k.store(all_places.at(region, 0, i, j), channel, place.value, mask)


def _max_pool_grad_needs(node: Node) -> Needs:
    return [ANY, ANY], Need(CHANNELS_LAST.order, dense=True)


@native.kernel(vision.RegionMaxPoolGrad, needs=_max_pool_grad_needs)
def bind_max_pool_grad(node: Node[vision.RegionMaxPoolGrad], binder: Binder) -> list[Launch]:
    tasks = _channel_tasks(node.op.shape[1], binder)
    return [binder.launch(binder.function(_region_max_pool_grad), strided_words(node, binder), tasks)]


def _region_max_pool_grad(k: Emitter) -> None:
    words, task, _ = kernel_inputs(k)
    dy, places, dx = Strided(k, words, 4), Strided(k, words, 4, I32), Strided(k, words, 4)
    (first, count), (batch, channels, height, width) = task.take(2), dx.shape
    line = LINE_BYTES // k.itemsize
    _clear_channels(k, dx, first, count)
    for region, i, j in _bins_of_lines(k, dy, 0, dy.shape[0] * dy.shape[2]):
        # The runs of memory are too short for the CPU to prefetch by itself. Staggered by bin, this fetches each line
        # of the next region, whether channels or bins are contiguous.
        for channel in k.range(first + (i * dy.shape[3] + j) % line, first + count, line):
            for operand in (dy, places):
                k.prefetch(operand.at(region + 1, channel, i, j), level=2)
        for channel in k.range(first, first + count):
            place = places.read(region, channel, i, j).resized(I64)
            with k.when((place >= 0) & (place < batch * height * width)):
                _add(k, dx.address, place * channels + channel, dy.read(region, channel, i, j))


def _position_sensitive_needs(node: Node) -> Needs:
    """The channels of a bin are far apart in every layout, so vectors run along the rows of the images."""
    first = _ROW_MAJOR if isinstance(node.op, vision.PositionSensitivePool) else ANY
    return [first, *[ANY] * (len(node.operands) - 1)], _ROW_MAJOR


@native.kernel(vision.PositionSensitivePool, vision.PositionSensitivePoolGrad, needs=_position_sensitive_needs)
def bind_position_sensitive(node: Node[vision.BinPool], binder: Binder) -> list[Launch]:
    """A task is one place in the grid, for all regions, and so keeps to that place's planes."""
    is_forward = isinstance(node.op, vision.PositionSensitivePool)
    _, rows, columns = node.op.grid([value.shape for value in node.inputs])
    function = binder.function(_position_sensitive_pool if is_forward else _position_sensitive_pool_grad)
    tasks = task_table([np.arange(rows)[:, None], np.arange(columns)])
    return [binder.launch(function, strided_words(node, binder), tasks)]


def _lane_sums(k: Emitter, vectors: list[Val]) -> Val:
    """Lane i is the sum of the lanes of vector i. There are a power of two of them, and no more than lanes."""
    evens, odds = (list(range(first, 2 * k.lanes, 2)) for first in (0, 1))
    for _ in range(k.lanes.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [k.shuffle(a, b, evens) + k.shuffle(a, b, odds) for a, b in pairs]
    return vectors[0]


def _position_sensitive_pool(k: Emitter) -> None:
    words, task, _ = kernel_inputs(k)
    x, bins, y = Strided(k, words, 4), _Bins(k, words), Strided(k, words, 4)
    (i, j), (regions, channels, rows, columns) = task.take(2), y.shape
    block, means = min(k.lanes, _MAX_PLANES), k.stack(k.target.vector_bytes)
    for first in k.range(0, channels, block):
        # A short block reads its last plane again.
        planes = [x.offset(0, (minimum(first + n, channels - 1) * rows + i) * columns + j, 0, 0) for n in range(block)]
        for region in k.range(0, regions):
            own, totals = bins.inside(x, region, i, j), [k.variable(k.filled(0)) for _ in planes]
            for column in k.range(own.left, own.right, k.lanes):
                # Summed strip by strip, so that a large bin does not drift.
                mask, strips = k.first_lanes(own.right - column), [k.variable(k.filled(0)) for _ in planes]
                for row in k.range(own.top, own.bottom):
                    for strip, plane in zip(strips, planes, strict=True):
                        strip.value += k.load(x.at(own.image, 0, row, column), plane, mask)
                for total, strip in zip(totals, strips, strict=True):
                    total.value += strip.value
            area = k.splat(_real(k, maximum(own.area, 1)))
            k.store(means, 0, _lane_sums(k, [total.value for total in totals]) / area)
            for lane in k.range(0, minimum(channels - first, block)):
                y.write(k.scalar(means, lane), region, first + lane, i, j)


def _position_sensitive_pool_grad(k: Emitter) -> None:
    words, task, _ = kernel_inputs(k)
    dy, bins, dx = Strided(k, words, 4), _Bins(k, words), Strided(k, words, 4)
    (i, j), (regions, channels, rows, columns) = task.take(2), dy.shape
    for channel in k.range(0, channels):
        for image in k.range(0, dx.shape[0]):
            for row in k.range(0, dx.shape[2]):
                _clear(k, dx.at(image, (channel * rows + i) * columns + j, row, 0), dx.shape[3])
    for region in k.range(0, regions):
        own = bins.inside(dx, region, i, j)
        for channel in k.range(0, channels):
            share = dy.read(region, channel, i, j) / _real(k, own.area)
            for row in k.range(own.top, own.bottom):
                line = dx.at(own.image, (channel * rows + i) * columns + j, row, 0)
                for column in k.range(own.left, own.right):
                    _add(k, line, column, share)


class _Samples:
    """Those of one bin along one axis."""

    def __init__(self, k: Emitter, low: Val, high: Val, number: Val, bins: Val, samples: Val, size: Val) -> None:
        self._k, self._size = k, size
        self._length = (high - low) / _real(k, bins)
        self._start = low + _real(k, number) * self._length
        whole = _clamped(self._length, vision.MAX_SAMPLES)
        rounded_up = minimum(select(_real(k, whole) < self._length, whole + 1, whole), vision.MAX_SAMPLES)
        self._count = select(samples > 0, samples, rounded_up)

    def taps(self) -> Iterator[list[tuple[Val, Val]]]:
        """For each that counts, its two pixels and their shares of the mean."""
        k, count, last = self._k, _real(self._k, self._count), self._size - 1
        for sample in k.range(0, self._count):
            position = self._start + (_real(k, sample) + 0.5) * self._length / count
            with k.when((position >= -1) & (position <= _real(k, self._size))):
                low = _clamped(position, last)
                share = select((position > 0) & (low < last), position - _real(k, low), 0)
                yield [(low, (1 - share) / count), (minimum(low + 1, last), share / count)]


def _sampled(
    k: Emitter, x: Strided, regions: Strided, y: Strided, samples: Val, place: tuple[Val, Val, Val]
) -> Iterator[list[tuple[Val, Val]]]:
    """For each sample of a bin, the addresses of its four pixels and their weights."""
    region, i, j = place
    image, left, top, right, bottom = (regions.read(region, field) for field in range(5))
    image = _clamped(image, x.shape[0] - 1)
    down = _Samples(k, top, bottom, i, y.shape[2], samples, x.shape[2])
    across = _Samples(k, left, right, j, y.shape[3], samples, x.shape[3])
    for rows in down.taps():
        for columns in across.taps():
            yield [(x.at(image, 0, row, column), k.splat(a * b)) for row, a in rows for column, b in columns]


@native.kernel(vision.RegionAlign, needs=_channels_last)
def bind_align(node: Node[vision.RegionAlign], binder: Binder) -> list[Launch]:
    shape = node.outputs[0].shape
    function = binder.function(_region_align, channel_tail(shape[1], binder.lanes))
    words = [node.op.samples, *strided_words(node, binder)]
    return [binder.launch(function, words, line_tasks(shape, _USUAL_BIN_PIXELS))]


def _region_align(k: Emitter, tail: int) -> None:
    words, task, _ = kernel_inputs(k)
    samples, x, regions, y = words.next(), Strided(k, words, 4), Strided(k, words, 2), Strided(k, words, 4)
    for region, i, j in _bins_of_lines(k, y, *task.take(2)):
        for vectors in channel_blocks(k, x.shape[1], tail):
            totals = [k.variable(k.filled(0)) for _ in vectors]
            for taps in _sampled(k, x, regions, y, samples, (region, i, j)):
                for total, (channel, mask) in zip(totals, vectors, strict=True):
                    sample = k.filled(0)
                    for pixel, weight in taps:
                        sample = k.fma(k.load(pixel, channel, mask), weight, sample)
                    total.value += sample
            for total, (channel, mask) in zip(totals, vectors, strict=True):
                k.store(y.at(region, 0, i, j), channel, total.value, mask)


@native.kernel(vision.RegionAlignGrad, needs=_channels_last)
def bind_align_grad(node: Node[vision.RegionAlignGrad], binder: Binder) -> list[Launch]:
    words, tasks = [node.op.samples, *strided_words(node, binder)], _channel_tasks(node.op.shape[1], binder)
    return [binder.launch(binder.function(_region_align_grad), words, tasks)]


def _region_align_grad(k: Emitter) -> None:
    words, task, _ = kernel_inputs(k)
    samples, dy, regions, dx = words.next(), Strided(k, words, 4), Strided(k, words, 2), Strided(k, words, 4)
    first, count = task.take(2)
    _clear_channels(k, dx, first, count)
    for region, i, j in _bins_of_lines(k, dy, 0, dy.shape[0] * dy.shape[2]):
        for taps in _sampled(k, dx, regions, dy, samples, (region, i, j)):
            for index, mask in k.vectors(count):
                channel = first + index
                diff = k.load(dy.at(region, 0, i, j), channel, mask)
                for pixel, weight in taps:
                    k.store(pixel, channel, k.fma(diff, weight, k.load(pixel, channel, mask)), mask)
