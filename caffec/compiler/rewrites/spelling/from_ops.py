"""Spells a layer by its ops, so that one from any fork or plugin needs no rule of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from caffec.compiler.rewrites.spelling import activations, arithmetic, indexing, reductions, resizing, views, windows
from caffec.compiler.rewrites.spelling.refusals import Unspellable
from caffec.compiler.rewrites.spelling.views import Tensor
from caffec.ir import opset, vision
from caffec.ir.formula import Formula
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.types import REAL_TYPES, Array

# Gives the results of an op on constants.
Evaluate = Callable[[opset.Op, list[Array]], list[Array]]

_PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    "neg": lambda x: arithmetic.mul(x, -1.0),
    "abs": arithmetic.absolute,
    "exp": arithmetic.exp,
    "log": arithmetic.log,
    "sqrt": lambda x: arithmetic.power(x, 0.5),
    "tanh": arithmetic.tanh,
    "floor": activations.floor,
    "trunc": activations.trunc,
    "add": arithmetic.add,
    "sub": arithmetic.sub,
    "mul": arithmetic.mul,
    "div": arithmetic.div,
    "pow": arithmetic.power,
    "max": arithmetic.maximum,
    "min": arithmetic.minimum,
    "lt": arithmetic.less,
    "le": arithmetic.less_or_equal,
    "eq": arithmetic.equal,
    "ne": arithmetic.not_equal,
    "where": lambda condition, a, b: arithmetic.where(arithmetic.truth(condition), a, b),
}


def spell_ops(graph: Graph, leaves: Mapping[Value, Tensor], evaluate: Evaluate) -> dict[Value, Tensor]:
    """Every value of a graph that has no dead nodes."""
    known = dict(leaves)
    for node in graph.nodes:
        operands = [known[value] for value in node.inputs]
        arrays = [x for x in operands if isinstance(x, np.ndarray)]
        is_constant = len(arrays) == len(operands) and not isinstance(node.op, opset.Broadcast)
        results: Sequence[Tensor] = evaluate(node.op, arrays) if is_constant else _spell(node, *operands)
        known.update(zip(node.outputs, results, strict=True))
    return known


def _spell(node: Node, x: Tensor, *others: Tensor) -> Sequence[Tensor]:
    shape, weights = node.outputs[0].shape, others[0] if others and isinstance(others[0], np.ndarray) else None
    match node.op:
        case opset.Reshape():
            return [views.reshape(x, shape)]
        case opset.Transpose(axes):
            return [views.transpose(x, axes)]
        case opset.Broadcast(_, axes):
            return [views.broadcast(views.reshape(x, [n if a in axes else 1 for a, n in enumerate(shape)]), shape)]
        case opset.Slice(axis, start, size, step):
            return [indexing.take(x, axis, start + step * np.arange(size))]
        case opset.Concat(axis):
            return [indexing.concat([x, *others], axis)]
        case opset.Pad(widths):
            return [indexing.pad(x, widths)]
        case opset.Gather(axis) if weights is not None and (line := _only_along(weights, axis)) is not None:
            return [indexing.take(x, axis, line.clip(0, x.shape[axis] - 1))]
        case opset.Cast(dtype) if dtype in REAL_TYPES:
            return [x]
        case opset.Map(formula):
            return _apply(formula, [x, *others])
        case opset.Reduce(formula, fold, axes):
            reduce = reductions.total if fold == "sum" else reductions.largest
            return [views.reshape(reduce(y, axes), shape) for y in _apply(formula, [x, *others])]
        case opset.ArgMax(axis, last):
            return [reductions.arg_max(x, axis, last)]
        case opset.Softmax(axis):
            return [reductions.softmax(x, axis)]
        case opset.LRN(size, alpha, beta, k):
            return [reductions.lrn(x, size, alpha, beta, k)]
        case opset.Matmul():
            return [reductions.matmul(x, *others)]
        case opset.Conv(window, groups) if weights is not None:
            return [windows.convolve(x, weights, None, window, groups, shape[2:])]
        case opset.ConvDataGrad(window, groups) if weights is not None:
            return [windows.deconvolve(x, weights, None, window, groups, shape[2:])]
        case opset.MaxPool(window, size, False):
            return [windows.pool(x, window, size)]
        case opset.AvePool(window, size):
            first, last = np.negative(window.pad).tolist(), np.add(x.shape[2:], window.pad).tolist()
            return [windows.pool(x, window, size, windows.window_lengths(window, size, first, last))]
        case vision.Resize():
            return [resizing.resize(x, {axis: resizing.aligned_matrix(x.shape[axis], shape[axis]) for axis in (2, 3)})]
    raise Unspellable(f"uses the op {node.op.name}")


def _only_along(indices: Array, axis: int) -> Array | None:
    """Their one line, if they vary along no other axis."""
    lines = np.moveaxis(indices, axis, -1).reshape(-1, indices.shape[axis])
    return np.asarray(lines[0]) if (lines == lines[0]).all() else None


def _apply(formula: Formula, operands: list[Any]) -> list[Tensor]:
    constants: Sequence[Any] = formula.constants
    return formula.evaluate(operands, constants, lambda name, args: _PRIMITIVES[name](*args))
