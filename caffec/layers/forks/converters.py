"""The activations that converters from PyTorch, ONNX and Darknet write: HardSigmoid, HardSwish and Mish."""

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.layers.base import Expansion, layer, separate_bottoms
from caffec.layers.site import LayerSite

_BLOCKS = ("hardsigmoid_param", "hard_sigmoid_param")
# Past this, tanh(softplus(x)) is 1 even in float64.
_MISH_LIMIT = 20


def _ramp(x: Value, slope: float, shift: float) -> tuple[Value, Value]:
    """A line cut off at 0 and 1, and its derivative."""
    y = ops.minimum(ops.maximum(slope * x + shift, 0), 1)
    return y, ops.where((y > 0) * (y < 1), slope, 0)


@layer("HardSigmoid", blocks=_BLOCKS, in_place=True, any_size=True)
def hard_sigmoid(site: LayerSite, x: Value) -> Expansion:
    given = [block for block in _BLOCKS if site.message.HasField(block)]
    if len(given) > 1:
        raise site.error("conflicting-fields", f"has both {' and '.join(given)}", given[1], help="keep one")
    param = getattr(site.message, (given or _BLOCKS)[0])
    y, slope = _ramp(x, param.alpha, param.beta)
    return Expansion(y, lambda dy: dy * slope)


@layer("HardSwish", in_place=True, any_size=True, backward_reads=separate_bottoms)
def hard_swish(site: LayerSite, x: Value) -> Expansion:
    gate, slope = _ramp(x, 1 / 6, 0.5)
    return Expansion(x * gate, lambda dy: dy * (gate + x * slope))


@layer("Mish", in_place=True, any_size=True, backward_reads=separate_bottoms)
def mish(site: LayerSite, x: Value) -> Expansion:
    """x * tanh(softplus(x)), as a ratio that takes one exp and loses nothing for a very negative x."""
    grown = ops.exp(ops.minimum(x, _MISH_LIMIT))
    numerator = grown * (grown + 2)
    gate = numerator / (numerator + 2)
    return Expansion(x * gate, lambda dy: dy * (gate + x * (1 - gate * gate) * grown / (grown + 1)))
