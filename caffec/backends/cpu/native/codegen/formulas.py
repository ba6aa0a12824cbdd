"""Renders formulas as vector code, with float32 exp, log and tanh that are good to a few units in the last place."""

import functools
import math
from collections.abc import Callable, Sequence

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import I32, Val, maximum, minimum, select
from caffec.ir.formula import Formula

# The high part has few bits, so that its product with an exponent is exact.
_LN2_HIGH = 45426 / 2**16
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding it rounds a float32 to a whole number, which is then the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_SQRT_HALF_BITS = 0x3F3504F3


def render(k: Emitter, formula: Formula, operands: Sequence[Val], constants: Sequence[Val]) -> list[Val]:
    # Products and sums are never contracted, so that a value computed in two kernels is the same in both.
    return formula.evaluate(operands, constants, functools.partial(apply, k))


def apply(k: Emitter, primitive: str, args: list[Val]) -> Val:
    if primitive in _OPERATORS:
        return _OPERATORS[primitive](*args)
    if primitive in _COMPARISONS:
        return select(_COMPARISONS[primitive](*args), k.filled(1), 0)
    if primitive in _FLOAT32_FUNCTIONS and k.itemsize == 4:
        return _FLOAT32_FUNCTIONS[primitive](k, *args)
    return k.math("fabs" if primitive == "abs" else primitive, *args)


def _polynomial(k: Emitter, x: Val, coefficients: Sequence[float]) -> Val:
    total = k.filled(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, coefficient)
    return total


def _exp(k: Emitter, x: Val) -> Val:
    x = minimum(maximum(x, -104), 89)
    rounded = k.fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    rest = k.fma(n, -_LN2_LOW, k.fma(n, -_LN2_HIGH, x))
    result = _polynomial(k, rest, [1 / math.factorial(power) for power in range(8)])
    # Scale by 2**n in two halves, each of which is a normal float.
    exponent = rounded.cast("bitcast", I32) - k.filled(_ROUNDER).cast("bitcast", I32)
    half = exponent >> 1
    for part in (half, exponent - half):
        result = result * ((part + 127) << 23).cast("bitcast", k.real)
    return result


def _log(k: Emitter, x: Val) -> Val:
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**23, x).cast("bitcast", I32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    mantissa = (bits - (exponent << 23)).cast("bitcast", k.real)
    s = (mantissa - 1) / (mantissa + 1)
    n = exponent.cast("sitofp", k.real) - select(subnormal, k.filled(23), 0)
    series = s * _polynomial(k, s * s, [2 / power for power in (1, 3, 5, 7, 9)])
    result = k.fma(n, _LN2_HIGH, k.fma(n, _LN2_LOW, series))
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def _tanh(k: Emitter, x: Val) -> Val:
    size = k.math("fabs", x)
    near_zero = x * _polynomial(k, x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    far = k.math("copysign", 1 - 2 / (_exp(k, size + size) + 1), x)
    return select(size < 0.35, near_zero, far)


_OPERATORS: dict[str, Callable[..., Val]] = {
    "neg": Val.__neg__,
    "add": Val.__add__,
    "sub": Val.__sub__,
    "mul": Val.__mul__,
    "div": Val.__truediv__,
    "max": maximum,
    "min": minimum,
    "where": lambda condition, a, b: select(condition.differs(0), a, b),
}
_COMPARISONS: dict[str, Callable[..., Val]] = {"lt": Val.__lt__, "le": Val.__le__, "eq": Val.equals, "ne": Val.differs}
_FLOAT32_FUNCTIONS: dict[str, Callable[..., Val]] = {"exp": _exp, "log": _log, "tanh": _tanh}
