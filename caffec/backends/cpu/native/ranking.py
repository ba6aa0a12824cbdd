"""ArgMax and TopK, for an operand of any strides.

Elements are compared as integer keys. A line, the elements along the axis, is ranked in one of two ways: many lines at
once, one in each lane, or one line at a time, with vectors along it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from caffec.backends.cpu.native import loop_nest
from caffec.backends.cpu.native.codegen.emitter import Emitter, Mask
from caffec.backends.cpu.native.codegen.values import I32, Val, maximum, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.opset import ArgMax, TopK

# So many lines are ranked side by side: their leaders stay in cache, and each read is a long stretch.
_BLOCK_LINES = 256
# Side by side, each element is compared with all k leaders, and contiguous lines have to be gathered.
_MAX_SIDE_BY_SIDE_K = 64
_MAX_GATHERED_LENGTH = {ArgMax: 12, TopK: 128}
_MIN_SIDE_BY_SIDE_LINES = 4
# So much of a line is read ahead to find a key that its leaders reach. It stays in the first cache.
_SAMPLE_LENGTH = 2048


class _Axis(NamedTuple):
    length: Word
    k: Word
    stride: Word
    result_stride: Word


@native.kernel(ArgMax, TopK)
def bind_ranking(node: Node[ArgMax | TopK], binder: Binder) -> list[Launch]:
    op, x, result = node.op, node.inputs[0], node.outputs[0]
    axis = _Axis(x.shape[op.axis], result.shape[op.axis], x.layout.strides[op.axis], result.layout.strides[op.axis])
    loops = loop_nest.across(op.axis, [x, result])
    # Both are compiled, since the next shape may need the other.
    side_by_side = binder.function(_side_by_side_kernel, isinstance(op, TopK) or op.last)
    by_line = binder.function(_top_k_kernel) if isinstance(op, TopK) else binder.function(_arg_max_kernel, op.last)
    suits_lanes = loops[0].strides[0] == 1 or axis.length <= _MAX_GATHERED_LENGTH[type(op)]
    if suits_lanes and axis.k <= _MAX_SIDE_BY_SIDE_K and loops[0].size >= _MIN_SIDE_BY_SIDE_LINES:
        function, leaders = side_by_side, axis.k * _BLOCK_LINES
    else:
        function, leaders = by_line, axis.k + 1
    launch = loop_nest.launch_over(binder, function, axis, [x, result], loops, work=axis.length)
    # A leader is a key and an index.
    return [launch._replace(scratch_bytes=2 * leaders * binder.itemsize)]


class _Lines:
    def __init__(self, k: Emitter) -> None:
        words, task, self.scratch = kernel_inputs(k)
        self.k, self.axis = k, words.record(_Axis)
        self.nest = loop_nest.Nest(k, words, task, 2, [k.real, I32])
        self.key_type = ir.IntType(8 * k.itemsize)
        # Below the key of every element.
        self.no_key = -(2 ** (self.key_type.width - 1))

    def one_by_one(self) -> Iterator[tuple[Val, Val]]:
        """The address of each line, and of its result."""
        step, result_step = self.nest.steps
        for (x, result), _ in self.nest.rows():
            for line in self.k.range(0, self.nest.length):
                yield self.k.advance(x, line * step), self.k.advance(result, line * result_step, I32)

    def keys(self, address: Val, count: Val, step: Val) -> Iterator[tuple[Val, Val]]:
        """Covers `count` elements, `step` apart, with vectors of their keys, each after the index of its first."""
        k = self.k
        with k.when(step.equals(1)):
            for index, mask in k.vectors(count):
                yield index, self._key(k.load(address, index, mask), mask)
        for index in k.range(0, select(step.equals(1), 0, count), k.lanes):
            mask = k.first_lanes(count - index)
            yield index, self._key(k.gather(address, index * step, step, mask), mask)

    def _key(self, x: Val, mask: Mask) -> Val:
        """Integers in the order of the numbers, in which both zeros are one and every NaN is the greatest."""
        bits, greatest = x.cast("bitcast", self.key_type), -self.no_key - 1
        key = select(x.differs(x), greatest, select(bits < 0, self.no_key - bits, bits))
        return self.k.masked(key, mask, self.no_key)


def _side_by_side_kernel(k: Emitter, last: bool) -> None:
    """Each element sinks through its line's sorted leaders. With one leader, ties may go to the first instead."""
    lines = _Lines(k)
    axis, (step, result_step) = lines.axis, lines.nest.steps
    keys, places = lines.scratch, k.advance(lines.scratch, axis.k * _BLOCK_LINES)
    for (x, result), _ in lines.nest.rows():
        for first in k.range(0, lines.nest.length, _BLOCK_LINES):
            count = minimum(lines.nest.length - first, _BLOCK_LINES)
            for position in k.range(0, axis.length):
                held = minimum(position, axis.k) * _BLOCK_LINES
                for line, fresh in lines.keys(k.advance(x, first * step + position * axis.stride), count, step):
                    key, place = k.variable(fresh), k.variable(k.splat(position.resized(I32)))
                    for slot in k.range(line, held, _BLOCK_LINES):
                        leader = k.load(keys, slot, None, lines.key_type), k.load(places, slot, None, I32)
                        wins = key.value >= leader[0] if last else key.value > leader[0]
                        for table, new, old in zip((keys, places), (key, place), leader, strict=True):
                            k.store(table, slot, select(wins, new.value, old))
                            new.value = select(wins, old, new.value)
                    with k.when(position < axis.k):
                        k.store(keys, held + line, key.value)
                        k.store(places, held + line, place.value)
            for rank in k.range(0, axis.k):
                found = k.advance(places, rank * _BLOCK_LINES, I32)
                target = k.advance(result, first * result_step + rank * axis.result_stride, I32)
                for line, mask in k.vectors(select(result_step.equals(1), count, 0)):
                    k.store(target, line, k.load(found, line, None, I32), mask)
                for line in k.range(0, select(result_step.equals(1), 0, count)):
                    k.set_scalar(target, line * result_step, k.scalar(found, line, I32))


def _arg_max_kernel(k: Emitter, last: bool) -> None:
    """Each lane finds the best of its share of the line."""
    lines = _Lines(k)
    for x, result in lines.one_by_one():
        best, start = k.variable(k.filled(lines.no_key, lines.key_type)), k.variable(k.filled(0, I32))
        for index, key in lines.keys(x, lines.axis.length, lines.axis.stride):
            start.value = select(
                key >= best.value if last else key > best.value, k.splat(index.resized(I32)), start.value
            )
            best.value = maximum(best.value, key)
        is_best, place = best.value.equals(k.splat(k.greatest_lane(best.value))), start.value + k.lane_numbers()
        sign = 1 if last else -1
        k.set_scalar(result, 0, k.greatest_lane(select(is_best, place * sign, -(2**31))) * sign)


def _lower_bound(lines: _Lines, x: Val) -> Val:
    """A key that at least k of the line's elements reach: the k-th greatest of the lanes' maxima, if there is one."""
    k, axis = lines.k, lines.axis
    maxima, has_enough_lanes = k.variable(k.filled(lines.no_key, lines.key_type)), axis.k <= k.lanes
    for _, key in lines.keys(x, select(has_enough_lanes, minimum(axis.length, _SAMPLE_LENGTH), 0), axis.stride):
        maxima.value = maximum(maxima.value, key)
    for _ in k.range(1, select(has_enough_lanes, axis.k, 0)):
        maxima.value = select(maxima.value.equals(k.splat(k.greatest_lane(maxima.value))), lines.no_key, maxima.value)
    return maximum(k.greatest_lane(maxima.value), lines.no_key + 1)


def _top_k_kernel(k: Emitter) -> None:
    """The leaders are a heap with the weakest on top, and whole vectors are tested against that one."""
    lines = _Lines(k)
    axis, heap, bits = lines.axis, lines.scratch, lines.key_type.width
    # A leader is one integer, with its key above its index.
    entry = ir.IntType(2 * bits)
    staged = k.stack(k.lanes * k.itemsize)

    def replace_weakest(new: Val, size: Val) -> None:
        """The hole sinks to a leaf, with no branch on the data, and the new leader rises from there."""
        hole = k.variable(0)
        for _ in k.repeat(lambda: 2 * hole.value + 1 < size):
            child = 2 * hole.value + 1
            left, right = k.scalar(heap, child, entry), k.scalar(heap, child + 1, entry)
            goes_right = (right < left) & (child + 1 < size)
            k.set_scalar(heap, hole.value, select(goes_right, right, left))
            hole.value = child + goes_right.cast("zext", child.type)
        rise(new, hole.value)

    def rise(new: Val, start: Val) -> None:
        hole = k.variable(start)
        for _ in k.repeat(lambda: (hole.value > 0) & (k.scalar(heap, maximum(hole.value - 1, 0) >> 1, entry) > new)):
            k.set_scalar(heap, hole.value, k.scalar(heap, (hole.value - 1) >> 1, entry))
            hole.value = (hole.value - 1) >> 1
        k.set_scalar(heap, hole.value, new)

    for x, result in lines.one_by_one():
        threshold, size = k.variable(_lower_bound(lines, x)), k.variable(0)
        for index, key in lines.keys(x, axis.length, axis.stride):
            k.store(staged, 0, key)
            for lane in k.true_lanes(key >= k.splat(threshold.value)):
                new = (k.scalar(staged, lane, lines.key_type).resized(entry) << bits) | (index + lane).resized(entry)
                with k.when((size.value >= axis.k) & (new > k.scalar(heap, 0, entry))):
                    replace_weakest(new, axis.k)
                with k.when(size.value < axis.k):
                    rise(new, size.value)
                    size.value += 1
                weakest = (k.scalar(heap, 0, entry) >> bits).resized(lines.key_type)
                threshold.value = select(size.value < axis.k, threshold.value, weakest)
        for taken in k.range(0, axis.k):
            rank = axis.k - 1 - taken
            k.set_scalar(result, rank * axis.result_stride, k.scalar(heap, 0, entry).resized(I32))
            replace_weakest(k.scalar(heap, rank, entry), rank)
