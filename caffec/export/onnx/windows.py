"""The ONNX for convolution and pooling. Engines disagree on `ceil_mode`, so rounding up is written as padding."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from caffec.export.onnx.batch import Sizes, fixed
from caffec.export.onnx.image import SizeIsFixed, is_free, only_value, samples
from caffec.export.onnx.rules import Operand, OpSite, padded, rule
from caffec.export.onnx.tensors import Tensor, floats, integers, node
from caffec.ir import opset
from caffec.ir.types import Array, Shape
from caffec.ir.window import Window


def _pads_after(window: Window, size: Shape, positions: Shape) -> Shape:
    """The same as before each axis where that gives the right number of positions, else what they need."""
    needed = [after for _, after in window.padding(size, positions)]
    axes = zip(size, positions, window.pad, window.extent, window.stride, needed, strict=True)
    return tuple(p if (n + 2 * p - e) // s + 1 == count else after for n, count, p, e, s, after in axes)


def _geometry(window: Window, pads_after: Shape) -> dict[str, Any]:
    return {"kernel_shape": fixed(window.kernel), "strides": window.stride, "pads": window.pad + pads_after}


def _pad_first(x: Tensor, window: Window) -> Tensor:
    """The image with the window's padding made part of it."""
    return node("Pad", x, integers((0, 0, *fixed(window.pad)) * 2)) if any(window.pad) else x


def _declared(size: Sizes) -> Shape:
    return tuple(int(samples(n)[0]) for n in size)


def _padded_size(size: Shape, window: Window) -> Shape:
    return tuple(n + 2 * p for n, p in zip(size, window.pad, strict=True))


def _convolve(kind: str, window: Window, site: OpSite, weights: Tensor, pads_after: Shape, **more: Any) -> Tensor:
    """With at least two spatial axes, which is what engines have kernels for."""
    x, filters = (operand.shape for operand in site.operands)
    rank, ones = max(len(x), 4), (1,) * (4 - len(x))
    zeros = (0,) * len(ones)
    window = Window(window.kernel + ones, window.stride + ones, window.pad + zeros, window.dilation + ones)
    images = site.batch.reshape(site.whole(), x, padded(x, rank))
    filters = (*filters[:2], *window.kernel[: len(x) - 2])
    weights = site.batch.reshape(weights, filters, padded(filters, rank))
    y = node(kind, images, weights, dilations=window.dilation, **_geometry(window, pads_after + zeros), **more)
    return site.batch.reshape(y, padded(site.shape, rank), site.shape)


@rule(opset.Conv, any_size=True)
def conv(op: opset.Conv, site: OpSite) -> list[Tensor]:
    (x, filters), window = site.operands, op.window
    is_depthwise = filters.shape == (op.groups, 1, 3, 3)
    size = _declared(x.shape[2:])
    if is_depthwise and 1 in window.pad and (1 in size or window.dilation != (1, 1)):
        # OpenCV 4's kernel for these gets the border wrong.
        x = Operand(_pad_first(site.whole(), window), x.shape, x.shape)
        size, window = _padded_size(size, window), window.unpadded
    pads_after = window.pad if is_free(x.shape) else _pads_after(window, size, fixed(site.shape[2:]))
    return [_convolve("Conv", window, replace(site, operands=[x, filters]), site.whole(1), pads_after, group=op.groups)]


@rule(opset.ConvDataGrad, any_size=True)
def conv_transpose(op: opset.ConvDataGrad, site: OpSite) -> list[Tensor]:
    window, weights = op.window, site.whole(1)
    if weights.array is not None and window.extent != window.kernel:
        # OpenCV 4 ignores the dilation here, so the filters get zeros between their taps.
        spread = np.zeros(weights.array.shape[:2] + window.extent, np.float32)
        spread[tuple(slice(None, None, gap) for gap in (1, 1, *window.dilation))] = weights.array
        window, weights = replace(window, kernel=window.extent, dilation=(1,) * len(window.kernel)), floats(spread)
    lengths: Any = [samples(n) for n in site.operands[0].shape[2:]]
    found = [only_value(n - samples(wanted)) for n, wanted in zip(window.deconvolved(lengths), op.size, strict=True)]
    surplus = [extra for extra in found if extra is not None]
    if len(surplus) < len(found):
        raise SizeIsFixed("is made for one height and width")
    pads_after = tuple(pad + max(extra, 0) for pad, extra in zip(window.pad, surplus, strict=True))
    extras = [max(-extra, 0) for extra in surplus] + [0] * (2 - len(surplus))
    more = {"output_padding": extras} if any(extras) else {}
    return [_convolve("ConvTranspose", window, site, weights, pads_after, group=op.groups, **more)]


def _free_pads_after(op: opset.Pool, site: OpSite) -> Shape:
    """Those that give the right number of positions at every size."""
    window, pads = op.window, []
    axes = zip(site.operands[0].shape[2:], op.size, fixed(window.kernel), window.stride, window.pad, strict=True)
    for n, count, k, s, p in axes:
        # Rounding down, rounding up, and rounding up where tracing saw the last window dropped.
        slacks = [x for x in range(p - 1, p + s) if ((samples(n) + p + x - k) // s + 1 == samples(count)).all()]
        if not slacks or (p not in slacks and k < s and not any(window.pad)):
            raise SizeIsFixed("pools past the edge of its input at some sizes")
        pads.append(p if p in slacks else min(p + s - 1, k - 1))
    return tuple(pads)


class _Pooling:
    """ONNX has no window that misses the image, so those positions are left out and filled in afterwards."""

    def __init__(self, op: opset.Pool, site: OpSite) -> None:
        self.window, self.size = op.window, fixed(site.operands[0].shape[2:])
        axes = zip(fixed(op.size), self.size, op.window.pad, op.window.stride, strict=True)
        self.positions = tuple(min(count, -(-(n + p) // s)) for count, n, p, s in axes)
        self.missing = [count - inside for count, inside in zip(op.size, self.positions, strict=True)]
        self.is_global = op.window.kernel == self.size and op.size == (1, 1) and not any(op.window.pad)

    def geometry(self, window: Window, size: Shape) -> dict[str, Any]:
        return _geometry(window, _pads_after(window, size, self.positions))

    def window_places(self) -> Array:
        """Each pixel's place in its plane: (tap, position). A tap in the padding repeats the nearest pixel."""
        axes = zip(self.size, self.positions, self.window.pad, self.window.stride, self.window.kernel, strict=True)
        rows, columns = (
            np.add.outer(np.arange(k) - p, np.arange(count) * s).clip(0, n - 1) for n, count, p, s, k in axes
        )
        places: Array = rows[:, None, :, None] * self.size[1] + columns[None, :, None, :]
        return places.reshape(-1, math.prod(self.positions))

    def completed(self, y: Tensor, fill: float = 0) -> Tensor:
        return node("Pad", y, integers([0] * 6 + self.missing), fill) if any(self.missing) else y


@rule(opset.MaxPool, any_size=True)
def max_pool(op: opset.MaxPool, site: OpSite) -> list[Tensor]:
    if is_free(site.operands[0].shape) and not op.indexed:
        return [node("MaxPool", site.whole(), **_geometry(op.window, _free_pads_after(op, site)))]
    x, pooling = site.whole(), _Pooling(op, site)
    geometry = pooling.geometry(op.window, pooling.size)
    maxima = node("GlobalMaxPool", x) if pooling.is_global else node("MaxPool", x, **geometry)
    if not op.indexed:
        return [pooling.completed(maxima)]
    # TensorRT's MaxPool gives no indices. A place is the first in its window whose pixel is not below the maximum.
    planes, table, reshape = site.shape[:2], pooling.window_places(), site.batch.reshape
    lines = reshape(x, site.operands[0].shape, (*planes, math.prod(pooling.size)))
    pooled, row = (*planes, *pooling.positions), (*planes, 1, table.shape[1])
    below = node("Less", node("Gather", lines, integers(table), axis=2), reshape(maxima, pooled, row))
    places = node("ReduceMin", node("Where", below, floats(table[-1:]), floats(table)), axes=[2])
    return [pooling.completed(maxima), pooling.completed(reshape(places, row, pooled), -1)]


@rule(opset.AvePool, any_size=True)
def ave_pool(op: opset.AvePool, site: OpSite) -> list[Tensor]:
    # Caffe counts the padding but not what overhangs it. AveragePool counts both or neither, and OpenCV 4's neither.
    x, window = _pad_first(site.whole(), op.window), op.window.unpadded
    if is_free(site.operands[0].shape):
        overhangs = tuple(after - p for after, p in zip(_free_pads_after(op, site), op.window.pad, strict=True))
        return [node("AveragePool", x, **_geometry(window, overhangs))]
    pooling = _Pooling(op, site)
    if pooling.is_global:
        return [node("GlobalAveragePool", site.whole())]
    return [
        pooling.completed(node("AveragePool", x, **pooling.geometry(window, _padded_size(pooling.size, op.window))))
    ]
