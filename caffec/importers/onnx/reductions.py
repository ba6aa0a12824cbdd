"""The rules for reductions, normalisations and matrix products."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from caffec.compiler.rewrites.spelling import arithmetic as a
from caffec.compiler.rewrites.spelling import reductions as r
from caffec.compiler.rewrites.spelling import views
from caffec.compiler.rewrites.spelling.views import Tensor
from caffec.importers.onnx.rules import Site, rule

_MIN_FLOAT = float(np.finfo(np.float32).tiny)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = r.largest(x, axes)
    return a.add(a.log(r.total(a.exp(a.sub(x, peak)), axes)), peak)


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceL1": lambda x, axes: r.total(a.absolute(x), axes),
    "ReduceL2": lambda x, axes: a.power(r.total(a.power(x, 2.0), axes), 0.5),
    "ReduceLogSum": lambda x, axes: a.log(r.total(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": r.largest,
    "ReduceMean": r.mean,
    "ReduceMin": lambda x, axes: a.mul(r.largest(a.mul(x, -1.0), axes), -1.0),
    "ReduceSum": r.total,
    "ReduceSumSquare": lambda x, axes: r.total(a.power(x, 2.0), axes),
}


@rule(*_REDUCTIONS)
def reduce(site: Site) -> Tensor:
    every = range(site.x.ndim)
    axes = [every[axis] for axis in site.setting("axes") or ([] if site.get("noop_with_empty_axes") else every)]
    shape = [
        1 if axis in axes else size
        for axis, size in enumerate(site.x.shape)
        if site.get("keepdims") or axis not in axes
    ]
    return views.reshape(_REDUCTIONS[site.node.op_type](site.x, axes), shape)


@rule("ArgMax", "ArgMin")
def arg_max(site: Site) -> Tensor:
    x = site.x if site.node.op_type == "ArgMax" else a.mul(site.x, -1.0)
    return views.reshape(r.arg_max(x, site.axis(), bool(site.get("select_last_index"))), site.shape)


@rule("Softmax", "LogSoftmax")
def softmax(site: Site) -> Tensor:
    x, axis = site.x, site.axis()
    # Before opset 13 it works on all axes from there on at once.
    if site.version < 13 and math.prod(x.shape[axis + 1 :]) > 1:
        x = views.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return views.reshape((r.softmax if site.node.op_type == "Softmax" else r.log_softmax)(x, axis), site.x.shape)


@rule("LRN")
def lrn(site: Site) -> Tensor:
    return r.lrn(site.x, site.get("size"), site.get("alpha"), site.get("beta"), site.get("bias"))


@rule("LpNormalization")
def lp_normalization(site: Site) -> Tensor:
    p = float(site.require("p", 2, 1))
    total = r.total(a.power(site.x, p) if p == 2 else a.absolute(site.x), [site.axis()])
    # A vector of zeros stays as it is.
    return a.mul(site.x, a.power(a.add(total, _MIN_FLOAT), -1 / p))


def _per_channel(x: Tensor, like: Tensor) -> Tensor:
    return views.reshape(x, (math.prod(x.shape), *[1] * (like.ndim - 2)))


def _scaled(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    y = a.mul(x, scale, learns=True)
    return y if shift is None else a.add(y, shift, learns=True)


@rule("BatchNormalization")
def batch_normalization(site: Site) -> Tensor:
    site.require("training_mode", 0)
    site.require("spatial", 1)
    y = r.batch_norm(site.x, site.constant(3), site.constant(4), site.get("epsilon"))
    return _scaled(y, *(_per_channel(each, y) for each in site.inputs[1:3]))


@rule("InstanceNormalization")
def instance_normalization(site: Site) -> Tensor:
    y = r.standardize(site.x, range(2, site.x.ndim), site.get("epsilon"))
    return _scaled(y, *(_per_channel(each, y) for each in site.inputs[1:]))


@rule("GroupNormalization")
def group_normalization(site: Site) -> Tensor:
    (batch, channels, *image), groups = site.x.shape, site.get("num_groups")
    grouped = views.reshape(site.x, (batch, groups, channels // groups, math.prod(image)))
    y = views.reshape(r.standardize(grouped, [2, 3], site.get("epsilon")), site.x.shape)
    # Before opset 21 there is one scale for each group.
    scale, shift = (np.repeat(x, channels // x.size) for x in map(site.constant, (1, 2)))
    return _scaled(y, _per_channel(scale, y), _per_channel(shift, y))


@rule("LayerNormalization")
def layer_normalization(site: Site) -> Tensor:
    y = r.standardize(site.x, range(site.axis(), site.x.ndim), site.get("epsilon"))
    return _scaled(y, site.inputs[1], site.input(2))


@rule("RMSNormalization")
def rms_normalization(site: Site) -> Tensor:
    squares = r.mean(a.power(site.x, 2.0), range(site.axis(), site.x.ndim))
    return _scaled(a.mul(site.x, a.power(a.add(squares, site.get("epsilon")), -0.5)), site.inputs[1], None)


@rule("MatMul")
def matmul(site: Site) -> Tensor:
    return r.matmul(*site.inputs)


@rule("Gemm")
def gemm(site: Site) -> Tensor:
    x, w = site.inputs[:2]
    if site.get("transA") and x.ndim > 1:
        x = views.transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
    w = views.transpose(w, (1, 0)) if site.get("transB") else w
    if isinstance(x, np.ndarray) and isinstance(w, np.ndarray):
        y: Tensor = site.get("alpha") * x @ w
    else:
        y = r.matmul(x, a.mul(w, site.get("alpha")) if site.get("alpha") != 1 else w)
    if site.input(2) is None or not site.get("beta"):
        return y
    return a.add(y, a.mul(site.inputs[2], site.get("beta")), learns=True)
