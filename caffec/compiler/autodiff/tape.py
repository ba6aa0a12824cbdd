"""Carries forward values to a backward pass that is compiled apart, perhaps for other ranges of layers.

A value is named by its layer and its place in that layer's expansion, on which both programs agree.
"""

from caffec.compiler.net.expansion import ExpandedLayer
from caffec.compiler.unit import Job
from caffec.ir.graph import Graph, Kind, Port, Value
from caffec.ir.opset import View


def write_tape(graph: Graph, job: Job) -> None:
    """Give out the forward values that the layers' backward functions read."""
    for expanded in job.expanded:
        if job.info.backward.layers[expanded.index]:
            entries = _entries(expanded)
            read = _read_by_backward(graph, expanded, set(entries.values()))
            graph.outputs.update({port: value for port, value in entries.items() if value in read})


def read_from_tape(graph: Graph, job: Job) -> None:
    """Replace forward values by inputs, which leaves the forward nodes dead."""
    entries = {port: value for expanded in job.expanded for port, value in _entries(expanded).items()}
    graph.rewrite(
        lambda node: None, {value: graph.input(port, value.shape, value.dtype) for port, value in entries.items()}
    )
    # The tape comes in on each run, even where it holds what was made from weights alone.
    for node in graph.nodes:
        for value in node.outputs:
            value.invariant = all(each.invariant for each in node.inputs)


def blob_ports(expanded: ExpandedLayer) -> list[tuple[str, Port]]:
    """Where the tape would hold each of the layer's bottoms and tops."""
    ports = {value: port for port, value in _entries(expanded).items()}
    found = []
    names = [*expanded.layer.bottoms, *expanded.layer.tops]
    for name, value in zip(names, [*expanded.bottoms, *expanded.tops], strict=True):
        while value not in ports and value.producer and isinstance(value.producer.op, View):
            value = value.producer.inputs[0]
        if value in ports:
            found.append((name, ports[value]))
    return found


def _entries(expanded: ExpandedLayer) -> dict[Port, Value]:
    # Views are cheaper to make again than to store.
    computed = [value for node in expanded.nodes if not isinstance(node.op, View) for value in node.outputs]
    values = [*expanded.bottoms, *expanded.site.states, *computed]
    return {Port(Kind.TAPE, f"{expanded.index}/{place}"): value for place, value in enumerate(values)}


def _read_by_backward(graph: Graph, expanded: ExpandedLayer, forward: set[Value]) -> set[Value]:
    size = len(graph.nodes)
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
