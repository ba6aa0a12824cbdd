"""Lets each variable's new value go straight into the variable."""

from caffec.compiler.lowering.layouts import add_copy
from caffec.compiler.passes import Job, graph_pass, layouts_assigned
from caffec.ir.graph import Graph
from caffec.ir.memory import assign_storage, can_overwrite, last_reads


@graph_pass("memory", requires=[layouts_assigned])
def update_in_place(graph: Graph, job: Job) -> None:
    """Where the old value is still needed, the new one is copied in at the end."""
    assign_storage(graph)
    last_read = last_reads(graph)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for port, value in graph.outputs.items():
        node, old = value.producer, graph.inputs.get(port)
        if not (port.is_variable and node and old):
            continue
        if last_read.get(old.storage, -1) > positions[node] or not can_overwrite(node, old.storage, value):
            graph.role = node.role
            graph.outputs[port] = add_copy(graph, job.table, value, value.layout.order)
