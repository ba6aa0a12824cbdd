"""Convolution and pooling with any padding and any rounding.

Each takes a window whose `pad` lies before the image, and the size of the result, which implies the padding after it.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np

from caffec.compiler.rewrites.spelling import arithmetic, basic, indexing
from caffec.compiler.rewrites.spelling.draft import Blob
from caffec.compiler.rewrites.spelling.refusals import Unspellable
from caffec.compiler.rewrites.spelling.views import Tensor, reshape, stored
from caffec.ir.types import Array, Shape
from caffec.ir.window import Window


def _as_images(x: Tensor, window: Window, size: Shape) -> tuple[Blob, Window, Shape]:
    """One spatial axis becomes two, which is what toolchains have."""
    if x.ndim != 3:
        return stored(x), window, size
    window = Window((*window.kernel, 1), (*window.stride, 1), (*window.pad, 0), (*window.dilation, 1))
    return stored(reshape(x, (*x.shape, 1))), window, (*size, 1)


def _overhangs(window: Window, image: Shape, size: Shape) -> list[int]:
    """How far past the image the last window reaches."""
    axes = zip(image, size, window.stride, window.extent, window.pad, strict=True)
    return [(count - 1) * s + e - p - n for n, count, s, e, p in axes]


def _touches_always(window: Window, image: Shape, size: Shape) -> bool:
    """Whether each window has a pixel of the image in it."""
    axes = zip(window.pad, _overhangs(window, image, size), window.kernel, strict=True)
    return all(max(before, after) < kernel for before, after, kernel in axes)


def _with_its_padding(x: Blob, window: Window) -> tuple[Blob, Window]:
    """An image without the zeros that `indexing.pad` put round it, and a window that adds them by itself."""
    match x.recipe:
        case ("pad", bare, widths):
            return bare, replace(window, pad=tuple(p + n for p, (n, _) in zip(window.pad, widths[2:], strict=True)))
    return x, window


def convolve(x: Tensor, weights: Array, bias: Array | None, window: Window, groups: int, size: Shape) -> Tensor:
    shape = (x.shape[0], len(weights), *size)
    images, window, size = _as_images(x, window, size)
    images, window = _with_its_padding(images, window)
    pads, margins = [], [(0, 0), (0, 0)]
    overhangs = _overhangs(window, images.shape[2:], size)
    for before, after, stride in zip(window.pad, overhangs, window.stride, strict=True):
        # Padding that is less than a stride too wide at the end adds no window.
        pads.append(max(0, min(before, after + stride - 1)))
        margins.append((before - pads[-1], max(after - pads[-1], 0) if after + stride > 0 else after))
    images, window = stored(indexing.pad(images, margins)), replace(window, pad=tuple(pads))
    weights = weights.reshape(*weights.shape[:2], *window.kernel)
    return reshape(basic.convolution(images, weights, window, groups, bias, learns=True), shape)


def deconvolve(x: Tensor, weights: Array, bias: Array | None, window: Window, groups: int, size: Shape) -> Tensor:
    shape = (x.shape[0], weights.shape[1] * groups, *size)
    images, window, size = _as_images(x, window, size)
    weights = weights.reshape(*weights.shape[:2], *window.kernel)
    # Where the result reaches past all filters, they get more taps of 0, so that the bias gets there too.
    pads, ends = np.array(window.pad), np.subtract(window.unpadded.deconvolved(images.shape[2:]), size) - window.pad
    more = np.maximum(-(np.array([pads, ends]) // window.dilation), 0)
    weights = np.pad(weights, [(0, 0), (0, 0), *more.T.tolist()])
    pads, ends = np.array([pads, ends]) + more * window.dilation
    window = replace(window, kernel=weights.shape[2:], pad=tuple(np.minimum(pads, ends).tolist()))
    y = basic.convolution(images, weights, window, groups, bias, transposed=True, learns=True)
    return reshape(indexing.crop(y, tuple((pads - window.pad).tolist()), size), shape)


def _caffes_count(image: int, kernel: int, stride: int, pad: int) -> int:
    """Of the windows that start inside the image or before it."""
    return min((image + 2 * pad - kernel + stride - 1) // stride + 1, -(-(image + pad) // stride))


def _skipped(image: int, kernel: int, stride: int, pad: int, count: int) -> int | None:
    """How many more windows Caffe must put before the first, by a wider pad, to get as far as the last."""
    for skipped, wider in enumerate(range(pad, kernel, stride)):
        if _caffes_count(image, kernel, stride, wider) >= skipped + count:
            return skipped
    return None


def window_lengths(window: Window, size: Shape, first: Shape, last: Shape) -> list[Array]:
    """Along each axis, how many places of each window lie from `first` up to `last`. The image starts at 0."""
    starts = [np.arange(count) * s - p for count, s, p in zip(size, window.stride, window.pad, strict=True)]
    axes = zip(starts, window.kernel, first, last, strict=True)
    return [np.minimum(start + kernel, high) - np.maximum(start, low) for start, kernel, low, high in axes]


def pool(x: Tensor, window: Window, size: Shape, divisors: Sequence[Array] = ()) -> Tensor:
    """The maximum of each window, or else its sum divided by one divisor for each axis."""
    if window.extent != window.kernel:
        raise Unspellable("has dilations")
    if x.ndim > 4:
        return _pool_in_turn(x, window, size, divisors)
    shape = (*x.shape[:2], *size)
    images, window, size = _as_images(x, window, size)
    if not _touches_always(window, images.shape[2:], size):
        raise Unspellable("has a window that lies wholly in the padding")
    if not divisors:
        return reshape(_pool(images, "MAX", window, size)[0], shape)
    bare, wider = _with_its_padding(images, window)
    if _touches_always(wider, bare.shape[2:], size):
        images, window = bare, wider
    means, areas = _pool(images, "AVE", window, size)
    return reshape(arithmetic.mul(means, areas / np.outer(divisors[0], divisors[1] if divisors[1:] else 1)), shape)


def _pool_in_turn(x: Tensor, window: Window, size: Shape, divisors: Sequence[Array]) -> Tensor:
    """Pooling has two axes. So the first of more waits among the channels until the others are done."""
    (batch, channels, depth), fields, pixels = x.shape[:3], astuple(window), math.prod(size[1:])
    planes = reshape(x, (batch, channels * depth, *x.shape[3:]))
    planes = pool(planes, Window(*(each[1:] for each in fields)), size[1:], divisors[1:])
    first = Window(*((each[0], plain) for each, plain in zip(fields, (1, 1, 0, 1), strict=True)))
    lines = reshape(planes, (batch, channels, depth, pixels))
    return reshape(
        pool(lines, first, (size[0], pixels), divisors and [divisors[0], np.ones(1)]), (batch, channels, *size)
    )


def _pool(x: Blob, method: str, window: Window, size: Shape) -> tuple[Blob, Array]:
    """Also the areas by which Caffe divides."""
    axes = list(zip(x.shape[2:], window.kernel, window.stride, window.pad, size, strict=True))
    floors = tuple((n + 2 * p - k) // s + 1 for n, k, s, p, _ in axes)
    counts = tuple(_caffes_count(*axis[:4]) for axis in axes)
    # Without a pad, Caffe keeps a last window that misses the image, and fills it with junk.
    misses = not any(window.pad) and any(-(-(n - k) // s) * s >= n for n, k, s, _, _ in axes)
    more = {"round_mode": "FLOOR"} if x.draft.vocabulary.has_all_fields and size == floors else {}
    found = [_skipped(*axis) for axis in axes]
    skipped = tuple(count or 0 for count in found)
    if more and (misses or size != counts):
        counts = size
    elif misses or None in found:
        overhangs = _overhangs(window, x.shape[2:], size)
        # Repeating the edge changes no maximum, and zeros change no sum.
        widths = [(0, 0), (0, 0), *zip(window.pad, overhangs, strict=True)]
        x, window = stored(indexing.pad(x, widths, "edge" if method == "MAX" else "constant")), window.unpadded
        counts, skipped, more = size, (0, 0), {}
    else:
        pads = tuple(p + n * s for p, n, s in zip(window.pad, skipped, window.stride, strict=True))
        window = replace(window, pad=pads)
        counts, more = tuple(map(_caffes_count, x.shape[2:], window.kernel, window.stride, window.pad)), {}
    first, last = tuple(-p for p in window.pad), tuple(n + p for n, p in zip(x.shape[2:], window.pad, strict=True))
    areas = np.outer(*window_lengths(window, counts, first, last))[skipped[0] :, skipped[1] :][: size[0], : size[1]]
    return indexing.crop(basic.pooling(x, method, window, counts, **more), skipped, size), areas
