"""What is an affine map per channel, how such maps compose, and how one folds into the weights before it.

It goes by ops alone, so any layer that only scales and shifts folds, whatever its type.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from caffec.compiler.net.expansion import ExpandedLayer
from caffec.ir.graph import Node, Value
from caffec.ir.opset import Broadcast, Conv, ConvDataGrad, Map, Matmul, Reshape, Transpose
from caffec.ir.types import Array, Shape

# The compiler's operands are values, since weights can change after compiling. An exporter's are numbers.
T = TypeVar("T", Value, Array)

AFFINE_PRIMITIVES = ("add", "sub", "mul")


@dataclass(frozen=True)
class Affine(Generic[T]):
    """x * scale + shift. None stands for 1 and for 0."""

    scale: T | None = None
    shift: T | None = None

    def then(self, primitive: str, operand: T) -> Affine[T]:
        if primitive == "mul":
            scale = operand if self.scale is None else self.scale * operand
            return Affine(scale, None if self.shift is None else self.shift * operand)
        term = operand if primitive == "add" else -operand
        return Affine(self.scale, term if self.shift is None else self.shift + term)


class AffineOp(NamedTuple):
    """`x + c`, `x - c` or `x * c`, where c is `operand` laid along `axes`."""

    primitive: str
    operand: Value
    axes: tuple[int, ...]


def affine_op(node: Node) -> AffineOp | None:
    """What a node does to its first input, if that varies and the second is an invariant broadcast."""
    if not isinstance(node.op, Map) or len(node.inputs) != 2:
        return None
    x, c = node.inputs
    primitives, source = node.op.formula.primitives, c.producer
    if len(primitives) != 1 or primitives[0] not in AFFINE_PRIMITIVES or x.invariant or not c.invariant:
        return None
    if source is None or not isinstance(source.op, Broadcast):
        return None
    return AffineOp(primitives[0], source.inputs[0], source.op.axes)


def affine_ops(layer: ExpandedLayer) -> list[AffineOp] | None:
    """Those that lead from a layer's one bottom to its one top, if that is all it does."""
    if len(layer.bottoms) != 1 or len(layer.tops) != 1 or layer.states:
        return None
    source, found = _peel(layer.tops[0])
    return found if found and source is layer.bottoms[0] else None


def _peel(value: Value) -> tuple[Value, list[AffineOp]]:
    """A value as an earlier one, and the affine ops since."""
    found: list[AffineOp] = []
    while value.producer and (each := affine_op(value.producer)):
        found.insert(0, each)
        value = value.producer.inputs[0]
    return value, found


def unreshaped(value: Value) -> Value:
    while value.producer and isinstance(value.producer.op, Reshape):
        value = value.producer.inputs[0]
    return value


class Filters(NamedTuple):
    """How weights are laid out. Outputs lie along axis 0, or if `transposed` along axis 1, by group."""

    transposed: bool
    groups: int = 1

    def scaled(self, weights: Array, factors: Array) -> Array:
        if not self.transposed:
            return np.asarray(weights * factors.reshape(-1, *[1] * (weights.ndim - 1)))
        grouped = weights.reshape(self.groups, -1, *weights.shape[1:])
        factors = factors.reshape(self.groups, 1, -1, *[1] * (weights.ndim - 2))
        return np.asarray(grouped * factors).reshape(weights.shape)


class Product(NamedTuple):
    """A layer that is one convolution or matrix product by its first param, and may add its second as a bias."""

    filters: Filters
    # Of the product's result: the items, and the channels of each.
    items: int
    channels: int

    @classmethod
    def of(cls, layer: ExpandedLayer, params: Sequence[Value]) -> Product | None:
        if len(layer.tops) != 1 or not params:
            return None
        result, after = _peel(unreshaped(layer.tops[0]))
        node = result.producer
        if node is None or not isinstance(node.op, Conv | ConvDataGrad | Matmul):
            return None
        weights = node.inputs[1]
        if not isinstance(node.op, Matmul):
            filters = Filters(isinstance(node.op, ConvDataGrad), node.op.groups)
        elif weights.producer and isinstance(weights.producer.op, Transpose):
            filters, weights = Filters(False), weights.producer.inputs[0]
        else:
            filters = Filters(True)
        if weights is not params[0] or after != [AffineOp("add", bias, (1,)) for bias in params[1:]] or params[2:]:
            return None
        return cls(filters, *result.shape[:2])

    def then(
        self, affine: Affine[Array], found: Sequence[AffineOp], shape: Shape, evaluate: Callable[[Value], Array]
    ) -> Affine[Array] | None:
        """`affine` and then these ops on the layer's top of this shape, if each works per channel and is finite."""
        for primitive, operand, axes in found:
            along = [(math.prod(shape[:axis]), shape[axis]) for axis in axes if shape[axis] != 1]
            numbers = evaluate(operand).ravel()
            if along not in ([], [(self.items, self.channels)]) or not np.isfinite(numbers).all():
                return None
            affine = affine.then(primitive, np.broadcast_to(numbers, self.channels))
        return affine
