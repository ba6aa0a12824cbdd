"""What the kernels that walk channels-last images pixel by pixel have in common."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index, Mask
from caffec.backends.cpu.native.codegen.values import Val, select
from caffec.backends.cpu.native.launch import Binder, Word, Words, pieces, task_table
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, channels_last
from caffec.ir.types import Array, Shape

CHANNELS_LAST = Need(channels_last(4))

# Channels are taken this many vectors at a time, which spreads the cost of walking a window.
BLOCK_VECTORS = 4
_TASK_ELEMENTS = 32768
_MAX_TASKS = 128


class Image(NamedTuple):
    address: Word
    height: Word
    width: Word
    image_stride: Word
    row_stride: Word
    pixel_stride: Word
    # The bits of a row's number that count: all, unless the image is in a ring.
    row_mask: Word

    @classmethod
    def of(cls, value: Value, binder: Binder) -> "Image":
        image_stride, _, row_stride, pixel_stride = value.layout.strides
        lines = binder.ring_lines(value)
        strides = 0 if lines else image_stride, row_stride, pixel_stride
        return cls(binder.address(value), value.shape[2], value.shape[3], *strides, lines - 1)

    @classmethod
    def read(cls, words: Words, scratch: Val) -> "Image":
        """One that may be in a ring."""
        image = words.record(cls)
        return image._replace(address=image.address + select(image.row_mask >= 0, scratch, 0))

    def pixel(self, k: Emitter, image: Val, row: Index, column: Index, element: Any = None) -> Val:
        offset = image * self.image_stride + self.row_stride * (self.row_mask & row) + self.pixel_stride * column
        return k.advance(self.address, offset, element)


def all_channels_last(node: Node) -> Needs:
    return [CHANNELS_LAST] * len(node.operands), CHANNELS_LAST


def line_tasks(shape: Shape, work_per_element: int) -> Array:
    """Ranges of lines: the rows of all the images, numbered through."""
    count = min(_MAX_TASKS, math.prod(shape) * work_per_element // _TASK_ELEMENTS)
    first, size = pieces(shape[0] * shape[2], count)
    return task_table([first, np.add(first, size)])


def shared_taps(taps: int, stride: int, dilation: int) -> int:
    """How many of the first taps of a row see what the window before has seen, and need not load it again."""
    return max(taps - stride, 0) if dilation == 1 else 0


def channel_tail(channels: int, lanes: int) -> int:
    """The channels that `channel_blocks` has left after its whole blocks. Kernels are compiled for it."""
    return channels % (BLOCK_VECTORS * lanes)


def vector_blocks(
    k: Emitter, channels: Val, tail: int, vectors: int = BLOCK_VECTORS, start: Index = 0
) -> Iterator[list[tuple[Val, int]]]:
    """For each block, the first channel of each of its vectors, and how many that holds.

    `start` is a whole number of blocks. So are the `channels`, or else they end in the `tail`.
    """
    whole = channels & -(vectors * k.lanes)
    for first in k.range(start, whole, vectors * k.lanes):
        yield [(first + vector * k.lanes, k.lanes) for vector in range(vectors)]
    if tail:
        with k.when(whole < channels):
            yield [(whole + first, min(tail - first, k.lanes)) for first in range(0, tail, k.lanes)]


def channel_blocks(k: Emitter, channels: Val, tail: int) -> Iterator[list[tuple[Val, Mask]]]:
    """For each block, the first channel and the mask of each of its vectors."""
    for block in vector_blocks(k, channels, tail):
        yield [(channel, k.some_lanes(count)) for channel, count in block]
