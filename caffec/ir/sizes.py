"""Sizes that are not yet fixed, so that one program serves many input shapes.

Layers and passes do ordinary arithmetic on shapes. When an input's size is a `Size`, that arithmetic is recorded, and
each comparison becomes a guard. Wherever the guards hold, compiling again would take the same turns, so the program is
right once its sizes have been worked out anew. Whatever needs the plain number pins it, with a guard of equality.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

T = TypeVar("T")
Number = int | float

_ARITHMETIC: dict[str, Callable[[Any, Any], Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "truediv": operator.truediv,
    "pow": math.pow,
    "min": min,
    "ceil": lambda number, _: math.ceil(number),
}
_RELATIONS: dict[str, Callable[[Any, Any], bool]] = {"lt": operator.lt, "le": operator.le, "eq": operator.eq}
# Beyond any count of elements or cost. It keeps the numbers of a damaged plan from growing without end.
_MAX_MAGNITUDE = 1e200


class SizeTerm(NamedTuple):
    """Arithmetic on the earlier terms `a` and `b`; or the "constant" `a`; or "input" number `a`."""

    name: str
    a: int | float
    b: int = 0


class Guard(NamedTuple):
    relation: str
    a: int
    b: int
    holds: bool


@dataclass(frozen=True)
class Symbol:
    """In a finished program, it stands for the value of a term."""

    term: int


@dataclass(frozen=True)
class SizeRule:
    """From the sizes of a program's inputs to all its other sizes."""

    terms: tuple[SizeTerm, ...] = ()
    guards: tuple[Guard, ...] = ()

    def evaluate(self, inputs: Sequence[int]) -> list[Number] | None:
        """The value of each term, or None if the program does not suit these sizes."""
        try:
            start, steps = self._plan
            values = start.copy()
            for place, function, a, b in steps:
                value = values[place] = function(values[a], values[b]) if function else inputs[a]
                if not -_MAX_MAGNITUDE < value < _MAX_MAGNITUDE:
                    return None
        except (ArithmeticError, ValueError):
            # A guard kept the compiler from getting this far at such sizes.
            return None
        for relation, a, b, holds in self.guards:
            if _RELATIONS[relation](values[a], values[b]) != holds:
                return None
        return values

    @functools.cached_property
    def _plan(self) -> tuple[list[Any], list[tuple[int, Callable[[Any, Any], Number] | None, int, int]]]:
        """The constants in their places, and how to fill the others."""
        steps = [
            (place, None if name == "input" else _ARITHMETIC[name], int(a), b)
            for place, (name, a, b) in enumerate(self.terms)
            if name != "constant"
        ]
        return [a if name == "constant" else None for name, a, _ in self.terms], steps


class SizeTrace:
    """Records the arithmetic of one compilation. Equal expressions are one term."""

    def __init__(self) -> None:
        self._sizes: dict[tuple[SizeTerm, type], Size] = {}
        self._guards: dict[Guard, None] = {}
        self._inputs = 0

    def input(self, value: int, free: bool) -> int:
        """The next of the sizes that `SizeRule.evaluate` will be given. Unless `free`, it is pinned at once."""
        size = self._term(SizeTerm("input", self._inputs), value)
        self._inputs += 1
        # Layers and passes are written for integers, and cannot tell the difference.
        return cast(int, size) if free else int(size)

    def rule(self) -> SizeRule:
        return SizeRule(tuple(term for term, _ in self._sizes), tuple(self._guards))

    def apply(self, name: str, a: Size | Number, b: Size | Number) -> Size:
        a, b = self._size(a), self._size(b)
        size = self._term(SizeTerm(name, a.term, b.term), _ARITHMETIC[name](a.value, b.value))
        if name == "add" and b.is_constant and isinstance(size.value, int):
            size.sum_of = a, int(b.value)
        return size

    def compare(self, relation: str, a: Size | Number, b: Size | Number) -> bool:
        a, b = self._size(a), self._size(b)
        holds = _RELATIONS[relation](a.value, b.value)
        if a is not b:
            self._guards[Guard(relation, a.term, b.term, holds)] = None
        return holds

    def _size(self, number: Size | Number) -> Size:
        if isinstance(number, Size):
            return number
        size = self._term(SizeTerm("constant", number), number)
        size.is_constant = True
        return size

    def _term(self, term: SizeTerm, value: Number) -> Size:
        key = term, type(value)
        if key not in self._sizes:
            self._sizes[key] = Size(self, len(self._sizes), value)
        return self._sizes[key]


def _operator(apply: Callable[[Size, Any], Any]) -> Callable[[Size, Any], Any]:
    """Any operand but a number, such as a `Value`, has its own reflected operator."""

    def method(self: Size, other: Any) -> Any:
        if isinstance(other, np.generic):
            other = other.item()
        return apply(self, other) if isinstance(other, Size | int | float) else NotImplemented

    return method


def _arithmetic(name: str, reflected: bool = False) -> Callable[[Size, Any], Any]:
    return _operator(lambda a, b: a.trace.apply(name, b, a) if reflected else a.trace.apply(name, a, b))


def _relation(name: str, reflected: bool = False) -> Callable[[Size, Any], Any]:
    return _operator(lambda a, b: a.trace.compare(name, b, a) if reflected else a.trace.compare(name, a, b))


class Size:
    """A number that depends on the sizes of the inputs. `value` is what it is at those being compiled for."""

    __slots__ = ("is_constant", "sum_of", "term", "trace", "value")

    def __init__(self, trace: SizeTrace, term: int, value: Number) -> None:
        self.trace = trace
        self.term = term
        self.value = value
        self.is_constant = False
        self.sum_of: tuple[Size, int] | None = None

    def _add(self, other: Size | Number) -> Size:
        """Whole constants are gathered, so that a window that keeps a size gives back the very same term."""
        if not isinstance(other, int):
            return self.trace.apply("add", self, other)
        base, offset = self.sum_of or (self, 0)
        return self.trace.apply("add", base, offset + other) if offset + other else base

    def _subtract(self, other: Size | Number) -> Size:
        return self.trace.apply("sub", self, other) if isinstance(other, Size) else self._add(-other)

    def _multiply(self, other: Size | Number) -> Size:
        return self if isinstance(other, int) and other == 1 else self.trace.apply("mul", self, other)

    def _divide(self, other: Size | Number) -> Size:
        unchanged = isinstance(other, int) and other == 1 and isinstance(self.value, int)
        return self if unchanged else self.trace.apply("floordiv", self, other)

    __add__ = __radd__ = _operator(_add)
    __mul__ = __rmul__ = _operator(_multiply)
    __sub__, __rsub__ = _operator(_subtract), _arithmetic("sub", reflected=True)
    __floordiv__, __rfloordiv__ = _operator(_divide), _arithmetic("floordiv", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("truediv"), _arithmetic("truediv", reflected=True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", reflected=True)
    __pow__, __rpow__ = _arithmetic("pow"), _arithmetic("pow", reflected=True)
    __lt__, __gt__ = _relation("lt"), _relation("lt", reflected=True)
    __le__, __ge__ = _relation("le"), _relation("le", reflected=True)
    __eq__ = _relation("eq")

    def __neg__(self) -> Size:
        return self.trace.apply("sub", 0, self)

    def __abs__(self) -> Size:
        return -self if self < 0 else self

    def __ceil__(self) -> Size:
        return self.trace.apply("ceil", self, 0)

    def __floor__(self) -> Size:
        return -math.ceil(-self)

    def __bool__(self) -> bool:
        return not self.trace.compare("eq", self, 0)

    def __hash__(self) -> int:
        return hash(self.value)

    def pinned(self) -> Number:
        self.trace.compare("eq", self, self.value)
        return self.value

    def __int__(self) -> int:
        return int(self.pinned())

    def __index__(self) -> int:
        return operator.index(self.pinned())  # type: ignore[arg-type]

    def __float__(self) -> float:
        return float(self.pinned())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.pinned(), dtype)

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __format__(self, spec: str) -> str:
        return format(self.pinned(), spec)


def smaller(a: int, b: int) -> int:
    """`min`, but with no guard on which of the two it is."""
    traces = [each.trace for each in cast(Any, (a, b)) if isinstance(each, Size)]
    return cast(int, traces[0].apply("min", a, b)) if traces else min(a, b)


def shown(number: T) -> T:
    """A number for a message or a listing, on which nothing that is compiled depends."""
    return cast(T, number.value) if isinstance(number, Size) else number


def template(thing: T, leaf: type) -> Callable[[Callable[[Any], Any]], T] | None:
    """A function that makes `thing` again with each `leaf` in it replaced, or None if it holds none.

    It looks inside tuples and dataclasses.
    """
    if isinstance(thing, leaf):
        return lambda replace: cast(T, replace(thing))
    kind: Any = type(thing)
    if isinstance(thing, tuple):
        parts, make = list(thing), getattr(kind, "_make", tuple)
    elif dataclasses.is_dataclass(thing):
        parts, make = list(vars(thing).values()), lambda fields: kind(*fields)
    else:
        return None
    holes = [
        (position, fill)
        for position, part in enumerate(parts)
        if type(part) not in (int, str) and (fill := template(part, leaf))
    ]
    if not holes:
        return None

    def build(replace: Callable[[Any], Any]) -> T:
        filled = parts.copy()
        for position, fill in holes:
            filled[position] = fill(replace)
        return cast(T, make(filled))

    return build


def is_traced(thing: object) -> bool:
    return template(thing, Size) is not None


def symbolic(thing: T) -> T:
    """With a `Symbol` for each `Size`."""
    build = template(thing, Size)
    return build(lambda size: Symbol(size.term)) if build else thing
