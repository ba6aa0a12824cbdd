"""A loop over time steps, and the function that makes one from a body written in ordinary arithmetic."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from caffec.diagnostics import InternalError
from caffec.ir.formula import Formula, FormulaBuilder
from caffec.ir.graph import Graph, Value
from caffec.ir.opset import Map, Op
from caffec.ir.types import Shape

T = TypeVar("T")

# From the product's blocks, the states and a time step of each sequence, to the new states and what to give out.
Body = Callable[[list[Value], list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]

# It keeps offsets among the states of a block of streams within 32 bits.
_MAX_STATES = 64


@dataclass(frozen=True)
class Scan(Op):
    """(weights, *initial states, *sequences) to (*final states, *sequences).

    A state is (1, streams, size) and a sequence (steps, streams, size). At each time step the first `fed` states, side
    by side, are multiplied by the weights, which gives `blocks` blocks of `size` columns. The body then maps those
    blocks, the states and that time step of each sequence to the new states and that time step of each result.
    """

    body: Formula
    blocks: int
    fed: int
    states: int
    # Whether the last time step comes first.
    reverse: bool

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(self.blocks > 0 and 0 < self.fed <= self.states <= _MAX_STATES, shapes)
        weights, states, sequences = self.split(shapes)
        self.require(bool(sequences) and len(sequences[0]) == 3, shapes)
        steps, streams, size = sequence = sequences[0]
        self.require(steps > 0 and size > 0 and self.fits_weights(weights, size), shapes)
        self.require(all(each == (1, streams, size) for each in states), shapes)
        self.require(all(each == sequence for each in sequences), shapes)
        self.require(self.body.is_valid(self.blocks + len(shapes) - 1), shapes)
        self.require(len(self.body.results) >= self.states, shapes)
        return [*states, *[sequence] * (len(self.body.results) - self.states)]

    def fits_weights(self, shape: Shape, size: int) -> bool:
        return shape == (self.fed * size, self.blocks * size)

    def flops(self, shapes: list[Shape]) -> int:
        product = 2 * self.blocks * self.fed * shapes[-1][2]
        return (product + len(self.body.primitives)) * math.prod(shapes[-1])

    def split(self, inputs: Sequence[T]) -> tuple[T, Sequence[T], Sequence[T]]:
        """The weights, the initial states and the sequences."""
        return inputs[0], inputs[1 : 1 + self.states], inputs[1 + self.states :]

    def times(self, steps: int) -> range:
        """The time steps in the order in which they run."""
        return range(steps)[:: -1 if self.reverse else 1]

    def keeping(self, positions: Sequence[int]) -> Self:
        """With only these results, which must start with all the final states."""
        results = tuple(self.body.results[position] for position in positions)
        return dataclasses.replace(self, body=dataclasses.replace(self.body, results=results))


def scan(
    body: Body, weights: Value, states: Sequence[Value], sequences: Sequence[Value], reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """The final states and the sequences of a `Scan`. `body` is called once, on scalars, and must be elementwise."""
    fed, blocks = (int(length // states[0].shape[2]) for length in weights.shape)
    inner = Graph(weights.graph.dtype)
    groups = [[inner.value(()) for _ in range(count)] for count in (blocks, len(states), len(sequences))]
    new_states, given = body(*groups)
    formula = _formula(inner, [value for group in groups for value in group], [*new_states, *given])
    results = weights.graph.add(Scan(formula, blocks, fed, len(states), reverse), weights, *states, *sequences)
    return results[: len(states)], results[len(states) :]


def _formula(graph: Graph, operands: Sequence[Value], results: Sequence[Value]) -> Formula:
    builder: FormulaBuilder[Value] = FormulaBuilder()
    terms = {value: builder.operand(value) for value in operands}
    for node in graph.nodes:
        if not isinstance(node.op, Map):
            raise InternalError(f"{node.op} is in the body of a scan")
        made = builder.inline(node.op.formula, [terms[value] for value in node.inputs])
        terms.update(zip(node.outputs, made, strict=True))
    return builder.finish([terms[value] for value in results])[0]
