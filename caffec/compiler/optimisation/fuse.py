"""Fuses elementwise work into other maps and into reductions."""

import dataclasses

from caffec.compiler.optimisation.fusion_groups import Group, Grouping
from caffec.compiler.passes import Job, graph_pass, kernels_bound, no_dead_nodes
from caffec.diagnostics import InternalError
from caffec.ir.formula import FormulaBuilder
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.opset import Map, Reduce, View


@graph_pass("fuse", requires=[kernels_bound, no_dead_nodes], ensures=[kernels_bound], optimisation=True)
def fuse(graph: Graph, job: Job) -> None:
    grouping = Grouping(graph)
    graph.nodes = []
    placed_views: set[Node] = set()

    def place_views(values: list[Value]) -> None:
        # Loops have moved, so each view goes right before its first reader.
        for value in values:
            chain, view = [], value.producer
            while view and isinstance(view.op, View) and view not in placed_views:
                chain.append(view)
                view = view.inputs[0].producer
            placed_views.update(chain)
            graph.nodes += reversed(chain)

    for group in grouping.groups():
        if not isinstance(group.roots[0].op, View):
            node = _fused_node(group, grouping) if group.is_loop else group.roots[0]
            place_views(node.inputs)
            graph.nodes.append(node)
    place_views(list(graph.outputs.values()))


def _fused_node(group: Group, grouping: Grouping) -> Node:
    builder: FormulaBuilder[Value] = FormulaBuilder()
    members = group.inlined.union(group.roots)
    terms: dict[Value, int] = {}

    def term(value: Value) -> int:
        node = value.producer
        if node not in members or node is None:
            return builder.operand(value)
        if value not in terms:
            results = builder.inline(_loop_op(node).formula, [term(each) for each in node.inputs])
            terms.update(zip(node.outputs, results, strict=True))
        return terms[value]

    last = group.roots[-1]
    stored = [value for value in group.results if value in grouping.observed or grouping.readers[value]]
    formula, operands = builder.finish([term(value) for value in stored])
    fused = Node(dataclasses.replace(_loop_op(last), formula=formula), operands, stored, last.role, last.engine)
    for value in stored:
        value.producer = fused
    return fused


def _loop_op(node: Node) -> Map | Reduce:
    if not isinstance(node.op, Map | Reduce):
        raise InternalError(f"{node.op} is in a fusion group")
    return node.op
