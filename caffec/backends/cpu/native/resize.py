"""Bilinear resizing and its gradient, vectorised across channels.

Both are one kernel, which sums weighted taps along each axis. The gradient's table of taps is the other's transposed,
so it too computes each pixel of its result in one place.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode, bind_epilogue
from caffec.backends.cpu.native.images import Image, all_channels_last, channel_blocks, channel_tail, line_tasks
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.vision import Resampling, Resize, ResizeGrad, resize_taps


class _Axis(NamedTuple):
    size: Word
    # The taps of position i of the result are those from starts[i] to starts[i + 1].
    starts: Word
    pixels: Word
    weights: Word


def _axis(is_forward: bool, input_size: int, size: int, binder: Binder) -> _Axis:
    if is_forward:
        pixels, weights = resize_taps(input_size, size)
        starts = 2 * np.arange(size + 1)
    else:
        targets, weights = (table.ravel() for table in resize_taps(size, input_size))
        order = np.argsort(targets, kind="stable")
        starts, pixels, weights = np.searchsorted(targets[order], np.arange(size + 1)), order // 2, weights[order]
    return _Axis(size, binder.table(starts), binder.table(pixels), binder.table(weights, binder.dtype))


@native.kernel(Resize, ResizeGrad, needs=all_channels_last, epilogue=True)
def bind_resize(node: Node[Resampling], binder: Binder) -> list[Launch]:
    x, result, is_forward = node.inputs[0], node.outputs[0], isinstance(node.op, Resize)
    epilogue, epilogue_words = bind_epilogue(node, binder)
    axes = [word for axis in (2, 3) for word in _axis(is_forward, x.shape[axis], result.shape[axis], binder)]
    function = binder.function(_resize_kernel, is_forward, channel_tail(x.shape[1], binder.lanes), epilogue)
    tasks = line_tasks(result.shape, 4 if is_forward else 1 + 4 * x.size // result.size)
    return [binder.launch(function, [x.shape[1], *axes, *Image.of(x, binder), *epilogue_words], tasks)]


def _resize_kernel(k: Emitter, is_forward: bool, tail: int, epilogue_code: EpilogueCode) -> None:
    words, task, _ = kernel_inputs(k)
    channels, rows, columns, x = words.next(), words.record(_Axis), words.record(_Axis), words.record(Image)
    epilogue = Epilogue(k, epilogue_code, words)

    def taps(axis: _Axis, position: Val) -> Iterable[Val]:
        if is_forward:
            return position * 2, position * 2 + 1
        return k.range(k.offset(axis.starts, position), k.offset(axis.starts, position + 1))

    for line in k.range(*task.take(2)):
        image, row = line // rows.size, line % rows.size
        for column in k.range(0, columns.size):
            store = epilogue.row(line * columns.size + column)
            for vectors in channel_blocks(k, channels, tail):
                totals = [k.variable(k.filled(0)) for _ in vectors]
                for down in taps(rows, row):
                    sums = [k.variable(k.filled(0)) for _ in vectors]
                    for across in taps(columns, column):
                        pixel = x.pixel(k, image, k.offset(rows.pixels, down), k.offset(columns.pixels, across))
                        weight = k.splat(k.scalar(columns.weights, across))
                        for each, (channel, mask) in zip(sums, vectors, strict=True):
                            each.value = k.fma(k.load(pixel, channel, mask), weight, each.value)
                    weight = k.splat(k.scalar(rows.weights, down))
                    for total, each in zip(totals, sums, strict=True):
                        total.value = k.fma(each.value, weight, total.value)
                for total, (channel, mask) in zip(totals, vectors, strict=True):
                    store(channel, total.value, mask)
