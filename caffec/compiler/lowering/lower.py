"""Rewrites ops into those that the backend has kernels for."""

from collections.abc import Sequence

from caffec.compiler.lowering.decompose import DECOMPOSITIONS
from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, kernels_bound, no_dead_nodes
from caffec.diagnostics import InternalError
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.kernels import needs_kernel


@graph_pass("lower", ensures=[kernels_bound, no_dead_nodes])
def lower(graph: Graph, job: Job) -> None:
    """The first engine that has a lowering or a kernel for a node takes it. What a rewrite adds is lowered too."""

    def rule(node: Node) -> Sequence[Value] | None:
        if node.engine or not needs_kernel(node):
            return None
        for engine in job.table.engines_for(node):
            lowering, kernel = engine.lowerings.find(node.op.name), engine.kernels.find(node.op.name)
            if lowering and (results := lowering(node)):
                return results
            if kernel and kernel.accepts(node):
                node.engine = engine.name
                return None
        if type(node.op) not in DECOMPOSITIONS:
            raise InternalError(f"no engine runs {node.op}")
        return [DECOMPOSITIONS[type(node.op)](node.op, *node.inputs)]

    while not kernels_bound(graph):
        graph.rewrite(rule)
    remove_dead_nodes(graph)
