"""LRN across channels and its gradient, for the exponent that published nets use. Others are decomposed."""

import math
from collections.abc import Iterator

from caffec.backends.cpu.native.codegen.emitter import Emitter, Mask
from caffec.backends.cpu.native.codegen.values import I32, Val, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode, bind_epilogue
from caffec.backends.cpu.native.images import Image, all_channels_last, line_tasks
from caffec.backends.cpu.native.launch import Binder, kernel_inputs
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.layout import round_up
from caffec.ir.opset import LRN, ChannelWindow, LRNGrad

# Each stage is done for several pixels before the next, so that a load never waits for a store that it straddles.
_PIXELS = 8
_MAX_SIZE = 15
# Less a quarter of a float's bits, it gives the bits of its -1/4th power, to about 3%.
_INVERSE_FOURTH_ROOT_BITS = 0x4F58CAE5


def _accepts(node: Node[ChannelWindow]) -> bool:
    op, x = node.op, node.inputs[0]
    is_usual = op.beta == 0.75 and op.k > 1e-20 and op.alpha >= 0 and op.size <= _MAX_SIZE
    return is_usual and x.rank == 4 and x.dtype == "float32"


@native.kernel(LRN, LRNGrad, accepts=_accepts, needs=all_channels_last, epilogue=True)
def bind_lrn(node: Node[ChannelWindow], binder: Binder) -> list[Launch]:
    op, shape = node.op, node.inputs[0].shape
    epilogue, epilogue_words = bind_epilogue(node, binder)
    constants = binder.constants([op.k, op.alpha / op.size, -2 * op.alpha * op.beta / op.size])
    images = [word for value in node.operands for word in Image.of(value, binder)]
    margin = round_up(op.size // 2, binder.lanes)
    pitch = round_up(shape[1], binder.lanes) + margin
    function = binder.function(_lrn_kernel, op.size, isinstance(op, LRNGrad), epilogue)
    words = [shape[1], pitch, constants, *images, *epilogue_words]
    return [binder.launch(function, words, line_tasks(shape, op.size), 3 * _PIXELS * pitch + margin)]


def _inverse_fourth_root(k: Emitter, x: Val) -> Val:
    """Three of Newton's steps are quicker than two square roots and a division, and as exact."""
    root = (_INVERSE_FOURTH_ROOT_BITS - (x.cast("bitcast", I32) >> 2)).cast("bitcast", k.real)
    quarter = x * -0.25
    for _ in range(3):
        square = root * root
        root = k.fma(root, k.fma(quarter * square, square, 0.25), root)
    # A sum of squares can overflow, and Newton's steps make a NaN of infinity.
    return select(x.equals(math.inf), 0, root)


def _lrn_kernel(k: Emitter, size: int, is_gradient: bool, epilogue_code: EpilogueCode) -> None:
    words, task, scratch = kernel_inputs(k)
    channels, pitch, constants = words.take(3)
    x, *diffs = (words.record(Image) for _ in range(1 + is_gradient))
    epilogue = Epilogue(k, epilogue_code, words)
    floor, gain, slope = (k.splat(k.scalar(constants, index)) for index in range(3))
    # Three buffers of pixels, with zeros between one pixel's channels and the next's.
    margin = math.ceil(size // 2 / k.lanes) * k.lanes
    squares, ratios, directs = (k.advance(scratch, margin + pitch * (index * _PIXELS)) for index in range(3))
    for index in k.range(0, 2 * _PIXELS * pitch + margin, k.lanes):
        k.store(scratch, index, k.filled(0))

    def neighbour_sum(buffer: Val, index: Val) -> Val:
        first, *rest = (k.load(buffer, index + shift - size // 2) for shift in range(size))
        return sum(rest, first)

    def each_vector(line: Val, first: Val, prefetches: bool = False) -> Iterator[tuple[Val, Val, Mask, list[Val]]]:
        """A pixel's place in the block, a channel, its mask, and the operands there."""
        for pixel in k.range(0, minimum(x.width - first, _PIXELS)):
            addresses = [image.pixel(k, line // x.height, line % x.height, first + pixel) for image in (x, *diffs)]
            for channel, mask in k.vectors(channels):
                for image, address in zip((x, *diffs), addresses, strict=True) if prefetches else ():
                    k.prefetch(k.advance(address, channel + image.pixel_stride * _PIXELS), 1)
                yield pixel, channel, mask, [k.load(address, channel, mask) for address in addresses]

    for line in k.range(*task.take(2)):
        for first in k.range(0, x.width, _PIXELS):
            for pixel, channel, _, (value, *_) in each_vector(line, first):
                k.store(squares, pixel * pitch + channel, value * value)
            # This stage is the longest, so it has time to fetch the next block.
            for pixel, channel, mask, (value, *diff) in each_vector(line, first, prefetches=is_gradient):
                index = pixel * pitch + channel
                root = _inverse_fourth_root(k, k.fma(neighbour_sum(squares, index), gain, floor))
                square = root * root
                direct = (diff[0] if is_gradient else value) * square * root
                if is_gradient:
                    k.store(directs, index, direct)
                    k.store(ratios, index, direct * value * square * square, mask)
                else:
                    epilogue.row(line * x.width + first + pixel)(channel, direct, mask)
            for pixel, channel, mask, (value, *_) in each_vector(line, first) if is_gradient else ():
                index = pixel * pitch + channel
                result = k.fma(value * slope, neighbour_sum(ratios, index), k.load(directs, index))
                epilogue.row(line * x.width + first + pixel)(channel, result, mask)
