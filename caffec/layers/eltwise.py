"""Eltwise: the sum, product or maximum of blobs of one shape."""

import functools
import operator
from collections.abc import Sequence

from caffec import proto
from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.layers import geometry
from caffec.layers.base import Expansion, layer
from caffec.layers.shape_checks import require_one_shape
from caffec.layers.site import LayerSite

_BLOCK = "eltwise_param"


def _factors(layer: Layer) -> Sequence[str]:
    return layer.bottoms if proto.enum_name(layer.message.eltwise_param, "operation") == "PROD" else ()


@layer(
    "Eltwise", bottoms=(2, None), blocks=(_BLOCK,), geometry=geometry.pointwise, any_size=True, backward_reads=_factors
)
def eltwise(site: LayerSite, *bottoms: Value) -> Expansion:
    param = site.message.eltwise_param
    operation = proto.enum_name(param, "operation")
    require_one_shape(site, bottoms, help="Scale and Bias can broadcast")
    if len(param.coeff) not in (0, len(bottoms)):
        message = f"has {len(param.coeff)} values of coeff for {len(bottoms)} bottoms"
        raise site.error("bad-coeff", message, _BLOCK, "coeff", help="give one for each bottom, or none")
    if operation == "SUM":
        return _sum(bottoms, param.coeff or [1.0] * len(bottoms))
    if operation == "MAX":
        if param.coeff:
            site.warn("ignored-field", "has coeff, which MAX ignores", _BLOCK, "coeff")
        return _maximum(bottoms)
    if param.coeff:
        raise site.error("bad-coeff", "has coeff, which applies to SUM and not to PROD", _BLOCK, "coeff")
    return _product(bottoms)


def _sum(bottoms: Sequence[Value], coefficients: Sequence[float]) -> Expansion:
    def weighted(values: Sequence[Value]) -> list[Value]:
        return [x if weight == 1 else weight * x for x, weight in zip(values, coefficients, strict=True)]

    return Expansion(ops.add_all(weighted(bottoms)), lambda dy: weighted([dy] * len(bottoms)))


def _product(bottoms: Sequence[Value]) -> Expansion:
    def backward(dy: Value) -> list[Value]:
        # Always the stable form: without `stable_prod_grad` Caffe gives the same, or NaN at a zero.
        return [functools.reduce(operator.mul, [*bottoms[:i], *bottoms[i + 1 :], dy]) for i in range(len(bottoms))]

    return Expansion(functools.reduce(operator.mul, bottoms), backward)


def _maximum(bottoms: Sequence[Value]) -> Expansion:
    # Ties go to bottom 1, then to bottom 0, then to the earliest of the rest.
    best, winner = bottoms[1], ops.full_like(bottoms[1], 1)
    for index in [0, *range(2, len(bottoms))]:
        better = bottoms[index] > best
        best, winner = ops.where(better, bottoms[index], best), ops.where(better, index, winner)
    return Expansion(best, lambda dy: [ops.where(ops.equal(winner, index), dy, 0) for index in range(len(bottoms))])
