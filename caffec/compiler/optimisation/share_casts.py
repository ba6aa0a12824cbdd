"""Makes each rounded or transposed copy once for all its readers, and those of the weights at the start.

There they are next to one another, so a GPU can make them in a few launches.
"""

from collections.abc import Sequence

from caffec.compiler.passes import Job, graph_pass, kernels_bound, no_dead_nodes
from caffec.ir.graph import Graph, Kind, Node, Value
from caffec.ir.opset import Cast, Concat, Op, View


@graph_pass("share-casts", requires=[kernels_bound], ensures=[kernels_bound, no_dead_nodes], optimisation=True)
def share_casts(graph: Graph, job: Job) -> None:
    if job.options.precision == "exact" or not job.table.stores_halves:
        return
    known: dict[tuple[Op, tuple[Value, ...]], Node] = {}
    weights = {value for port, value in graph.inputs.items() if port.kind in (Kind.PARAM, Kind.CONSTANT)}

    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op, Cast | View | Concat):
            return None
        first = known.setdefault((node.op, tuple(node.inputs)), node)
        if weights.issuperset(node.inputs):
            weights.update(node.outputs)
        return None if first is node else first.outputs

    graph.rewrite(rule)
    graph.nodes.sort(key=lambda node: node.outputs[0] not in weights)
