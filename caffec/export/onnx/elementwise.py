"""Scalar primitives in ONNX, with the activations that engines look for put back together."""

import numpy as np

from caffec.export.onnx.tensors import BOOL, FLOAT, Tensor, cast, node

_COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}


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
        case "div", [Tensor(scalar=1), Tensor("Add", [Tensor("Exp", [Tensor("Neg", [x])]), Tensor(scalar=1)])]:
            return node("Sigmoid", x)
    return node(name.capitalize(), *args)


def _at_least(x: Tensor, bound: float) -> bool:
    return x.scalar is not None and x.scalar >= bound


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    match condition, b:
        case Tensor("Cast", [Tensor("Less", [lower, higher])]), _ if (lower, higher) == (b, a):
            return node("Max", a, b)
        case Tensor("Cast", [Tensor("Less", [Tensor(scalar=0), x])]), Tensor("Mul", [y, slope]) if x is a:
            if y is x and slope.array is not None:
                uniform = np.all(slope.array == slope.array.flat[0])
                return node("LeakyRelu", x, alpha=float(slope.array.flat[0])) if uniform else node("PRelu", x, slope)
    match condition:
        case Tensor("Cast", [Tensor("Less" | "LessOrEqual" | "Equal" | "Not") as truth]):
            return node("Where", truth, a, b)
    return node("Where", cast(condition, BOOL), a, b)
