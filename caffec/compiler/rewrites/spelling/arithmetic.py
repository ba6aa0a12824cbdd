"""Elementwise work, which broadcasts as NumPy's does. Operands are tensors or numbers, and a truth is 1 or 0."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from caffec.compiler.rewrites.spelling import basic
from caffec.compiler.rewrites.spelling.draft import Blob, unary
from caffec.compiler.rewrites.spelling.refusals import Unspellable, first_of
from caffec.compiler.rewrites.spelling.views import (
    Tensor,
    View,
    broadcast,
    compact,
    draft_of,
    reshape,
    stored,
    stored_order,
    transpose,
    with_rank,
)
from caffec.ir.types import Array, Shape

Operand = Tensor | float

_MAX_FLOAT = float(np.finfo(np.float32).max)


class Elementwise(Protocol):
    def __call__(self, *operands: Operand, **settings: Any) -> Tensor: ...


def elementwise(on_constants: Callable[..., Any]) -> Callable[[Callable[..., Any]], Elementwise]:
    """The function gets tensors of one rank, not all constants, without their repeats and transpositions.

    A constant that is one number comes as a float.
    """

    def decorate(function: Callable[..., Any]) -> Elementwise:
        @functools.wraps(function)
        def apply(*operands: Operand, **settings: Any) -> Tensor:
            tensors = [x if isinstance(x, Blob | View) else np.asarray(x) for x in operands]
            if all(isinstance(x, np.ndarray) for x in tensors):
                with np.errstate(all="ignore"):
                    return np.asarray(on_constants(*(np.asarray(x, np.float64) for x in tensors)), np.float64)
            shape = np.broadcast_shapes(*(x.shape for x in tensors))
            tensors, restore = _untransposed([compact(with_rank(x, len(shape))) for x in tensors])
            keeps_arrays = settings.get("learns")
            given = [x if keeps_arrays or not isinstance(x, np.ndarray) else _simplest(x) for x in tensors]
            return broadcast(restore(function(*given, **settings)), shape)

        return apply

    return decorate


def _untransposed(tensors: list[Tensor]) -> tuple[list[Tensor], Callable[[Tensor], Tensor]]:
    for x in tensors:
        if isinstance(x, View) and x.is_permuted:
            order, restore = stored_order(x)
            moved = [transpose(each, order) for each in tensors]
            if not any(isinstance(each, View) and each.is_permuted for each in moved):
                return moved, restore
    return tensors, lambda y: y


def _simplest(array: Array) -> Array | float:
    array = array.astype(np.float64)
    for axis in range(array.ndim):
        if (array == array.take([0], axis)).all():
            array = array.take([0], axis)
    return float(array.item()) if array.size == 1 else array


def _noting(y: Tensor, *recipe: Any) -> Tensor:
    if isinstance(y, Blob) and not any(y is x for x in recipe):
        y.recipe = recipe
    return y


def _unbounded(y: Blob) -> Blob:
    y.is_finite = False
    return y


def _power(x: Blob, exponent: float = 1, scale: float = 1, shift: float = 0) -> Blob:
    """(scale * x + shift) ** exponent."""
    match x.recipe:
        # Scaling a shift would spoil an exact cancellation.
        case ("affine", inner, a, b) if math.isfinite(a * scale + b) and (b == 0 or (abs(scale), shift) == (1, 0)):
            x, scale, shift = inner, scale * a, scale * b + shift
    fields = {"power": (exponent, 1), "scale": (scale, 1), "shift": (shift, 0)}
    settings = {name: number for name, (number, default) in fields.items() if number != default}
    if not settings:
        return x
    if exponent != 1:
        y = unary("Power", x, power_param=settings)
        return y if exponent in (2, 3) else _unbounded(y)

    def by_channel() -> Blob:
        if x.ndim < 2:
            raise Unspellable("needs a layer of type Power")
        return _scale_and_shift(x, np.full(x.shape[1], scale), np.full(x.shape[1], shift), {})

    y = first_of(lambda: unary("Power", x, power_param=settings), by_channel)
    y.recipe, y.is_finite = ("affine", x, scale, shift), x.is_finite and math.isfinite(scale + shift)
    return y


def _scale_and_shift(x: Blob, factors: Array, shifts: Array, axes: Mapping[str, int]) -> Blob:
    """For a toolchain that lacks the plainer layer. Without `axes` they lie along the channels."""

    def by_scale() -> Blob:
        return unary("Scale", x, None, factors, shifts, scale_param={"bias_term": True, **axes})

    def by_convolution() -> Blob:
        images = x if x.ndim == 4 else basic.around(x, 2, x.ndim)
        y = basic.convolution(images, factors.reshape(-1, 1, 1, 1), basic.POINTWISE, len(factors), shifts)
        return basic.reshape(y, x.shape)

    return by_scale() if axes else first_of(by_scale, by_convolution)


def full_like(x: Tensor, number: float) -> Blob:
    """It follows the batch size of `x`, as a stored constant would not."""
    y = _power(stored(x), scale=0, shift=number)
    y.is_finite = math.isfinite(number)
    return y


def _span(small: Shape, shape: Shape, with_batch: bool) -> range:
    """The shortest run of axes outside which `small` has only ones."""
    axes = [axis for axis, size in enumerate(small) if size > 1 or (with_batch and not axis and size == shape[0])]
    return range(axes[0], axes[-1] + 1) if axes else range(0)


def _along(x: Tensor, shape: Shape, span: range) -> Tensor:
    filled = broadcast(x, tuple(size if axis in span else 1 for axis, size in enumerate(shape)))
    return reshape(filled, shape[span.start : span.stop])


def _eltwise(operation: str, operands: Sequence[Tensor], **more: Any) -> Blob:
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    bottoms = [stored(broadcast(x, shape)) for x in operands]
    return bottoms[0].draft.add("Eltwise", bottoms, [shape], eltwise_param={"operation": operation, **more})[0]


def _combine(layer_type: str, a: Tensor, b: Tensor, learns: bool = False) -> Blob:
    """The product by Scale, or the sum by Bias."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    if isinstance(a, np.ndarray) or (not isinstance(b, np.ndarray) and a.shape != shape == b.shape):
        a, b = b, a
    x, block, scales = stored(broadcast(a, shape)), f"{layer_type.lower()}_param", layer_type == "Scale"
    span = _span(b.shape, shape, with_batch=not isinstance(b, np.ndarray))
    if isinstance(b, np.ndarray):
        array = np.asarray(_along(b, shape, span))
        axes = {} if span == range(1, 2) else {"axis": span.start, "num_axes": len(span)}
        pair = (array, np.zeros_like(array)) if scales else (np.ones_like(array), array)
        return first_of(
            lambda: unary(layer_type, x, None, array, learns=learns, **{block: axes or None}),
            lambda: _scale_and_shift(x, *pair, axes),
        )

    def by_layer() -> Blob:
        bottoms = [x, stored(_along(b, shape, span))]
        return x.draft.add(layer_type, bottoms, [shape], **{block: {"axis": span.start}})[0]  # type: ignore[arg-type]

    def by_eltwise() -> Blob:
        return _eltwise("PROD" if scales else "SUM", [x, b])

    is_whole = math.prod(shape[span.start : span.stop]) == math.prod(shape)
    return first_of(by_eltwise, by_layer) if is_whole else first_of(by_layer, by_eltwise)


def _number_last(a: Any, b: Any) -> tuple[Any, Any]:
    return (b, a) if isinstance(a, float | np.ndarray) else (a, b)


def _recipe(x: Any) -> tuple[Any, ...]:
    return x.recipe if isinstance(x, Blob) else ()


@elementwise(np.add)
def add(a: Any, b: Any, learns: bool = False) -> Tensor:
    a, b = _number_last(a, b)
    if isinstance(b, float):
        return _power(stored(a), shift=b)
    match _recipe(a), _recipe(b):
        case ("clip", x, 0, math.inf), ("times", Blob(recipe=("clip", y, low, 0)), slope) if (
            y is x and low < -_MAX_FLOAT
        ):
            return leaky_relu(x, slope, learns=True)
    return _combine("Bias", a, b, learns)


@elementwise(np.multiply)
def mul(a: Any, b: Any, learns: bool = False) -> Tensor:
    a, b = _number_last(a, b)
    if isinstance(b, float):
        return _power(stored(a), scale=b)
    if isinstance(b, np.ndarray):
        return _noting(_combine("Scale", a, b, learns), "times", a, b)
    for x, gate in ((a, b), (b, a)):
        if (layer_type := _gated(x, gate)) in draft_of(x).vocabulary:
            return unary(layer_type, x)
    if a is b and "Power" in draft_of(a).vocabulary:
        return _power(stored(a), 2)
    return _combine("Scale", a, b)


def _gated(x: Tensor, gate: Tensor) -> str:
    """The layer type that is their product, if any."""
    match _recipe(gate):
        case ("Sigmoid", y) if y is x:
            return "Swish"
        case ("TanH", Blob(recipe=("BNLL", y))) if y is x:
            return "Mish"
        case ("clip", Blob(recipe=("affine", y, slope, 0.5)), 0, 1) if y is x and abs(6 * slope - 1) < 1e-6:
            return "HardSwish"
    return ""


@elementwise(np.subtract)
def sub(a: Any, b: Any) -> Tensor:
    if isinstance(a, float):
        return _power(stored(b), scale=-1, shift=a)
    if isinstance(a, Blob | View) and isinstance(b, Blob | View) and a.shape == b.shape:
        return _eltwise("SUM", [a, b], coeff=[1, -1])
    return add(a, mul(b, -1.0))


@elementwise(np.divide)
def div(a: Any, b: Any) -> Tensor:
    match a, _recipe(b):
        case float(1), ("affine", Blob(recipe=("Exp", x)), 1, 1):
            return sigmoid(mul(x, -1.0))
    return mul(a, power(b, -1.0))


@elementwise(np.power)
def power(x: Any, exponent: Any) -> Tensor:
    if isinstance(x, float) and x > 0:
        return exp(mul(exponent, math.log(x)))
    if not isinstance(exponent, float):
        raise Unspellable("has an exponent that is not one constant")
    match _recipe(x):
        case ("sqrt", inner):
            return _power(inner, exponent / 2)
    y = _power(stored(x), exponent)
    return _noting(y, "sqrt", stored(x)) if exponent == 0.5 else y


def _no_constants(*_: Any) -> Array:
    raise Unspellable("works on a constant")


@elementwise(_no_constants)
def activate(x: Any, layer_type: str, **fields: Any) -> Tensor:
    """A layer that acts on each element alone."""
    x = stored(x)
    y = unary(layer_type, x, **fields)
    return _noting(_unbounded(y) if layer_type in ("Exp", "Log") else y, layer_type, x)


def exp(x: Operand) -> Tensor:
    return activate(x, layer_type="Exp")


def log(x: Operand) -> Tensor:
    return activate(x, layer_type="Log")


def sigmoid(x: Operand) -> Tensor:
    return activate(x, layer_type="Sigmoid")


def tanh(x: Operand) -> Tensor:
    return activate(x, layer_type="TanH")


@elementwise(np.abs)
def absolute(x: Any) -> Tensor:
    return first_of(lambda: activate(x, layer_type="AbsVal"), lambda: leaky_relu(x, -1.0))


@elementwise(lambda x, slope: np.where(x > 0, x, slope * x))
def leaky_relu(x: Any, slope: Any, learns: bool = False) -> Tensor:
    if isinstance(slope, float):
        return unary("ReLU", stored(x), relu_param={"negative_slope": slope} if slope else None)

    def by_arithmetic() -> Tensor:
        return sub(maximum(x, 0.0), mul(maximum(mul(x, -1.0), 0.0), slope, learns=learns))

    if isinstance(slope, np.ndarray) and x.ndim > 1 and slope.size == slope.shape[1] <= x.shape[1]:
        settings = {"channel_shared": True} if slope.size < x.shape[1] else None
        slopes = slope.reshape(() if settings else -1)
        return first_of(
            lambda: unary("PReLU", stored(x), None, slopes, learns=learns, prelu_param=settings), by_arithmetic
        )
    return by_arithmetic()


@elementwise(np.maximum)
def maximum(a: Any, b: Any) -> Tensor:
    a, b = _number_last(a, b)
    if isinstance(b, float):
        return clip(a, low=b)
    return _eltwise("MAX", [a, add(full_like(a, 0), b) if isinstance(b, np.ndarray) else b])


@elementwise(np.minimum)
def minimum(a: Any, b: Any) -> Tensor:
    a, b = _number_last(a, b)
    return clip(a, high=b) if isinstance(b, float) else mul(maximum(mul(a, -1.0), mul(b, -1.0)), -1.0)


@elementwise(_no_constants)
def clip(x: Any, low: float = -math.inf, high: float = math.inf) -> Tensor:
    x = stored(x)
    match x.recipe:
        case ("clip", inner, below, above) if max(low, below) <= min(high, above):
            x, low, high = inner, max(low, below), min(high, above)
    return _noting(_clip(x, low, high), "clip", x, low, high)


def _clip(x: Blob, low: float, high: float) -> Blob:
    vocabulary = x.draft.vocabulary
    if (low, high) == (0, 6) and "ReLU6" in vocabulary:
        return unary("ReLU6", x)
    if (low, high) == (0, 1) and x.recipe[:1] == ("affine",) and "HardSigmoid" in vocabulary:
        return unary("HardSigmoid", x.recipe[1], hardsigmoid_param={"alpha": x.recipe[2], "beta": x.recipe[3]})
    if -math.inf < low <= high < math.inf and "Clip" in vocabulary:
        return unary("Clip", x, clip_param={"min": low, "max": high})
    y = _at_least(x, low)
    match x.recipe:
        # Where the input has been rounded at about this magnitude already, the shorter way loses nothing more.
        case ("affine", _, _, shift) if high <= 2 * abs(shift) < math.inf and low == 0:
            return _power(_at_least(_power(y, scale=-1, shift=high), 0), scale=-1, shift=high)
    return y if high == math.inf else _power(_at_least(_power(y, scale=-1), -high), scale=-1)


def _at_least(x: Blob, bound: float) -> Blob:
    """A shifted ReLU would be shorter, but would round away small values. Eltwise gives the bound for a NaN."""
    if bound == -math.inf:
        return x
    return unary("ReLU", x) if bound == 0 else _eltwise("MAX", [x, full_like(x, bound)])


@elementwise(np.greater)
def greater(a: Any, b: Any) -> Tensor:
    if not isinstance(b, float):
        return greater(mul(b, -1.0), -a) if isinstance(a, float) else greater(sub(a, b), 0.0)
    # Caffe's Threshold aborts if it is asked for a gradient.
    y = unary("Threshold", stored(a), threshold_param={"threshold": b}, propagate_down=[False])
    y.is_finite = y.is_truth = True
    return _noting(y, "greater", stored(a), b)


def truth(x: Tensor) -> Tensor:
    return x if isinstance(x, Blob) and x.is_truth else not_equal(x, 0.0)


def less(a: Operand, b: Operand) -> Tensor:
    return greater(b, a)


def less_or_equal(a: Operand, b: Operand) -> Tensor:
    return sub(1.0, greater(a, b))


def not_equal(a: Operand, b: Operand) -> Tensor:
    return add(greater(a, b), greater(b, a))


def equal(a: Operand, b: Operand) -> Tensor:
    return sub(1.0, not_equal(a, b))


@elementwise(np.where)
def where(chosen: Any, a: Any, b: Any) -> Tensor:
    match _recipe(chosen), _recipe(b):
        case ("greater", x, 0), ("affine", y, slope, 0) if x is a is y:
            return leaky_relu(x, float(slope))
    return add(_masked(chosen, a), _masked(sub(1.0, chosen), b))


def _masked(mask: Operand, x: Any) -> Tensor:
    """`x` where the mask is 1, and elsewhere 0. A plain product would turn an infinity into NaN there."""
    if isinstance(x, float) and math.isinf(x):
        return mul(sub(power(sub(1.0, mask), -1.0), 1.0), math.copysign(1, x))
    if isinstance(x, float | np.ndarray):
        if not np.isfinite(x).all():
            raise Unspellable("chooses among constants that are not finite")
    elif not stored(x).is_finite:
        x = _power(_at_least(_power(_at_least(stored(x), -_MAX_FLOAT), scale=-1), -_MAX_FLOAT), scale=-1)
    return mul(mask, x)
