"""A convolution and the window that slides over its result, a few lines at a time.

The result of a convolution with few steps takes longer to store than to compute. Here it never leaves the cache: each
thread keeps its latest lines in a ring.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from caffec.backends.cpu.native import depthwise, direct, pooling, separable
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.images import CHANNELS_LAST
from caffec.backends.cpu.native.launch import Binder, pieces, task_table
from caffec.backends.cpu.native.product import on_rows
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.sequences import calls_of, launch_sequences
from caffec.ir.graph import Node
from caffec.ir.kernels import Needs
from caffec.ir.opset import AvePool, CastingMap, Map, MaxPool, Pool
from caffec.ir.types import Array
from caffec.ir.window import Window

# A smaller result is in cache anyway.
_MIN_ELEMENTS = 250_000
# Neighbouring tasks both compute the lines that their windows share, so then a line has to be cheap, and a task long.
_MAX_STEPS = 64
_LINES_PER_SHARED_LINE = 7
_TASKS_PER_THREAD = 4
_L2_SHARE = 6


def _reader_place(node: Node) -> int:
    return 1 if isinstance(node.tail[0].op, Map) else 0


def _accepts(node: Node[direct.DirectConv]) -> bool:
    x, weights = node.operands
    reader: Any = node.tail[_reader_place(node)].op
    is_plain = not (getattr(reader, "indexed", False) or getattr(reader, "transposed", False))
    if not (is_plain and node.op.groups == 1 and x.rank == 4):
        return False
    if any(isinstance(member.op, direct.DirectConv) and not separable.is_pointwise(member.op) for member in node.tail):
        return False
    is_cheap = weights.shape[2] <= _MAX_STEPS or reader.window.extent[0] <= reader.window.stride[0]
    elements = math.prod(node.op.infer([x.shape, weights.shape])[0])
    # Between two depthwise convolutions, one that expands little is better joined to the first.
    return is_cheap and elements >= _MIN_ELEMENTS and (isinstance(reader, Pool) or elements > 2 * x.size)


def _needs(node: Node) -> Needs:
    return [*direct.needs(node)[0], *separable.tail_needs(node)], CHANNELS_LAST


class _Bands(NamedTuple):
    """Each has an entry for each band. Lines are numbered through the batch."""

    # The lines of the result.
    first: Array
    stop: Array
    # The lines of the image that it reads, and that the ring does not hold yet.
    top: Array
    bottom: Array


def _cut(window: Window, height: int, lines: int, task_bounds: Array, ring: int) -> _Bands:
    """Images of `height` lines give so many `lines`. A band lies in one task and one image, and fits the ring."""
    extent, stride, pad = window.extent[0], window.stride[0], window.pad[0]
    numbers = np.arange(task_bounds[-1])
    begins_run = np.isin(numbers, task_bounds) | (numbers % lines == 0)
    within_run = numbers - np.maximum.accumulate(numbers * begins_run)
    first = np.flatnonzero(within_run % ((ring - extent) // stride + 1) == 0)
    stop, (item, line) = np.append(first[1:], len(numbers)), np.divmod(first, lines)
    top = np.clip(line * stride - pad, 0, height)
    bottom = np.clip((line + stop - first - 1) * stride - pad + extent, 0, height)
    top = np.where(begins_run[first], top, np.maximum(top, np.roll(bottom, 1)))
    return _Bands(first, stop, item * height + top, item * height + bottom)


def _bind(node: Node, binder: Binder) -> list[Launch]:
    writer, reader = separable.split(node, _reader_place(node))
    image, window, lines, threads = writer.outputs[0], reader.op.window, reader.op.size[0], binder.threads
    batch, channels, height, width = image.shape
    fitting = binder.target.l2_bytes // _L2_SHARE // (width * channels * binder.itemsize)
    ring = 1 << max((window.extent[0] - 1).bit_length(), min(fitting, height).bit_length() - 1)
    reserved = binder.buffer_lines(image, ring)

    task_lines = max(window.extent[0] - window.stride[0], 1) * _LINES_PER_SHARED_LINE
    tasks_each = min(max(batch * height // task_lines // threads, 1), _TASKS_PER_THREAD) if threads > 1 else 1
    task_bounds = np.append(pieces(batch * lines, threads * tasks_each)[0], batch * lines)
    bands = _cut(window, height, lines, task_bounds, ring)

    (writes,) = direct.bind_conv(writer, binder)
    writes = on_rows(writes, bands.top * width, (bands.bottom - bands.top) * width, channels)
    reads = _bind_reader(reader, binder, bands)
    calls = np.stack([calls_of(binder, writes), calls_of(binder, reads)], axis=1)
    return [launch_sequences(binder, calls, 2 * np.searchsorted(bands.first, task_bounds), [writes, reads], reserved)]


def _bind_reader(node: Node[Any], binder: Binder, bands: _Bands) -> Launch:
    """With a task for each band."""
    _, channels, _, width = node.outputs[0].shape
    first, stop = bands.first * width, bands.stop * width
    if isinstance(node.op, Pool):
        return pooling.bind_pool(node, binder)[0]._replace(tasks=task_table([bands.first, bands.stop]))
    if any(isinstance(member.op, direct.DirectConv) for member in node.tail):
        return on_rows(separable.bind(node, binder)[0], first, stop - first, channels)
    tasks = task_table(depthwise.Task(first, stop, 0, 0, channels))
    return depthwise.bind_depthwise(node, binder)[0]._replace(tasks=tasks)


_EPILOGUES = [(), (Map,)]
_READERS = [
    (MaxPool,),
    (AvePool,),
    (depthwise.Depthwise,),
    *((depthwise.Depthwise, *between, direct.DirectConv) for between in _EPILOGUES),
]
for _before, _reader, _after in itertools.product(_EPILOGUES, _READERS, [*_EPILOGUES, (CastingMap,)]):
    native.region(direct.DirectConv, *_before, *_reader, *_after, accepts=_accepts, needs=_needs)(_bind)
