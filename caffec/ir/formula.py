"""Scalar formulas: the one description of elementwise work, which every engine and exporter renders."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from caffec.ir.sizes import Size

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

# Name to number of arguments. All terms have one real type: a comparison gives 1 or 0, and `where` takes
# nonzero as true. `max` and `min` pass on a NaN in their first argument.
PRIMITIVES = {
    **dict.fromkeys(["neg", "abs", "exp", "log", "sqrt", "tanh", "floor", "trunc"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "pow", "max", "min", "lt", "le", "eq", "ne"], 2),
    "where": 3,
}


class Term(NamedTuple):
    """A primitive of earlier terms, or "operand" or "constant" with the number of one."""

    name: str
    args: tuple[int, ...]


@dataclass(frozen=True)
class Formula:
    """Straight-line code from scalar operands to scalar results."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]
    # Kept apart from the terms, and passed to kernels at run time: many of them depend on shapes.
    constants: tuple[float, ...] = ()

    def evaluate(self, operands: Sequence[T], constants: Sequence[T], apply: Callable[[str, list[T]], T]) -> list[T]:
        """Interpret the formula over any domain: arrays, LLVM values, text."""
        values: list[T] = []
        for name, args in self.terms:
            if name == "operand":
                values.append(operands[args[0]])
            elif name == "constant":
                values.append(constants[args[0]])
            else:
                values.append(apply(name, [values[arg] for arg in args]))
        return [values[result] for result in self.results]

    def is_valid(self, operands: int) -> bool:
        counts = {"operand": operands, "constant": len(self.constants)}
        for position, (name, args) in enumerate(self.terms):
            arity, limit = (1, counts[name]) if name in counts else (PRIMITIVES.get(name), position)
            if len(args) != arity or not all(0 <= arg < limit for arg in args):
                return False
        return bool(self.results) and all(0 <= result < len(self.terms) for result in self.results)

    def code(self) -> Formula:
        """This formula with its constants zeroed. Formulas with equal code share a kernel."""
        return Formula(self.terms, self.results, (0.0,) * len(self.constants))

    @property
    def primitives(self) -> list[str]:
        return [term.name for term in self.terms if term.name in PRIMITIVES]


IDENTITY = Formula((Term("operand", (0,)),), (0,))


class FormulaBuilder(Generic[K]):
    """Builds a formula whose operands are identified by keys of any kind."""

    def __init__(self) -> None:
        self._terms: list[Term] = []
        self._constants: list[float] = []
        self._operands: dict[K, int] = {}

    def operand(self, key: K) -> int:
        if key not in self._operands:
            self._operands[key] = self.apply("operand", [len(self._operands)])
        return self._operands[key]

    def constant(self, number: float) -> int:
        self._constants.append(number if isinstance(number, Size) else float(number))
        return self.apply("constant", [len(self._constants) - 1])

    def apply(self, name: str, args: Sequence[int]) -> int:
        self._terms.append(Term(name, tuple(args)))
        return len(self._terms) - 1

    def inline(self, formula: Formula, args: Sequence[int]) -> list[int]:
        return formula.evaluate(args, [self.constant(number) for number in formula.constants], self.apply)

    def finish(self, results: Sequence[int]) -> tuple[Formula, list[K]]:
        return Formula(tuple(self._terms), tuple(results), tuple(self._constants)), list(self._operands)
