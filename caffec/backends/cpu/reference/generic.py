"""Formulas, indexing, random numbers and the matrix product."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caffec.backends.cpu.reference.engine import reference
from caffec.ir import opset, random
from caffec.ir.formula import Formula
from caffec.ir.types import Array

_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "floor": np.floor,
    "trunc": np.trunc,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "max": lambda a, b: np.where(a < b, b, a),
    "min": lambda a, b: np.where(b < a, b, a),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
}


def evaluate(formula: Formula, operands: Sequence[Array]) -> list[Array]:
    dtype = operands[0].dtype
    constants = [np.asarray(number, dtype) for number in formula.constants]
    return formula.evaluate(operands, constants, lambda name, args: np.asarray(_PRIMITIVES[name](*args), dtype))


@reference.kernel(opset.Map)
def map_(op: opset.Map, *operands: Array) -> list[Array]:
    return evaluate(op.formula, operands)


@reference.kernel(opset.Reduce)
def reduce(op: opset.Reduce, *operands: Array) -> list[Array]:
    results = evaluate(op.formula, operands)
    if op.fold == "max":
        return [result.max(op.axes) for result in results]
    return [result.sum(op.axes, np.float64) for result in results]


def _clamped(indices: Array, size: int) -> Array:
    return indices.clip(0, size - 1).astype(np.intp)


@reference.kernel(opset.Gather)
def gather(op: opset.Gather, x: Array, indices: Array) -> Array:
    return np.take_along_axis(x, _clamped(indices, x.shape[op.axis]), op.axis)


@reference.kernel(opset.Scatter)
def scatter(op: opset.Scatter, values: Array, indices: Array) -> Array:
    result = np.zeros(op.infer([values.shape, indices.shape])[0], values.dtype)
    places: list[Array] = list(np.indices(values.shape, sparse=True))
    places[op.axis] = _clamped(indices, op.size)
    np.add.at(result, tuple(places), values)
    return result


@reference.kernel(opset.ArgMax)
def arg_max(op: opset.ArgMax, x: Array) -> Array:
    if op.last:
        return np.asarray(x.shape[op.axis] - 1 - np.flip(x, op.axis).argmax(op.axis, keepdims=True))
    return np.asarray(x.argmax(op.axis, keepdims=True))


@reference.kernel(opset.TopK)
def top_k(op: opset.TopK, x: Array) -> Array:
    largest_first = np.flip(np.argsort(x, op.axis, kind="stable"), op.axis)
    return largest_first.take(range(op.k), op.axis)


@reference.kernel(opset.Uniform)
def uniform(op: opset.Uniform, key: Array) -> Array:
    return random.uniform(key, op.salt, op.shape)


@reference.kernel(opset.Matmul)
def matmul(op: opset.Matmul, a: Array, b: Array) -> Array:
    return np.asarray(a @ b)
