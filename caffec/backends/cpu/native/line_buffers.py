"""A convolution and the window that slides over its result, a few lines at a time.

The result of a convolution with few steps takes longer to store than to compute. Here it never leaves the cache: each
thread keeps its latest lines in a ring.
"""

import itertools
import math
from typing import Any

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
from caffec.ir.opset import AvePool, Map, MaxPool, Pool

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


def _bind(node: Node, binder: Binder) -> list[Launch]:
    writer, reader = separable.split(node, _reader_place(node))
    image, window, (lines, columns) = writer.outputs[0], reader.op.window, reader.op.size
    (batch, channels, height, width), extent, stride = image.shape, window.extent[0], window.stride[0]
    fitting = binder.target.l2_bytes // _L2_SHARE // (width * channels * binder.itemsize)
    ring = 1 << max((extent - 1).bit_length(), min(fitting, height).bit_length() - 1)
    reserved = binder.buffer_lines(image, ring)

    # The lines of the result, numbered through the batch, in bands. No task or band has lines of two images.
    wanted = binder.threads * _TASKS_PER_THREAD if binder.threads > 1 else 1
    most = batch * height // (max(extent - stride, 1) * _LINES_PER_SHARED_LINE) // binder.threads * binder.threads
    task_starts, _ = pieces(batch * lines, min(wanted, max(most, binder.threads)))
    runs = np.union1d(task_starts, np.arange(batch + 1) * lines)
    band, spans = (ring - extent) // stride + 1, zip(runs[:-1], np.diff(runs).tolist(), strict=True)
    first = np.concatenate([start + pieces(n, math.ceil(n / band))[0] for start, n in spans])
    stop, (item, line) = np.append(first[1:], runs[-1]), np.divmod(first, lines)

    # The lines of the image that each band is the first of its run to read.
    top = np.clip(line * stride - window.pad[0], 0, height)
    bottom = np.clip((line + stop - first - 1) * stride - window.pad[0] + extent, 0, height)
    top = np.where(np.isin(first, runs), top, np.maximum(top, np.roll(bottom, 1)))

    (writes,) = direct.bind_conv(writer, binder)
    writes = on_rows(writes, (item * height + top) * width, (bottom - top) * width, channels)
    if isinstance(reader.op, Pool):
        reads = pooling.bind_pool(reader, binder)[0]._replace(tasks=task_table([first, stop]))
    elif any(isinstance(member.op, direct.DirectConv) for member in reader.tail):
        (reads,) = separable.bind(reader, binder)
        reads = on_rows(reads, first * columns, (stop - first) * columns, node.outputs[0].shape[1])
    else:
        (reads,) = depthwise.bind_depthwise(reader, binder)
        reads = reads._replace(
            tasks=task_table(depthwise.Task(first * columns, stop * columns, 0, 0, node.outputs[0].shape[1]))
        )
    calls = np.stack([calls_of(binder, writes), calls_of(binder, reads)], axis=1)
    bounds = 2 * np.searchsorted(first, np.append(task_starts, runs[-1]))
    return [launch_sequences(binder, calls, bounds, [writes, reads], reserved)]


_EPILOGUES = [(), (Map,)]
_READERS = [
    (MaxPool,),
    (AvePool,),
    (depthwise.Depthwise,),
    *((depthwise.Depthwise, *between, direct.DirectConv) for between in _EPILOGUES),
]
for _before, _reader, _after in itertools.product(_EPILOGUES, _READERS, _EPILOGUES):
    native.region(direct.DirectConv, *_before, *_reader, *_after, accepts=_accepts, needs=_needs)(_bind)
