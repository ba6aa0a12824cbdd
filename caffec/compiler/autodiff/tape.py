"""Carries forward values to a backward pass that is compiled apart, perhaps for other ranges of layers.

A value is named by its layer and its place in that layer's expansion, on which both programs agree.
"""

from caffec.compiler.net.expansion import ExpandedLayer
from caffec.compiler.passes import Job
from caffec.ir.graph import Graph, Kind, Port, Role, Section, Value
from caffec.ir.opset import View
from caffec.ir.unit import Recorded, TapeEntry


def write_tape(graph: Graph, job: Job) -> None:
    """Store the forward values that the layers' backward functions read, each once."""
    variables: dict[Value, Port] = {}
    taped = set(job.unit.taped)
    for expanded in (each for each in job.expanded if each.index in taped):
        values = _places(expanded)
        read = _read_by_backward(graph, expanded, set(values))
        job.tape[expanded.index] = {
            place: variables.setdefault(value, Port(Kind.TAPE, f"{expanded.index}/{place}"))
            for place, value in enumerate(values)
            if value in read
        }
    graph.outputs.update({port: value for value, port in variables.items()})


def recorded_layers(graph: Graph, job: Job) -> tuple[Recorded, ...]:
    """What `write_tape` has stored, once layouts are assigned."""
    return tuple(
        Recorded(
            each.index,
            tuple(value.shape for value in each.bottoms),
            tuple(value.shape for value in each.tops),
            tuple(
                TapeEntry(place, port, graph.outputs[port].layout.order) for place, port in job.tape[each.index].items()
            ),
        )
        for each in job.expanded
        if each.index in job.tape
    )


def read_from_tape(graph: Graph, job: Job) -> None:
    """Replace the earlier layers' forward values by inputs, which leaves their forward nodes dead."""
    replaced = {}
    for recorded, expanded in zip(job.unit.recorded, job.expanded, strict=False):
        values = _places(expanded)
        for place, port, order in recorded.entries:
            replaced[values[place]] = graph.input(port, values[place].shape, values[place].dtype)
            graph.orders[port] = order
    graph.rewrite(lambda node: None, replaced)
    # The tape comes in on each run, even where it holds what was made from weights alone.
    for node in graph.nodes:
        for value in node.outputs:
            value.invariant = value.invariant and all(each.invariant for each in node.inputs)


def _places(expanded: ExpandedLayer) -> list[Value]:
    # Views are cheaper to make again than to store.
    computed = [value for node in expanded.nodes if not isinstance(node.op, View) for value in node.outputs]
    return [*expanded.bottoms, *expanded.states, *computed]


def _read_by_backward(graph: Graph, expanded: ExpandedLayer, forward: set[Value]) -> set[Value]:
    size = len(graph.nodes)
    graph.role = Role(expanded.layer, Section.BACKWARD)
    gradients = expanded.gradients([graph.value(top.shape) for top in expanded.tops])
    del graph.nodes[size:]
    seen: set[Value] = set()
    stack = [gradient for gradient in gradients if gradient]
    while stack:
        value = stack.pop()
        if value not in seen and value not in forward and value.producer:
            stack += value.producer.inputs
        seen.add(value)
    return seen & forward
