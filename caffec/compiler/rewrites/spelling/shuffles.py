"""The rearrangements of images that need no Permute."""

import math

import numpy as np

from caffec.compiler.rewrites.spelling import basic
from caffec.compiler.rewrites.spelling.draft import Blob, unary
from caffec.compiler.rewrites.spelling.refusals import first_of
from caffec.ir.types import Array, Shape
from caffec.ir.window import Window


def shuffle_channels(x: Blob, groups: int) -> Blob:
    """The first channel of each group, then the second of each, and so on."""
    (batch, channels), pixels = x.shape[:2], math.prod(x.shape[2:])
    members = channels // groups
    if 1 in (groups, members):
        return x
    if "ShuffleChannel" in x.draft.vocabulary and x.ndim == 4:
        return unary("ShuffleChannel", x, shuffle_channel_param={"group": groups})

    def by_slices() -> Blob:
        # Whichever of the two axes is the shorter is cut apart, and joined again on the other side of the longer.
        if groups <= members:
            parts = basic.split(basic.reshape(x, (batch, groups, members, pixels)), 1, range(groups))
            return basic.reshape(basic.concat(list(parts.values()), 3), x.shape)
        parts = basic.split(basic.reshape(x, (batch, groups, members, pixels)), 2, range(members))
        return basic.reshape(basic.concat(list(parts.values()), 1), x.shape)

    order = np.arange(channels).reshape(groups, members).T.ravel()
    return first_of(by_slices, lambda: basic.mix(x, 1, np.eye(channels, dtype=np.float32)[order]))


def _block_filters(channels: int, block: Shape) -> tuple[Array, Window]:
    """For each channel, a filter that picks each pixel of a block."""
    picks = np.eye(math.prod(block), dtype=np.float32).reshape(-1, 1, *block)
    return np.tile(picks, (channels, 1, 1, 1)), Window(block, block, (0, 0), (1, 1))


def shuffle_pixels(x: Blob, block: Shape) -> Blob:
    """Each run of channels becomes a block of pixels in one channel."""
    channels = x.shape[1] // math.prod(block)
    return basic.convolution(x, *_block_filters(channels, block), groups=channels, transposed=True)


def unshuffle_pixels(x: Blob, block: Shape) -> Blob:
    return basic.convolution(x, *_block_filters(x.shape[1], block), groups=x.shape[1])


def repeat_pixels(x: Blob, block: Shape) -> Blob:
    shape = (*x.shape[:2], x.shape[2] * block[0], x.shape[3] * block[1])
    if x.shape[2:] == (1, 1) and "Tile" in x.draft.vocabulary:
        return basic.tile(basic.tile(x, 3, block[1]), 2, block[0])
    if "Upsample" in x.draft.vocabulary and block[0] == block[1]:
        return unary("Upsample", x, shape, upsample_param={"scale": block[0]})
    return basic.depthwise(x, np.ones(block), block, transposed=True)
