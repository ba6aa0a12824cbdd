"""NVCaffe's BatchNorm: plain running statistics in place of BVLC's sums, and a scale and bias of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape
from caffec.layers.base import Expansion, reshape_vectors
from caffec.layers.site import LayerSite
from caffec.proto import Message

if TYPE_CHECKING:
    from caffec.layers.normalization import Groups

_BLOBS = ("mean", "variance", "count", "scale", "bias")
# Up to release 0.15, which DIGITS used.
_OLD_BLOBS = ("scale", "bias", "mean", "variance", "count")
_MIN_EPS = 1e-5


def has_scale_and_bias(message: Message) -> bool:
    param = message.batch_norm_param
    return bool(param.scale_bias or param.HasField("scale_filler") or param.HasField("bias_filler"))


def _blob_order(message: Message) -> tuple[str, ...]:
    """A first blob that learns shows a net for the old order."""
    return _OLD_BLOBS if message.param and message.param[0].lr_mult else _BLOBS


def scaled_batch_norm(site: LayerSite, x: Value, groups: Groups) -> Expansion:
    """As the fork's default engine, cuDNN, has it: the phase alone chooses the statistics."""
    param, order, per_channel = site.message.batch_norm_param, _blob_order(site.message), x.shape[1:2]
    eps = max(param.eps, _MIN_EPS)
    learned = {"scale": param.scale_filler if param.HasField("scale_filler") else 1.0, "bias": param.bias_filler}
    blobs = {
        name: site.param((1,), 1.0, learnable=False)
        if name == "count"
        else site.param(per_channel or (1,), learned.get(name, 0.0), learnable=name in learned)
        for name in order
    }
    mean, variance, scale, bias = (ops.reshape(blobs[name], per_channel) for name in _BLOBS if name != "count")
    if site.training:
        y, batch_mean, batch_variance, inverse = groups.standardize(x, eps)
        kept = site.constant(param.moving_average_fraction)
        if order is _BLOBS:
            # A run's first batch replaces the statistics.
            started = site.state(())
            kept = kept * started
            site.assign(started, ops.maximum(started, 1))
        unbiased = groups.members / max(groups.members - 1, 1)
        site.assign(blobs["mean"], kept * mean + (1 - kept) * batch_mean)
        site.assign(blobs["variance"], kept * variance + (1 - kept) * unbiased * batch_variance)
    else:
        inverse = 1 / ops.sqrt(variance + eps)
        y = (x - groups.spread(mean)) * groups.spread(inverse)

    def backward(dy: Value) -> list[Value | None]:
        scaled = dy * groups.spread(scale)
        dx = groups.standardize_grad(y, scaled, inverse) if site.training else scaled * groups.spread(inverse)
        terms = {"scale": dy * y, "bias": dy}
        sums = {name: ops.reshape(ops.unbroadcast(terms[name], groups.axes), blobs[name].shape) for name in terms}
        return [dx, *map(sums.get, order)]

    return Expansion(y * groups.spread(scale) + groups.spread(bias), backward)


def adapt_batch_norm_weights(layer: Layer, arrays: Sequence[Array], shapes: Sequence[Shape]) -> Sequence[Array]:
    if len(arrays) == len(_BLOBS):
        if not has_scale_and_bias(layer.message):
            message = "has 3 blobs of weights, but gets the 5 of NVCaffe's BatchNorm, which include a scale and a bias"
            raise layer.problem("weights-mismatch", message, help="add `batch_norm_param { scale_bias: true }`")
        # The count is the one blob that has no number for each channel.
        counts = [order for order in (_BLOBS, _OLD_BLOBS) if arrays[order.index("count")].size == 1]
        wanted = _blob_order(layer.message)
        stored = dict(zip(counts[0] if len(counts) == 1 else wanted, arrays, strict=True))
        return reshape_vectors(layer, [stored[name] for name in wanted], shapes)
    if len(arrays) == 3 and not arrays[2].any() and (arrays[0].any() or arrays[1].any()):
        # BVLC's sums stay 0 until its count moves. These are averages, from a fork that never sets the count.
        arrays = [*arrays[:2], np.ones_like(arrays[2])]
    return reshape_vectors(layer, arrays, shapes)
