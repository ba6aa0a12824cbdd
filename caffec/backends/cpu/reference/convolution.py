"""Convolution and its two gradients, as one matrix product for each tap."""

import numpy as np

from caffec.backends.cpu.reference.engine import reference
from caffec.backends.cpu.reference.taps import Taps, last_axes
from caffec.ir import opset
from caffec.ir.types import Array, Shape


def _by_group(images: Array, groups: int) -> Array:
    """(batch, group, channel of the group, position)."""
    return images.reshape(len(images), groups, images.shape[1] // groups, -1)


def _tap_weights(w: Array, tap: Shape, groups: int) -> Array:
    """(group, output of the group, channel of the group)."""
    return np.ascontiguousarray(w[last_axes(tap)]).reshape(groups, -1, w.shape[1])


@reference.kernel(opset.Conv)
def conv(op: opset.Conv, x: Array, w: Array) -> Array:
    y = np.zeros(op.infer([x.shape, w.shape])[0], x.dtype)
    taps = Taps(op.window, x.shape[2:], y.shape[2:])
    for tap, seen in taps.views(taps.padded(x)):
        y += (_tap_weights(w, tap, op.groups) @ _by_group(seen, op.groups)).reshape(y.shape)
    return y


@reference.kernel(opset.ConvDataGrad)
def conv_data_grad(op: opset.ConvDataGrad, dy: Array, w: Array) -> Array:
    taps = Taps(op.window, op.size, dy.shape[2:])
    dx = taps.padded(np.zeros(op.infer([dy.shape, w.shape])[0], dy.dtype))
    grouped = _by_group(dy, op.groups)
    for tap, seen in taps.views(dx):
        seen += (_tap_weights(w, tap, op.groups).swapaxes(1, 2) @ grouped).reshape(seen.shape)
    return taps.cropped(dx)


@reference.kernel(opset.ConvWeightGrad)
def conv_weight_grad(op: opset.ConvWeightGrad, x: Array, dy: Array) -> Array:
    dw = np.zeros(op.infer([x.shape, dy.shape])[0], x.dtype)
    taps = Taps(op.window, x.shape[2:], dy.shape[2:])
    grouped = _by_group(dy, op.groups)
    for tap, seen in taps.views(taps.padded(x)):
        dw[last_axes(tap)] = (
            (grouped @ _by_group(seen, op.groups).swapaxes(2, 3)).sum(0, np.float64).reshape(dw.shape[:2])
        )
    return dw
