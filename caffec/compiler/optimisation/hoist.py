"""Moves work that depends on weights and constants alone into a graph that runs only when they change."""

import hashlib

from caffec.compiler.optimisation.keep_packed import packings_to_keep, repack
from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, no_dead_nodes
from caffec.ir.graph import Graph, Kind, Node, Port, Value
from caffec.ir.opset import View
from caffec.ir.sizes import is_traced


@graph_pass("hoist", ensures=[no_dead_nodes], optimisation=True)
def hoist(graph: Graph, job: Job) -> None:
    """A derived value is named by a digest of how it is made, so the programs for all shapes share it."""
    prepare = job.prepare = Graph(graph.dtype)
    kept = packings_to_keep(graph, job)
    packing, params = {node for each in kept for node in each.chain}, {each.param for each in kept}
    sources = {port: value for port, value in graph.inputs.items() if value.invariant or port in params}
    digests = {value: repr(port) for port, value in sources.items()}
    twins = {value: prepare.input(port, value.shape, value.dtype) for port, value in sources.items()}
    prepare.constants = dict(graph.constants)
    derived: dict[Value, Port] = {}
    for node in graph.nodes:
        # What depends on a free size stays, so that the preparation is the same for all sizes.
        lasts = node.outputs[0].invariant or node in packing
        if lasts and all(value in twins for value in node.inputs) and not is_traced(node.op):
            _copy_node(node, prepare, twins)
            recipe = repr((node.op, [digests[value] for value in node.inputs]))
            for position, value in enumerate(node.outputs):
                digests[value] = hashlib.sha256(f"{recipe}{position}".encode()).hexdigest()[:24]
                # A view stays behind, reading the derived value: stored, a broadcast would be huge.
                if not isinstance(node.op, View):
                    derived[value] = Port(Kind.DERIVED, digests[value])

    repack(graph, {derived[each.packed]: each for each in kept if each.packed in derived})
    inputs = {value: graph.input(port, twins[value].shape, value.dtype, True) for value, port in derived.items()}
    graph.rewrite(lambda node: None, inputs)
    remove_dead_nodes(graph)
    prepare.outputs = {port: twins[value] for value, port in derived.items() if port in graph.inputs}
    remove_dead_nodes(prepare)
    _put_largest_first(prepare)


def _put_largest_first(graph: Graph) -> None:
    """Weights in a mapped file take memory only while they are read, so the peak is lowest if large ones come early."""
    # The size of the largest input that each value comes from, and then also that anything made of it comes from.
    sizes = {value: value.nbytes for value in graph.inputs.values()}
    for node in graph.nodes:
        sizes.update(dict.fromkeys(node.outputs, max(map(sizes.__getitem__, node.inputs))))
    keys: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        keys[node] = max(map(sizes.__getitem__, node.outputs))
        sizes.update((value, max(sizes[value], keys[node])) for value in node.inputs)
    # The sort is stable, and no node's key is below that of a node which reads it.
    graph.nodes.sort(key=keys.__getitem__, reverse=True)


def _copy_node(node: Node, graph: Graph, twins: dict[Value, Value]) -> None:
    graph.role = node.role
    outputs = graph.add(node.op, *(twins[value] for value in node.inputs))
    graph.nodes[-1].engine = node.engine
    twins.update(zip(node.outputs, outputs, strict=True))
