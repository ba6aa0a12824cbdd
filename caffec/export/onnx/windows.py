"""The ONNX for convolution and pooling. Engines disagree on `ceil_mode`, so rounding up is written as padding."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from caffec.export.onnx.batch import fixed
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


def _pad_first(x: Operand, window: Window, site: OpSite) -> tuple[Operand, Window]:
    """The image with the window's padding made part of it, and the window without."""
    if not any(window.pad):
        return x, window
    shape = (*x.shape[:2], *(n + 2 * p for n, p in zip(fixed(x.shape[2:]), window.pad, strict=True)))
    image = node("Pad", x.whole(site.batch), integers((0, 0, *window.pad) * 2))
    return Operand(image, shape, shape), replace(window, pad=(0,) * len(window.pad))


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


@rule(opset.Conv)
def conv(op: opset.Conv, site: OpSite) -> list[Tensor]:
    (x, filters), window = site.operands, op.window
    is_depthwise = filters.shape == (op.groups, 1, 3, 3)
    if is_depthwise and 1 in window.pad and (1 in x.shape[2:] or window.dilation != (1, 1)):
        # OpenCV 4's kernel for these gets the border wrong.
        x, window = _pad_first(x, window, site)
    pads_after = _pads_after(window, fixed(x.shape[2:]), fixed(site.shape[2:]))
    return [_convolve("Conv", window, replace(site, operands=[x, filters]), site.whole(1), pads_after, group=op.groups)]


@rule(opset.ConvDataGrad)
def conv_transpose(op: opset.ConvDataGrad, site: OpSite) -> list[Tensor]:
    window, weights = op.window, site.whole(1)
    if weights.array is not None and window.extent != window.kernel:
        # OpenCV 4 ignores the dilation here, so the filters get zeros between their taps.
        spread = np.zeros(weights.array.shape[:2] + window.extent, np.float32)
        spread[tuple(slice(None, None, gap) for gap in (1, 1, *window.dilation))] = weights.array
        window, weights = replace(window, kernel=window.extent, dilation=(1,) * len(window.kernel)), floats(spread)
    natural = window.deconvolved(fixed(site.operands[0].shape[2:]))
    surplus = [n - wanted for n, wanted in zip(natural, fixed(op.size), strict=True)]
    pads_after = tuple(pad + max(extra, 0) for pad, extra in zip(window.pad, surplus, strict=True))
    extras = [max(-extra, 0) for extra in surplus] + [0] * (2 - len(surplus))
    more = {"output_padding": extras} if any(extras) else {}
    return [_convolve("ConvTranspose", window, site, weights, pads_after, group=op.groups, **more)]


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


@rule(opset.MaxPool)
def max_pool(op: opset.MaxPool, site: OpSite) -> list[Tensor]:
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


@rule(opset.AvePool)
def ave_pool(op: opset.AvePool, site: OpSite) -> list[Tensor]:
    pooling = _Pooling(op, site)
    if pooling.is_global:
        return [node("GlobalAveragePool", site.whole())]
    # Caffe counts the padding but not what overhangs it. AveragePool counts both or neither, and OpenCV 4's neither.
    x, window = _pad_first(site.operands[0], op.window, site)
    return [pooling.completed(node("AveragePool", x.whole(site.batch), **pooling.geometry(window, fixed(x.shape[2:]))))]
