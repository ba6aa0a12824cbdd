"""Max and average pooling, and their gradients."""

import numpy as np

from caffec.backends.cpu.reference.engine import reference
from caffec.backends.cpu.reference.taps import Taps
from caffec.ir import opset
from caffec.ir.types import Array


@reference.kernel(opset.MaxPool)
def max_pool(op: opset.MaxPool, x: Array) -> list[Array]:
    taps = Taps(op.window, x.shape[2:], op.size)
    plane = np.arange(x.shape[2] * x.shape[3]).reshape(x.shape[2:])
    best = np.zeros((*x.shape[:2], *op.size), x.dtype)
    best_place = np.full(best.shape, -1)
    x = np.fmax(x, opset.MAX_POOL_FLOOR)
    for (_, seen), (_, place) in zip(taps.views(taps.padded(x)), taps.views(taps.padded(plane, -1)), strict=True):
        better = (place >= 0) & ((best_place < 0) | (seen > best))
        best, best_place = np.where(better, seen, best), np.where(better, place, best_place)
    return [best, best_place] if op.indexed else [best]


@reference.kernel(opset.MaxPoolGrad)
def max_pool_grad(op: opset.MaxPoolGrad, dy: Array, places: Array) -> Array:
    taps = Taps(op.window, op.size, dy.shape[2:])
    plane = np.arange(op.size[0] * op.size[1]).reshape(op.size)
    dx = taps.padded(np.zeros((*dy.shape[:2], *op.size), dy.dtype))
    for (_, seen), (_, place) in zip(taps.views(dx), taps.views(taps.padded(plane, -1)), strict=True):
        seen += np.where(places == place, dy, 0)
    return taps.cropped(dx)


def _areas(taps: Taps) -> Array:
    window = taps.window
    lengths = [
        np.clip(size + 2 * pad - np.arange(count) * stride, 1, kernel)
        for size, count, pad, stride, kernel in zip(
            taps.size, taps.positions, window.pad, window.stride, window.kernel, strict=True
        )
    ]
    return np.outer(*lengths)


@reference.kernel(opset.AvePool)
def ave_pool(op: opset.AvePool, x: Array) -> Array:
    taps = Taps(op.window, x.shape[2:], op.size)
    total = np.zeros((*x.shape[:2], *op.size))
    for _, seen in taps.views(taps.padded(x)):
        total += seen
    return np.asarray(total / _areas(taps))


@reference.kernel(opset.AvePoolGrad)
def ave_pool_grad(op: opset.AvePoolGrad, dy: Array) -> Array:
    taps = Taps(op.window, op.size, dy.shape[2:])
    dx = taps.padded(np.zeros((*dy.shape[:2], *op.size), dy.dtype))
    share = dy / _areas(taps)
    for _, seen in taps.views(dx):
        seen += share
    return taps.cropped(dx)
