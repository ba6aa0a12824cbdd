"""Layers that act on each element alone."""

import math

from caffec.ir import ops
from caffec.ir.graph import Operand, Value
from caffec.layers import geometry
from caffec.layers.base import Expansion, all_blobs, all_bottoms, all_tops, layer, separate_bottoms
from caffec.layers.site import LayerSite


def leaky_gain(x: Value, slope: Operand) -> Value:
    """A rectifier's derivative as Caffe has it: 0 at a NaN, and NaN everywhere if the slope is not finite."""
    return (x > 0) + (x <= 0) * slope


@layer("ReLU", blocks=("relu_param",), in_place=True, any_size=True, backward_reads=all_bottoms)
def relu(site: LayerSite, x: Value) -> Expansion:
    slope = site.message.relu_param.negative_slope
    if slope == 0:
        y = ops.maximum(x, 0)
        # y > 0 exactly where x > 0, and reading y frees x for reuse. As in Caffe, a NaN in dy gets through a 0.
        return Expansion(y, lambda dy: dy * (y > 0))
    y = ops.where(x > 0, x, slope * x)
    witness = y if slope > 0 else x
    return Expansion(y, lambda dy: dy * leaky_gain(witness, slope))


@layer("Dropout", blocks=("dropout_param",), in_place=True, any_size=True)
def dropout(site: LayerSite, x: Value) -> Expansion:
    """Faster R-CNN's `scale_train: false` moves the scaling to testing. SegNet can go on dropping there."""
    ratio, scale_train = site.message.dropout_param.dropout_ratio, site.message.dropout_param.scale_train
    if not 0 <= ratio < 1:
        message = f"has dropout_ratio {ratio:g}, which must be at least 0 and below 1"
        raise site.error("bad-ratio", message, "dropout_param", "dropout_ratio")
    if not (site.training or site.message.dropout_param.sample_weights_test):
        scale = 1 if scale_train else 1 - ratio
        return Expansion(_affine(x, scale), lambda dy: _affine(dy, scale))
    gain = ops.where(site.uniform(x.shape) >= ratio, 1 / (1 - ratio) if scale_train else 1, 0)
    return Expansion(x * gain, lambda dy: dy * gain)


@layer("AbsVal", geometry=geometry.pointwise, any_size=True, backward_reads=all_bottoms)
def absolute_value(site: LayerSite, x: Value) -> Expansion:
    return Expansion(abs(x), lambda dy: dy * ops.sign(x))


def softplus(x: Value) -> Value:
    """log(1 + exp(x)), which cannot overflow."""
    return ops.maximum(x, 0) + ops.log(1 + ops.exp(-abs(x)))


@layer("BNLL", in_place=True, any_size=True, backward_reads=separate_bottoms)
def binomial_normal_log_likelihood(site: LayerSite, x: Value) -> Expansion:
    return Expansion(softplus(x), lambda dy: dy * ops.sigmoid(x))


@layer("Clip", blocks=("clip_param",), in_place=True, any_size=True, backward_reads=all_bottoms)
def clip(site: LayerSite, x: Value) -> Expansion:
    param = site.message.clip_param
    if not (param.HasField("min") and param.HasField("max")):
        raise site.error("missing-field", "needs a clip_param with min and max", "clip_param")
    if param.min > param.max:
        raise site.error("bad-range", f"has min {param.min:g} above max {param.max:g}", "clip_param", "min")
    y = ops.maximum(ops.minimum(x, param.max), param.min)
    return Expansion(y, lambda dy: ops.where((x >= param.min) * (x <= param.max), dy, 0))


@layer("ELU", blocks=("elu_param",), in_place=True, any_size=True, backward_reads=all_blobs)
def elu(site: LayerSite, x: Value) -> Expansion:
    """With NVCaffe's `lambda` it is SELU."""
    alpha, gain = site.message.elu_param.alpha, getattr(site.message.elu_param, "lambda")
    y = ops.where(x > 0, x, alpha * (ops.exp(ops.minimum(x, 0)) - 1))
    return Expansion(_affine(y, gain), lambda dy: _affine(dy * leaky_gain(x, y + alpha), gain))


def _affine(x: Value, scale: float, shift: float = 0) -> Value:
    scaled = x if scale == 1 else x * scale
    return scaled + shift if shift else scaled


def _log_of_base(site: LayerSite, block: str) -> float:
    base = getattr(site.message, block).base
    if base == -1:
        return 1.0
    if not 0 < base < math.inf:
        raise site.error("bad-base", f"has base {base:g}", block, "base", help="use a positive base, or -1 for e")
    return math.log(base)


@layer("Exp", blocks=("exp_param",), in_place=True, any_size=True, backward_reads=all_tops)
def exp(site: LayerSite, x: Value) -> Expansion:
    param, log_base = site.message.exp_param, _log_of_base(site, "exp_param")
    y = ops.exp(_affine(x, param.scale * log_base, param.shift * log_base))
    return Expansion(y, lambda dy: _affine(dy * y, param.scale * log_base))


@layer("Log", blocks=("log_param",), in_place=True, any_size=True, backward_reads=separate_bottoms)
def log(site: LayerSite, x: Value) -> Expansion:
    param, log_base = site.message.log_param, _log_of_base(site, "log_param")
    if log_base == 0:
        raise site.error("bad-base", "has base 1, to which there is no logarithm", "log_param", "base")
    inner = _affine(x, param.scale, param.shift)
    return Expansion(_affine(ops.log(inner), 1 / log_base), lambda dy: _affine(dy / inner, param.scale / log_base))


@layer("Power", blocks=("power_param",), in_place=True, any_size=True, backward_reads=separate_bottoms)
def power(site: LayerSite, x: Value) -> Expansion:
    param = site.message.power_param
    slope = param.power * param.scale
    if slope == 0:
        # Caffe does not read x at all, so not even a NaN gets through.
        constant = ops.power(site.constant(param.shift), param.power)
        return Expansion(ops.broadcast(constant, x.shape), lambda dy: ops.full_like(x, 0))
    inner = _affine(x, param.scale, param.shift)

    def backward(dy: Value) -> Value:
        # Caffe divides y by the inner value instead, which gives NaN at 0.
        return _affine(dy if param.power == 1 else dy * ops.power(inner, param.power - 1), slope)

    return Expansion(ops.power(inner, param.power), backward)


@layer("Sigmoid", blocks=("sigmoid_param",), in_place=True, any_size=True, backward_reads=all_tops)
def sigmoid(site: LayerSite, x: Value) -> Expansion:
    y = ops.sigmoid(x)
    return Expansion(y, lambda dy: dy * y * (1 - y))


@layer("Swish", blocks=("swish_param",), in_place=True, any_size=True, backward_reads=all_tops)
def swish(site: LayerSite, x: Value) -> Expansion:
    beta = site.message.swish_param.beta
    gate = ops.sigmoid(_affine(x, beta))
    y = x * gate
    return Expansion(y, lambda dy: dy * (gate + _affine(y, beta) * (1 - gate)))


@layer("TanH", blocks=("tanh_param",), in_place=True, any_size=True, backward_reads=all_tops)
def tanh(site: LayerSite, x: Value) -> Expansion:
    y = ops.tanh(x)
    return Expansion(y, lambda dy: dy * (1 - y * y))


@layer("Threshold", blocks=("threshold_param",), in_place=True, any_size=True)
def threshold(site: LayerSite, x: Value) -> Expansion:
    return Expansion(x > site.message.threshold_param.threshold)
