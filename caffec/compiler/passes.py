"""What a pass over ops is and knows, and the conditions that passes state their contracts in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from caffec.compiler.net.expansion import ExpandedLayer
from caffec.diagnostics import InternalError
from caffec.ir.description import NetInfo
from caffec.ir.graph import Graph, Port, Value
from caffec.ir.kernels import KernelTable, needs_kernel
from caffec.ir.options import Options
from caffec.ir.unit import Unit
from caffec.ir.verifier import verify
from caffec.proto import Message


@dataclass(eq=False)
class Job:
    """What the passes know while they turn a unit into a program."""

    info: NetInfo
    unit: Unit
    table: KernelTable
    options: Options
    solver: Message | None = None
    # How many processes average their gradients before each update.
    ranks: int = 1
    # What `expand` has made: each layer, and each blob as it is at the end of the forward pass.
    expanded: list[ExpandedLayer] = field(default_factory=list)
    blobs: dict[str, Value] = field(default_factory=dict)
    # For each layer that is taped, the variable that holds each of its places.
    tape: dict[int, dict[int, Port]] = field(default_factory=dict)
    # What `hoist` has moved out of the graph.
    prepare: Graph | None = None


Condition = Callable[[Graph], bool]
Transform = Callable[[Graph, Job], None]


@dataclass(frozen=True)
class Pass:
    name: str
    transform: Transform
    requires: Sequence[Condition]
    ensures: Sequence[Condition]
    # An optimisation is skipped by -O0.
    optimisation: bool

    def run(self, graph: Graph, job: Job) -> None:
        if self.optimisation and not job.options.optimize:
            return
        if not job.options.verify_passes:
            self.transform(graph, job)
            return
        try:
            _check(graph, self.requires)
            self.transform(graph, job)
            verify(graph)
            _check(graph, self.ensures)
        except InternalError as error:
            raise InternalError(f"in pass {self.name}: {error.args[0]}") from error


def graph_pass(
    name: str,
    *,
    requires: Sequence[Condition] = (),
    ensures: Sequence[Condition] = (),
    optimisation: bool = False,
) -> Callable[[Transform], Pass]:
    return lambda transform: Pass(name, transform, requires, ensures, optimisation)


def _check(graph: Graph, conditions: Sequence[Condition]) -> None:
    for condition in conditions:
        if not condition(graph):
            raise InternalError(f"{condition.__name__} does not hold")


def no_dead_nodes(graph: Graph) -> bool:
    read = {value for node in graph.nodes for value in node.inputs} | set(graph.outputs.values())
    return all(node.op.effects or read.intersection(node.outputs) for node in graph.nodes)


def kernels_bound(graph: Graph) -> bool:
    return all(node.engine for node in graph.nodes if needs_kernel(node))


def layouts_assigned(graph: Graph) -> bool:
    return all(hasattr(value, "layout") for node in graph.nodes for value in node.outputs)
