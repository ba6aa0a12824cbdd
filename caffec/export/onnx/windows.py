"""The ONNX for convolution and pooling. Engines disagree on `ceil_mode`, so rounding up is written as padding."""

import math
from typing import Any

import numpy as np

from caffec.export.onnx.batch import fixed
from caffec.export.onnx.rules import OpSite, rule
from caffec.export.onnx.tensors import FLOAT, Tensor, cast, floats, integers, node
from caffec.ir import opset
from caffec.ir.types import Shape
from caffec.ir.window import Window


def _pads_after(window: Window, size: Shape, positions: Shape) -> Shape:
    """The same as before each axis where that gives the right number of positions, else what they need."""
    needed = [after for _, after in window.padding(size, positions)]
    axes = zip(size, positions, window.pad, window.extent, window.stride, needed, strict=True)
    return tuple(p if (n + 2 * p - e) // s + 1 == count else after for n, count, p, e, s, after in axes)


def _geometry(window: Window, pads_after: Shape) -> dict[str, Any]:
    return {"kernel_shape": fixed(window.kernel), "strides": window.stride, "pads": window.pad + pads_after}


def _convolve(kind: str, op: opset.Conv | opset.ConvDataGrad, site: OpSite, pads_after: Shape, **more: Any) -> Tensor:
    x, weights = site.whole(0), site.whole(1)
    if op.window.kernel:
        geometry = _geometry(op.window, pads_after)
        return node(kind, x, weights, dilations=op.window.dilation, group=op.groups, **geometry, **more)
    # ONNX needs a spatial axis.
    last = integers([2])
    images, filters = (node("Unsqueeze", each, last) for each in (x, weights))
    return node("Squeeze", node(kind, images, filters, group=op.groups), last)


@rule(opset.Conv)
def conv(op: opset.Conv, site: OpSite) -> list[Tensor]:
    size, positions = fixed(site.operands[0].shape[2:]), fixed(site.shape[2:])
    return [_convolve("Conv", op, site, _pads_after(op.window, size, positions))]


@rule(opset.ConvDataGrad)
def conv_transpose(op: opset.ConvDataGrad, site: OpSite) -> list[Tensor]:
    natural = op.window.deconvolved(fixed(site.operands[0].shape[2:]))
    surplus = [n - wanted for n, wanted in zip(natural, fixed(op.size), strict=True)]
    pads_after = tuple(pad + max(extra, 0) for pad, extra in zip(op.window.pad, surplus, strict=True))
    more = {"output_padding": [max(-extra, 0) for extra in surplus]} if any(surplus) else {}
    return [_convolve("ConvTranspose", op, site, pads_after, **more)]


class _Pooling:
    """ONNX has no window that misses the image, so those positions are left out and filled in afterwards."""

    def __init__(self, op: opset.Pool, site: OpSite) -> None:
        self.window, self.size = op.window, fixed(site.operands[0].shape[2:])
        axes = zip(fixed(op.size), self.size, op.window.pad, op.window.stride, strict=True)
        self.positions = tuple(min(count, -(-(n + p) // s)) for count, n, p, s in axes)
        self.missing = [count - inside for count, inside in zip(op.size, self.positions, strict=True)]
        self.pads_after = _pads_after(op.window, self.size, self.positions)
        self.geometry = _geometry(op.window, self.pads_after)
        self.is_global = op.window.kernel == self.size and op.size == (1, 1) and not any(op.window.pad)

    def completed(self, y: Tensor, fill: float = 0) -> Tensor:
        return node("Pad", y, integers([0] * 6 + self.missing), fill) if any(self.missing) else y


@rule(opset.MaxPool)
def max_pool(op: opset.MaxPool, site: OpSite) -> list[Tensor]:
    x, pooling = site.whole(), _Pooling(op, site)
    maxima = node("GlobalMaxPool", x) if pooling.is_global else node("MaxPool", x, **pooling.geometry)
    if not op.indexed:
        return [pooling.completed(maxima)]
    # ONNX counts through the whole tensor, and Caffe within a plane.
    places = node("Mod", node("MaxPool", x, position=1, **pooling.geometry), integers(math.prod(pooling.size)))
    return [pooling.completed(maxima), pooling.completed(cast(places, FLOAT), -1)]


@rule(opset.AvePool)
def ave_pool(op: opset.AvePool, site: OpSite) -> list[Tensor]:
    x, pooling, window = site.whole(), _Pooling(op, site), op.window
    if pooling.is_global:
        return [node("GlobalAveragePool", x)]
    y = node("AveragePool", x, count_include_pad=int(any(window.pad)), **pooling.geometry)
    # Caffe counts the padding but not what overhangs it. ONNX counts both or neither.
    axes = zip(pooling.size, pooling.positions, window.pad, window.stride, window.kernel, strict=True)
    gains = np.outer(*(k / np.minimum(n + 2 * p - np.arange(count) * s, k) for n, count, p, s, k in axes))
    return [pooling.completed(y * floats(gains) if any(window.pad) and (gains != 1).any() else y)]
