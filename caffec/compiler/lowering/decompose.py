"""The composite ops, in terms of the generic ones."""

import math
from collections.abc import Callable
from typing import Any

from caffec.ir import ops, opset
from caffec.ir.graph import Value
from caffec.ir.types import HALF_TYPES


def _pad(op: opset.Pad, x: Value) -> Value:
    fill = ops.cast(x.graph.constant(op.fill), x.dtype) if x.dtype in HALF_TYPES else x.graph.constant(op.fill, x.dtype)
    for axis, (before, after) in reversed(list(enumerate(op.widths))):
        margins = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in (before, after)]
        parts = [ops.broadcast(fill, margins[0]), x, ops.broadcast(fill, margins[1])]
        x = ops.concat([part for part in parts if part.size], axis)
    return x


def _biased_conv(op: opset.BiasedConv, *operands: Value) -> Value:
    x, w, bias, *residual = operands
    y = ops.conv(x, w, op.window, op.groups, op.winograd)
    y = ops.add_all([y, ops.broadcast(bias, y.shape, [1]), *residual])
    return ops.cast(ops.maximum(y, 0) if op.relu else y, x.dtype)


def _quantised_conv(op: opset.QuantisedConv, x: Value, w: Value, factors: Value) -> Value:
    return ops.conv(ops.cast(x, w.dtype), ops.round_weights(w, factors), op.window, op.groups)


def _quantised_max_pool(op: opset.QuantisedMaxPool, x: Value) -> Value:
    return ops.cast(ops.emit(opset.MaxPool(op.window, op.size, False), ops.cast(x, x.graph.dtype)), x.dtype)


def _softmax(op: opset.Softmax, x: Value) -> Value:
    if x.rank > op.axis + 1 and math.prod(x.shape[op.axis + 1 :]) == 1:
        # Loops run along the last axis.
        return ops.reshape(_softmax(op, ops.reshape(x, x.shape[: op.axis + 1])), x.shape)
    others = ops.other_axes(x, [op.axis])
    powers = ops.exp(x - ops.broadcast(ops.max(x, [op.axis]), x.shape, others))
    return powers / ops.broadcast(ops.sum(powers, [op.axis]), x.shape, others)


def _channel_shuffle(op: opset.ChannelShuffle, x: Value) -> Value:
    table = ops.reshape(x, (x.shape[0], op.groups, x.shape[1] // op.groups, *x.shape[2:]))
    return ops.reshape(ops.transpose(table, (0, 2, 1, 3, 4)), x.shape)


def _neighbour_sum(x: Value, size: int) -> Value:
    padded = ops.pad(x, [(size // 2, size // 2)] + [(0, 0)] * (x.rank - 2))
    return ops.add_all(ops.narrow(padded, 1, start, x.shape[1]) for start in range(size))


def _lrn_scale(op: opset.ChannelWindow, x: Value) -> Value:
    return op.k + op.alpha / op.size * _neighbour_sum(x * x, op.size)


def _lrn(op: opset.LRN, x: Value) -> Value:
    return x * ops.power(_lrn_scale(op, x), -op.beta)


def _lrn_grad(op: opset.LRNGrad, x: Value, dy: Value) -> Value:
    scale = _lrn_scale(op, x)
    direct = dy * ops.power(scale, -op.beta)
    return direct - 2 * op.alpha * op.beta / op.size * x * _neighbour_sum(direct * x / scale, op.size)


DECOMPOSITIONS: dict[type[opset.Op], Callable[..., Any]] = {
    opset.Pad: _pad,
    opset.BiasedConv: _biased_conv,
    opset.QuantisedConv: _quantised_conv,
    opset.QuantisedMaxPool: _quantised_max_pool,
    opset.Softmax: _softmax,
    opset.ChannelShuffle: _channel_shuffle,
    opset.LRN: _lrn,
    opset.LRNGrad: _lrn_grad,
}
