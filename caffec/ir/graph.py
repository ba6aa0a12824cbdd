"""A dataflow graph of ops on SSA values, kept in the order of execution."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.formula import Formula, FormulaBuilder
from caffec.ir.layout import Layout, Order
from caffec.ir.net import Layer
from caffec.ir.opset import Broadcast, Cast, Map, Op
from caffec.ir.types import ITEMSIZES, Array, Shape

if TYPE_CHECKING:
    import typing_extensions

    OpT = typing_extensions.TypeVar("OpT", bound=Op, default=Op, covariant=True)
else:
    # A default for a type variable needs Python 3.13.
    OpT = TypeVar("OpT")


class Kind(StrEnum):
    """What a port carries."""

    # Passed in and out on each run.
    BLOB = "blob"
    DIFF = "diff"
    CONTROL = "control"  # the loss, the rate, the iteration and the random key
    CHECK = "check"  # above -inf if the data was bad
    # Variables, which outlive a run. A variable that is both input and output is updated in place.
    PARAM = "param"
    GRADIENT = "gradient"
    HISTORY = "history"
    STATE = "state"
    TAPE = "tape"  # a forward value that a later backward program reads
    CONSTANT = "constant"
    DERIVED = "derived"  # computed from params and constants alone: packed weights, folded scales


_PER_RUN = frozenset([Kind.BLOB, Kind.DIFF, Kind.CONTROL, Kind.CHECK])


class Port(NamedTuple):
    """A graph's input or output. Ports and host calls are a graph's only effects."""

    kind: Kind
    name: str

    @property
    def is_variable(self) -> bool:
        return self.kind not in _PER_RUN

    @property
    def keeps_order(self) -> bool:
        """Whether only kernels see it, so that it need not be in row-major order."""
        return self.kind is Kind.TAPE


LOSS, RATE, ITERATION, RANDOM_KEY = (Port(Kind.CONTROL, name) for name in ("loss", "rate", "iteration", "key"))
# Before clipping. Only an update that clips gives it.
GRADIENT_NORM = Port(Kind.CONTROL, "gradient norm")
# 0 if the run went wrong, and so left every variable as it was.
COMMITTED = Port(Kind.CONTROL, "committed")
# Above 0 if a kernel may have turned a NaN into a number. The run has changed nothing, and is to be done again.
MAY_HIDE_NAN = Port(Kind.CONTROL, "may hide NaN")


def row_count(blob: str) -> Port:
    """The number that comes with the top of a layer in its `bounded` form."""
    return Port(Kind.CONTROL, f"rows of {blob}")


class Section(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


class Role(NamedTuple):
    """On whose behalf a node runs."""

    layer: Layer | None = None
    section: Section = Section.FORWARD


class IndexCheck(NamedTuple):
    """What a CHECK output is about: indices, such as labels, that must lie below `limit`."""

    layer: int
    what: str
    limit: int

    def problem(self, layer: Layer, offender: float) -> Diagnostic:
        shown = f"{offender:g}" if math.isfinite(offender) else "that is not a finite number"
        message = f"got a {self.what} {shown}, outside the range 0 to {self.limit - 1}"
        advice = f"check the data that reaches {', '.join(map(quoted, layer.bottoms))}, and the layer sizes"
        return layer.problem("index-out-of-range", message, help=advice)


@dataclass(eq=False, slots=True)
class Storage:
    """A stretch of memory: a variable's own, or `size` bytes at `offset` in the arena."""

    size: int
    variable: Port | None = None
    offset: int = 0


class Value:
    """A tensor. Arithmetic and ordering operators add nodes to its graph; operands agree in shape or are scalars."""

    __slots__ = ("dtype", "graph", "invariant", "layout", "producer", "shape", "storage")
    # NumPy scalars on the left of an operator defer to ours.
    __array_ufunc__ = None

    layout: Layout
    storage: Storage

    def __init__(self, graph: Graph, shape: Shape, dtype: str, producer: Node | None, invariant: bool) -> None:
        self.graph = graph
        self.shape = shape
        self.dtype = dtype
        self.producer = producer
        # Whether it stays the same from run to run, until someone edits the weights.
        self.invariant = invariant

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZES[self.dtype]

    @property
    def has_storage(self) -> bool:
        """None has before `assign_storage`, and a value inside a region never has."""
        return hasattr(self, "storage")

    def made_by(self, op_type: type[Op]) -> bool:
        return self.producer is not None and isinstance(self.producer.op, op_type)

    def __add__(self, other: Operand) -> Value:
        return self.graph.apply("add", self, other)

    def __radd__(self, other: float) -> Value:
        return self.graph.apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.graph.apply("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.graph.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.graph.apply("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return self.graph.apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.graph.apply("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.graph.apply("div", other, self)

    def __neg__(self) -> Value:
        return self.graph.apply("neg", self)

    def __abs__(self) -> Value:
        return self.graph.apply("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return self.graph.apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.graph.apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.graph.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.graph.apply("le", other, self)


Operand = Value | float


class Member(NamedTuple):
    """An op of a region after its first. It takes the result before it, and then `inputs` more of the node's inputs."""

    op: Op
    inputs: int


@dataclass(eq=False, slots=True)
class Node(Generic[OpT]):
    """An op; or with a `tail`, a region: a chain of ops that one kernel runs, storing only the last one's results."""

    op: OpT
    inputs: list[Value]
    outputs: list[Value]
    role: Role
    engine: str = ""
    tail: tuple[Member, ...] = ()

    @property
    def pattern(self) -> str:
        """The name of its kernel."""
        return "+".join([self.op.name, *(member.op.name for member in self.tail)]) if self.tail else self.op.name

    @property
    def operands(self) -> list[Value]:
        """The inputs of the first op."""
        if not self.tail:
            return self.inputs
        return self.inputs[: len(self.inputs) - sum(member.inputs for member in self.tail)]

    @property
    def epilogue(self) -> Formula | None:
        """The formula that a region ends in. Its operands are the result before it, then the `epilogue_inputs`."""
        last = self.tail[-1].op if self.tail else None
        return last.formula if isinstance(last, Map) else None

    @property
    def epilogue_inputs(self) -> list[Value]:
        return self.inputs[len(self.inputs) - self.tail[-1].inputs :] if self.epilogue else []

    def infer(self) -> list[tuple[Shape, str]]:
        """The shape and type that each output must have."""
        op: Op = self.op
        operands = self.operands
        shapes, dtypes, taken = [x.shape for x in operands], [x.dtype for x in operands], len(operands)
        for member in self.tail:
            shapes, dtypes = op.infer(shapes), op.infer_types(dtypes)
            more = self.inputs[taken : taken + member.inputs]
            op.require(len(shapes) == 1 and len(more) == member.inputs, shapes)
            op, taken = member.op, taken + member.inputs
            shapes, dtypes = shapes + [x.shape for x in more], dtypes[:1] + [x.dtype for x in more]
        shapes, dtypes = op.infer(shapes), op.infer_types(dtypes)
        return list(zip(shapes, dtypes + dtypes[-1:] * len(shapes), strict=False))


class Graph:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.nodes: list[Node] = []
        self.inputs: dict[Port, Value] = {}
        self.outputs: dict[Port, Value] = {}
        self.constants: dict[Port, Array] = {}
        # For the inputs that are not in row-major order.
        self.orders: dict[Port, Order] = {}
        self.checks: dict[Port, IndexCheck] = {}
        # Given to the nodes added next.
        self.role = Role()
        self.arena_size = 0

    def value(self, shape: Shape, dtype: str | None = None, invariant: bool = False) -> Value:
        return Value(self, shape, dtype or self.dtype, None, invariant)

    def input(self, port: Port, shape: Shape, dtype: str | None = None, invariant: bool = False) -> Value:
        if port not in self.inputs:
            self.inputs[port] = self.value(shape, dtype, invariant)
        return self.inputs[port]

    def constant(self, numbers: ArrayLike, dtype: str | None = None) -> Value:
        array = np.array(numbers, dtype=dtype or self.dtype, order="C")
        digest = hashlib.sha256(f"{array.shape}{array.dtype.char}".encode() + array.tobytes()).hexdigest()
        port = Port(Kind.CONSTANT, digest[:24])
        self.constants[port] = array
        return self.input(port, array.shape, dtype, invariant=True)

    def add(self, op: Op, *inputs: Value) -> list[Value]:
        return self.append(Node(op, list(inputs), [], self.role))

    def append(self, node: Node) -> list[Value]:
        """Add a node, and give it its outputs."""
        invariant = not node.op.effects and all(value.invariant for value in node.inputs)
        node.outputs = [Value(self, shape, dtype, node, invariant) for shape, dtype in node.infer()]
        self.nodes.append(node)
        return node.outputs

    def clear(self) -> None:
        """Undo its cycles, so that it is freed without the cycle collector."""
        for node in self.nodes:
            node.outputs = []
        self.nodes, self.inputs, self.outputs = [], {}, {}

    def cast(self, value: Value, dtype: str) -> Value:
        return value if value.dtype == dtype else self.add(Cast(dtype), value)[0]

    def apply(self, primitive: str, *operands: Operand) -> Value:
        """One scalar primitive, elementwise, in the graph's own type."""
        shape = max((operand.shape for operand in operands if isinstance(operand, Value)), key=len)
        builder: FormulaBuilder[Value] = FormulaBuilder()
        args = []
        for operand in operands:
            if not isinstance(operand, Value):
                args.append(builder.constant(operand))
            elif shape and not operand.shape:
                args.append(builder.operand(self.add(Broadcast(shape, ()), self.cast(operand, self.dtype))[0]))
            else:
                args.append(builder.operand(self.cast(operand, self.dtype)))
        formula, inputs = builder.finish([builder.apply(primitive, args)])
        return self.add(Map(formula), *inputs)[0]

    def users(self) -> dict[Value, list[Node]]:
        users: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                users[value].append(node)
        return users

    def rewrite(
        self, rule: Callable[[Node], Sequence[Value] | None], replaced: dict[Value, Value] | None = None
    ) -> None:
        """Offer each node to `rule`, in order, which may add nodes and return values to stand for its outputs."""
        nodes, self.nodes = self.nodes, []
        replaced = dict(replaced or {})
        for node in nodes:
            node.inputs = [replaced.get(value, value) for value in node.inputs]
            self.role = node.role
            results = rule(node)
            if results is None:
                self.nodes.append(node)
            else:
                replaced.update(zip(node.outputs, results, strict=False))
        self.outputs = {port: replaced.get(value, value) for port, value in self.outputs.items()}
