"""A finished program, as plain records: what to run, in which order of axes, on which engine.

It holds no stride, offset or table, and where it suits many sizes it holds symbols in their place. `specialise` works
all those out.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from caffec.ir.graph import Graph, IndexCheck, Member, Port, Role
from caffec.ir.layout import Order
from caffec.ir.opset import Op
from caffec.ir.sizes import SizeRule, Symbol, symbolic, template
from caffec.ir.types import Array, Shape
from caffec.ir.unit import NamedShapes, Recorded, Unit

Template = Callable[[Callable[[Symbol], Any]], Any]

# No size or setting is larger. It keeps the products that binders form within 64 bits.
MAX_INTEGER = 2**32


class IntegerSymbol(Symbol):
    """A symbol that a file has where an integer belongs. Whether it is one shows only once it has a value."""


T = TypeVar("T")


class Argument(NamedTuple):
    port: Port
    shape: Shape
    dtype: str
    order: Order


class Instruction(NamedTuple):
    op: Op
    tail: tuple[Member, ...]
    # Values are numbered: first the arguments, then each instruction's results.
    inputs: tuple[int, ...]
    # Of each result.
    orders: tuple[Order, ...]
    engine: str
    role: Role


@dataclass(frozen=True, eq=False)
class Function:
    arguments: tuple[Argument, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[tuple[Port, int], ...]

    @classmethod
    def of(cls, graph: Graph, is_traced: bool) -> "Function":
        """From a graph whose layouts are assigned."""

        def plain(thing: T) -> T:
            return symbolic(thing) if is_traced else thing

        values = [*graph.inputs.values(), *(value for node in graph.nodes for value in node.outputs)]
        numbers = {value: number for number, value in enumerate(values)}
        arguments = [Argument(port, plain(x.shape), x.dtype, x.layout.order) for port, x in graph.inputs.items()]
        instructions = [
            Instruction(
                *plain((node.op, node.tail)),
                tuple(numbers[value] for value in node.inputs),
                tuple(value.layout.order for value in node.outputs),
                node.engine,
                node.role,
            )
            for node in graph.nodes
        ]
        return cls(
            tuple(arguments), tuple(instructions), tuple((port, numbers[x]) for port, x in graph.outputs.items())
        )

    def resolved(self, resolve: Callable[[Symbol], Any]) -> "Function":
        """With a number for each symbol."""
        arguments, instructions = list(self.arguments), list(self.instructions)
        shapes, ops = self._templates
        for place, fill in shapes:
            arguments[place] = arguments[place]._replace(shape=fill(resolve))
        for place, fill in ops:
            instructions[place] = Instruction._make(fill(resolve) + instructions[place][2:])
        return Function(tuple(arguments), tuple(instructions), self.results)

    @functools.cached_property
    def _templates(self) -> list[list[tuple[int, Template]]]:
        """The arguments' shapes and the instructions' ops that hold symbols, each with its position."""
        parts = [each.shape for each in self.arguments], [(each.op, each.tail) for each in self.instructions]
        return [[(place, fill) for place, x in enumerate(each) if (fill := template(x, Symbol))] for each in parts]


class Shapes(NamedTuple):
    """What a program has found out about the net's blobs."""

    # Every blob that it reads or writes, as it is at the end.
    blobs: NamedShapes = ()
    # For each layer that it puts on the tape.
    recorded: tuple[Recorded, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    dtype: str
    sizes: SizeRule
    main: Function
    # Computes the DERIVED arguments of `main`, for any size. It runs again only when weights have changed.
    prepare: Function
    constants: dict[Port, Array]
    checks: tuple[tuple[Port, IndexCheck], ...]
    shapes: Shapes
    # Whether a result may take over the memory of an operand that dies with it.
    reuses_operands: bool
    # Whether it may hold symbols. Looking for them is a tenth of compiling.
    is_traced: bool = True

    @functools.cached_property
    def facts(self) -> Template | None:
        return template((self.checks, self.shapes), Symbol)


class StoredProgram(NamedTuple):
    """A program, and the `Unit.structure` that it is for."""

    structure: Unit
    program: Program
