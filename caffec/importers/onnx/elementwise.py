"""The rules for arithmetic, activations, comparisons and casts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from caffec.compiler.rewrites.spelling import activations
from caffec.compiler.rewrites.spelling import arithmetic as a
from caffec.compiler.rewrites.spelling.refusals import Unspellable
from caffec.compiler.rewrites.spelling.views import Tensor
from caffec.importers.onnx.rules import Site, rule

_MAX_FLOAT = float(np.finfo(np.float32).max)

_ON_FLOATS: dict[str, Callable[..., Tensor]] = {
    "Abs": a.absolute,
    "Add": a.add,
    "Ceil": lambda x: a.mul(activations.floor(a.mul(x, -1.0)), -1.0),
    "Div": a.div,
    "Exp": a.exp,
    "Floor": activations.floor,
    "HardSwish": lambda x: a.mul(x, activations.hard_sigmoid(x, 1 / 6, 0.5)),
    "Log": a.log,
    "Mish": activations.mish,
    "Mul": a.mul,
    "Neg": lambda x: a.mul(x, -1.0),
    "Pow": a.power,
    "PRelu": lambda x, slope: a.leaky_relu(x, slope, learns=True),
    "Reciprocal": lambda x: a.power(x, -1.0),
    "Relu": lambda x: a.maximum(x, 0.0),
    "Round": activations.rint,
    "Sigmoid": a.sigmoid,
    "Sign": activations.sign,
    "Softplus": activations.softplus,
    "Softsign": lambda x: a.div(x, a.add(a.absolute(x), 1.0)),
    "Sqrt": lambda x: a.power(x, 0.5),
    "Sub": a.sub,
    "Tanh": a.tanh,
}
_ON_ANY_TYPE: dict[str, Callable[..., Tensor]] = {
    "And": a.mul,
    "Equal": a.equal,
    "Greater": a.greater,
    "GreaterOrEqual": lambda x, y: a.less_or_equal(y, x),
    "Less": a.less,
    "LessOrEqual": a.less_or_equal,
    "Not": lambda x: a.sub(1.0, x),
    "Or": a.maximum,
    "Where": a.where,
    "Xor": a.not_equal,
}


@rule(*_ON_FLOATS)
def on_floats(site: Site) -> Tensor:
    site.require("axis", None)
    return _ON_FLOATS[site.node.op_type](*site.inputs)


@rule(*_ON_ANY_TYPE, any_type=True)
def on_any_type(site: Site) -> Tensor:
    site.require("axis", None)
    return _ON_ANY_TYPE[site.node.op_type](*site.inputs)


@rule("Max", "Mean", "Min", "Sum")
def variadic(site: Site) -> Tensor:
    y: Tensor = functools.reduce({"Max": a.maximum, "Min": a.minimum}.get(site.node.op_type, a.add), site.inputs)
    return a.div(y, len(site.inputs)) if site.node.op_type == "Mean" else y


@rule("Identity", any_type=True)
def identity(site: Site) -> Tensor:
    return site.x


@rule("Dropout")
def dropout(site: Site) -> Tensor:
    if site.setting("training_mode"):
        raise Unspellable("has training_mode")
    return site.x


@rule("Cast", "CastLike", any_type=True)
def cast(site: Site) -> Tensor:
    source: Any = site.dtypes[0]
    target: Any = site.dtypes[1] if site.inputs[1:] else onnx.helper.tensor_dtype_to_np_dtype(site.get("to"))
    if target == np.bool_:
        return site.x if source == target else a.truth(site.x)
    if target in (np.float32, np.float64) or (target.kind in "iu" and np.can_cast(source, target)):
        return site.x
    # Indices and labels are far too small to wrap round.
    if target in (np.int32, np.int64):
        return site.x if source.kind in "iu" else activations.trunc(site.x)
    raise Unspellable(f"rounds to {target}")


@rule("Clip")
def clip(site: Site) -> Tensor:
    if not all(isinstance(x, np.ndarray | None) for x in site.inputs[1:]):
        low, high = (default if (x := site.input(n)) is None else x for n, default in ((1, -math.inf), (2, math.inf)))
        return a.minimum(a.maximum(site.x, low), high)
    low, high = (
        np.asarray(site.setting(name, default)).item() for name, default in (("min", -math.inf), ("max", math.inf))
    )
    return a.clip(site.x, low=-math.inf if low <= -_MAX_FLOAT else low, high=math.inf if high >= _MAX_FLOAT else high)


@rule("LeakyRelu")
def leaky_relu(site: Site) -> Tensor:
    return a.leaky_relu(site.x, site.get("alpha"))


@rule("HardSigmoid")
def hard_sigmoid(site: Site) -> Tensor:
    return activations.hard_sigmoid(site.x, site.get("alpha"), site.get("beta"))


@rule("Swish")
def swish(site: Site) -> Tensor:
    return a.mul(site.x, a.sigmoid(a.mul(site.x, site.get("alpha"))))


@rule("Elu", "Selu")
def elu(site: Site) -> Tensor:
    return a.mul(activations.elu(site.x, site.get("alpha")), site.get("gamma", 1.0))


@rule("Celu")
def celu(site: Site) -> Tensor:
    if site.get("alpha") <= 0:
        raise Unspellable("has an alpha that is not positive")
    return a.mul(activations.elu(a.div(site.x, site.get("alpha")), 1), site.get("alpha"))


@rule("ThresholdedRelu")
def thresholded_relu(site: Site) -> Tensor:
    return a.mul(site.x, a.greater(site.x, site.get("alpha")))


@rule("Gelu")
def gelu(site: Site) -> Tensor:
    site.require("approximate", "tanh")
    # (1 + tanh(z)) / 2 is the sigmoid of 2z.
    x, gain = site.x, 2 * math.sqrt(2 / math.pi)
    return a.mul(x, a.sigmoid(a.mul(x, a.add(a.mul(a.power(x, 2.0), gain * 0.044715), gain))))
