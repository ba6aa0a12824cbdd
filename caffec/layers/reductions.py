"""Layers that sum up or rank the elements of a blob."""

import math

from caffec import proto
from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.layers.base import Expansion, all_bottoms, layer
from caffec.layers.site import LayerSite


@layer("Reduction", blocks=("reduction_param",), any_size=True, backward_reads=all_bottoms)
def reduction(site: LayerSite, x: Value) -> Expansion:
    param = site.message.reduction_param
    axis = site.axis(param.axis, x, "reduction_param", "axis")
    operation = proto.enum_name(param, "operation")
    coeff = param.coeff / max(math.prod(x.shape[axis:]), 1) if operation == "MEAN" else param.coeff
    terms = abs(x) if operation == "ASUM" else x * x if operation == "SUMSQ" else x

    def backward(dy: Value) -> Value:
        spread = ops.broadcast(dy * coeff, x.shape, range(axis))
        return spread * ops.sign(x) if operation == "ASUM" else spread * x * 2 if operation == "SUMSQ" else spread

    return Expansion(ops.sum(terms, range(axis, x.rank)) * coeff, backward)


@layer("ArgMax", blocks=("argmax_param",), any_size=True, gives_places=lambda layer: True)
def argmax(site: LayerSite, x: Value) -> Expansion:
    param = site.message.argmax_param
    if param.HasField("axis"):
        indices, values = _largest(site, x, site.axis(param.axis, x, "argmax_param", "axis"))
        return Expansion(values if param.out_max_val else indices)
    batch = x.shape[site.axis(0, x, "bottom")]
    indices, values = _largest(site, ops.reshape(x, (batch, math.prod(x.shape[1:]))), 1)
    parts = [indices, values] if param.out_max_val else [indices]
    return Expansion(ops.reshape(ops.concat(parts, 1), (batch, len(parts), param.top_k) + (1,) * (x.rank - 3)))


def _largest(site: LayerSite, x: Value, axis: int) -> tuple[Value, Value]:
    top_k = site.message.argmax_param.top_k
    if not 1 <= top_k <= x.shape[axis]:
        message = f"has top_k {top_k}, but {x.shape[axis]} values to choose from"
        raise site.error("bad-top-k", message, "argmax_param", "top_k")
    indices = ops.top_k(x, axis, top_k)
    return indices, ops.gather(x, indices, axis)
