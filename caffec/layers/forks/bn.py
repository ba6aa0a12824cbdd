"""The two layers called BN. Both scale and shift; SegNet's keeps no statistics, and PSPNet's and TSN's does."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from caffec import proto
from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.ir.types import Shape
from caffec.layers.base import Expansion, layer, reshape_vectors
from caffec.layers.forks.neighbours import of_same_type
from caffec.layers.normalization import Groups
from caffec.layers.site import LayerSite
from caffec.proto import Message

_SEGNET, _PSPNET = "SegNet", "PSPNet"
_SEGNET_FIELDS = ("scale_filler", "shift_filler", "bn_mode")
_SEGNET_EPS = 1e-9


class _Standardized(NamedTuple):
    result: Value
    backward: Callable[[Value], Value]


def _spell(layer: Layer, message: Message, bottoms: Sequence[Shape]) -> list[Message]:
    """The BN layers that showed which fork is meant may be folded away, so each that stays shows it itself."""
    if not _signs(layer):
        field = "bn_mode" if _SEGNET in _forks(layer) else "frozen"
        setattr(message.bn_param, field, getattr(message.bn_param, field))
    return [message]


@layer(
    "BN",
    tops=(1, 3),
    blocks=("bn_param",),
    in_place=True,
    overrides_lr_mult=True,
    adapt_weights=reshape_vectors,
    any_size=True,
    spell=_spell,
)
def bn(site: LayerSite, x: Value) -> Expansion:
    groups = Groups(x.shape, (site.axis(1, x, "bottom"),))
    forks = _forks(site.layer)
    if len(forks) != 1:
        message = f"is ambiguous: it could be {_SEGNET}'s BN, with 2 blobs, or {_PSPNET}'s and TSN's, with 4"
        advice = "in bn_param, set bn_mode for the first or frozen for the second, and no field of the other"
        raise site.error("ambiguous-layer", message, "bn_param", help=advice)
    return _segnet(site, x, groups) if _SEGNET in forks else _pspnet(site, x, groups)


def _forks(layer: Layer) -> set[str]:
    return _signs(layer) or {fork for each in of_same_type(layer) for fork in _signs(each)}


def _signs(layer: Layer) -> set[str]:
    message = layer.message
    forks = {_SEGNET if field.name in _SEGNET_FIELDS else _PSPNET for field, _ in message.bn_param.ListFields()}
    if len(message.top) > 1:
        forks.add(_SEGNET)
    if len(message.param) > 2:
        forks.add(_PSPNET)
    return forks


def _segnet(site: LayerSite, x: Value, groups: Groups) -> Expansion:
    param, shape = site.message.bn_param, (1, x.shape[1], 1, 1)
    scale, shift = site.param(shape, param.scale_filler), site.param(shape, param.shift_filler)
    if proto.enum_name(param, "bn_mode") == "INFERENCE":
        return _scaled(_Standardized(x, lambda dy: dy), groups, scale, shift)
    standardized, *moments = _by_batch(x, groups, _SEGNET_EPS)
    return _scaled(standardized, groups, scale, shift, *(ops.reshape(m, shape) for m in moments[: site.top_count - 1]))


def _pspnet(site: LayerSite, x: Value, groups: Groups) -> Expansion:
    param, shape = site.message.bn_param, (1, x.shape[1], 1, 1)
    scale, shift = (site.param(shape, f, learnable=not param.frozen) for f in (param.slope_filler, param.bias_filler))
    stored = [site.param(shape, start, learnable=False) for start in (0.0, float(param.frozen))]
    if param.frozen or not site.training:
        mean, variance = (ops.reshape(each, x.shape[1:2]) for each in stored)
        gains = groups.spread(1 / ops.sqrt(variance + param.eps))
        return _scaled(_Standardized((x - groups.spread(mean)) * gains, lambda dy: dy * gains), groups, scale, shift)
    standardized, *moments = _by_batch(x, groups, param.eps)
    for running, moment in zip(stored, moments, strict=True):
        site.assign(running, param.momentum * running + (1 - param.momentum) * ops.reshape(moment, shape))
    return _scaled(standardized, groups, scale, shift)


def _by_batch(x: Value, groups: Groups, eps: float) -> tuple[_Standardized, Value, Value]:
    """`x` standardized by the batch's own mean and variance, and those two."""
    y, mean, variance, inverse = groups.standardize(x, eps)
    return _Standardized(y, lambda dy: groups.standardize_grad(y, dy, inverse)), mean, variance


def _scaled(first: _Standardized, groups: Groups, scale: Value, shift: Value, *other_tops: Value) -> Expansion:
    y = first.result
    gains, offsets = (groups.spread(ops.reshape(each, y.shape[1:2])) for each in (scale, shift))

    def backward(dy: Value, *_: Value) -> list[Value]:
        sums = [ops.reshape(ops.unbroadcast(each, [1]), scale.shape) for each in (dy * y, dy)]
        return [first.backward(dy * gains), *sums]

    return Expansion([y * gains + offsets, *other_tops], backward)
