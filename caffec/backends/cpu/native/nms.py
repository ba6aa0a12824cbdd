"""Non-maximum suppression. A task is one class of one image.

The candidates wait in a heap, so only those that are reached get sorted. Each is compared with a vector of kept boxes
at a time.
"""

import numpy as np
from llvmlite import ir

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index
from caffec.backends.cpu.native.codegen.values import I1, I32, Val, maximum, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, kernel_inputs, task_table
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.strided import Strided, strided_words
from caffec.ir.graph import Node
from caffec.ir.vision import NMS

_WORD_BYTES = 8


@native.kernel(NMS)
def bind_nms(node: Node[NMS], binder: Binder) -> list[Launch]:
    op, (images, classes, count) = node.op, node.inputs[1].shape
    max_kept = min(op.top_k, op.capacity)
    constants = binder.constants([op.overlap_threshold, op.score_threshold, op.eta])
    words = [constants, op.top_k, max_kept, *strided_words(node, binder)]
    tasks = task_table([np.arange(images)[:, None], np.arange(classes)])
    scratch = count * _WORD_BYTES // binder.itemsize + 4 * max_kept
    return [binder.launch(binder.function(_nms_kernel), words, tasks, scratch)]


class _Heap:
    """The indices of the scores above a threshold, with the best on top."""

    def __init__(self, k: Emitter, address: Val, scores: Val, stride: Val, count: Val, threshold: Val) -> None:
        self._k, self._address, self._scores, self._stride = k, address, scores, stride
        self.size = k.variable(0)
        for index in k.range(0, count):
            with k.when(k.scalar(scores, index * stride) > threshold):
                k.set_word(address, self.size.value, index)
                self.size.value += 1
        parents = self.size.value // 2
        for done in k.range(0, parents):
            slot = parents - 1 - done
            self._sink(slot, k.word(address, slot))

    def pop(self) -> Val:
        best = self._k.word(self._address)
        self.size.value -= 1
        self._sink(0, self._k.word(self._address, self.size.value))
        return best

    def _beats(self, a: Val, b: Val) -> Val:
        first, second = (self._k.scalar(self._scores, each * self._stride) for each in (a, b))
        return (first > second) | (first.equals(second) & (a < b))

    def _sink(self, start: Index, index: Val) -> None:
        """Put `index` in slot `start`, or as far below it as it belongs."""
        k, size = self._k, self.size.value
        slot, end = k.variable(start), k.variable(size)
        for _ in k.repeat(lambda: slot.value * 2 + 1 < end.value):
            left = slot.value * 2 + 1
            right = minimum(left + 1, size - 1)
            child = select(self._beats(k.word(self._address, right), k.word(self._address, left)), right, left)
            rival = k.word(self._address, child)
            rises = self._beats(rival, index)
            k.set_word(self._address, slot.value, rival)
            slot.value, end.value = select(rises, child, slot.value), select(rises, size, 0)
        k.set_word(self._address, slot.value, index)


def _overlaps(box: list[Val], others: list[Val]) -> Val:
    width, height = (minimum(box[n + 2], others[n + 2]) - maximum(box[n], others[n]) for n in (0, 1))
    areas = [(right - left) * (bottom - top) for left, top, right, bottom in (box, others)]
    shared = width * height
    return select((width > 0) & (height > 0), shared / (areas[0] + areas[1] - shared), 0)


def _nms_kernel(k: Emitter) -> None:
    words, task, scratch = kernel_inputs(k)
    constants, top_k, max_kept = words.take(3)
    boxes, scores, result = Strided(k, words, 3), Strided(k, words, 3), Strided(k, words, 3, I32)
    (image, label), count = task.take(2), scores.shape[2]
    threshold, score_threshold, eta = k.variable(k.scalar(constants, 0)), k.scalar(constants, 1), k.scalar(constants, 2)
    heap = _Heap(k, scratch, scores.at(image, label, 0), scores.strides[2], count, score_threshold)
    kept_corners = [k.advance(scratch + count * _WORD_BYTES, max_kept * corner) for corner in range(4)]
    kept, beyond_top_k = k.variable(0), maximum(heap.size.value - top_k, 0)

    def is_clear_of_kept(box: list[Val]) -> Val:
        start, is_clear = k.variable(0), k.variable(k.integer(1).cast("trunc", I1))
        for _ in k.repeat(lambda: is_clear.value & (start.value < kept.value)):
            mask = k.first_lanes(kept.value - start.value)
            others = [k.load(corners, start.value, mask) for corners in kept_corners]
            allowed = _overlaps([k.splat(corner) for corner in box], others) <= k.splat(threshold.value)
            lanes = k.builder.bitcast(select(mask, allowed, 1).ir, ir.IntType(k.lanes))
            is_clear.value = k.wrap(lanes).equals(-1)
            start.value += k.lanes
        return is_clear.value

    for _ in k.repeat(lambda: (heap.size.value > beyond_top_k) & (kept.value < max_kept)):
        index = heap.pop()
        box = [boxes.read(image, index, corner) for corner in range(4)]
        with k.when(is_clear_of_kept(box)):
            for corners, corner in zip(kept_corners, box, strict=True):
                k.set_scalar(corners, kept.value, corner)
            result.write(index.resized(I32), image, label, kept.value)
            kept.value += 1
            threshold.value = select(threshold.value > 0.5, threshold.value * eta, threshold.value)
    for slot in k.range(kept.value, result.shape[2]):
        result.write(k.integer(-1).resized(I32), image, label, slot)
