"""Scalar primitives and casts in ONNX, with the activations that engines look for put back together."""

import math

import numpy as np

from caffec.export.onnx.tensors import BOOL, FLOAT, Tensor, cast, floats, node
from caffec.ir.types import INDEX_TYPES, INTEGER_RANGES, PRECISIONS, Array

_COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
# The exponents of the least and the greatest normal number of each 16-bit float.
_EXPONENTS = {"bfloat16": (-126, 127), "float16": (-14, 15)}


def primitive(name: str, args: list[Tensor]) -> Tensor:
    if name in _COMPARISONS:
        return cast(node(_COMPARISONS[name], *args), FLOAT)
    match name, args:
        case "ne", _:
            return cast(node("Not", node("Equal", *args)), FLOAT)
        case "trunc", [x]:
            return node("Sign", x) * node("Floor", node("Abs", x))
        case "where", [condition, a, b]:
            return _where(condition, a, b)
        case "max", [Tensor("Min", [x, high]), low] if low.scalar is not None and _at_least(high, low.scalar):
            return node("Clip", x, low, high)
        case "max", [x, Tensor(scalar=0)]:
            return node("Relu", x)
        case "min", [Tensor("Relu", [x]), high] if _at_least(high, 0):
            return node("Clip", x, 0, high)
        case "add", [Tensor("Relu", [x]), Tensor("Mul", [Tensor("Min", [y, Tensor(scalar=0)]), slope])] if y is x:
            if slope.array is not None:
                return _leaky(x, slope, slope.array)
        case "div", [Tensor(scalar=1), Tensor("Add", [Tensor("Exp", [Tensor("Neg", [x])]), Tensor(scalar=1)])]:
            return node("Sigmoid", x)
    return node(name.capitalize(), *args)


def convert(x: Tensor, dtype: str) -> Tensor:
    """What a Cast makes of `x`, in float32. ONNX's own Cast does not saturate, and OpenCV 4's changes nothing."""
    if dtype in _EXPONENTS:
        return _rounded(x, PRECISIONS[dtype], *_EXPONENTS[dtype])
    if dtype not in INTEGER_RANGES or (x.indices_of and dtype in INDEX_TYPES):
        return x
    least, greatest = INTEGER_RANGES[dtype]
    number = node("Where", node("Equal", x, x), x, 0)
    return primitive("trunc", [node("Clip", number, float(least), float(greatest))])


def _rounded(x: Tensor, precision: int, min_exponent: int, max_exponent: int) -> Tensor:
    """To the nearest number of a narrower floating-point type, with ties to even."""
    magnitude, dropped = node("Abs", x), PRECISIONS["float32"] - precision
    # Veltkamp's splitting, on large numbers scaled so that it cannot overflow.
    scale = node("Where", node("Less", magnitude, 1), floats(1), floats(2.0**-32))
    scaled = x * scale
    spread = scaled * (2.0**dropped + 1)
    normal = (spread - (spread - scaled)) / scale
    least = 2.0**min_exponent
    subnormal = node("Round", x / least * 2.0 ** (precision - 1)) * 2.0 ** (1 - precision) * least
    finite = node("Where", node("Less", magnitude, least), subnormal, normal)
    return node("Where", node("Less", magnitude, (2 - 2.0**-precision) * 2.0**max_exponent), finite, x * math.inf)


def _at_least(x: Tensor, bound: float) -> bool:
    return x.scalar is not None and x.scalar >= bound


def _leaky(x: Tensor, slope: Tensor, slopes: Array) -> Tensor:
    uniform = np.all(slopes == slopes.flat[0])
    return node("LeakyRelu", x, alpha=float(slopes.flat[0])) if uniform else node("PRelu", x, slope)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    match condition, b:
        case Tensor("Cast", [Tensor("Less", [lower, higher])]), _ if (lower, higher) == (b, a):
            return node("Max", a, b)
        case Tensor("Cast", [Tensor("Less", [Tensor(scalar=0), x])]), Tensor("Mul", [y, slope]) if x is a:
            if y is x and slope.array is not None:
                return _leaky(x, slope, slope.array)
    match condition:
        case Tensor("Cast", [Tensor("Less" | "LessOrEqual" | "Equal" | "Not") as truth]):
            return node("Where", truth, a, b)
    return node("Where", cast(condition, BOOL), a, b)
