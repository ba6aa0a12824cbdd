"""Lets a map load and store bytes, in place of the casts beside it, on the engines that can."""

import dataclasses
from collections.abc import Sequence

from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, kernels_bound
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.opset import Cast, CastingMap, Map


@graph_pass("fuse-casts", requires=[kernels_bound], ensures=[kernels_bound], optimisation=True)
def fuse_casts(graph: Graph, job: Job) -> None:
    if not any(_casts(node, "float32", "uint8") or _casts(node, "uint8", "float32") for node in graph.nodes):
        return
    users, observed = graph.users(), set(graph.outputs.values())
    # What each cast to bytes is replaced by.
    stored: dict[Node, Value] = {}

    def rule(node: Node) -> Sequence[Value] | None:
        if node in stored:
            return [stored[node]]
        if type(node.op) is not Map or not job.table.engine(node.engine).kernels.find(CastingMap.name):
            return None
        inputs = [
            x.producer.inputs[0] if x.producer and _casts(x.producer, "uint8", "float32") else x for x in node.inputs
        ]
        narrowing = {x: [user for user in users[x] if _casts(user, "float32", "uint8")] for x in node.outputs}
        if inputs == node.inputs and not any(narrowing.values()):
            return None
        terms = dict(zip(node.outputs, node.op.formula.results, strict=True))
        wanted = [(x, "uint8") for x in terms if narrowing[x]]
        wanted += [(x, x.dtype) for x in terms if x in observed or len(users[x]) > len(narrowing[x])]
        formula = dataclasses.replace(node.op.formula, results=tuple(terms[x] for x, _ in wanted))
        op = CastingMap(formula, tuple(dtype for _, dtype in wanted))
        results = dict(zip(wanted, graph.append(Node(op, inputs, [], node.role, node.engine)), strict=True))
        stored.update((cast, results[x, "uint8"]) for x, casts in narrowing.items() for cast in casts)
        return [results.get((x, x.dtype), x) for x in terms]

    graph.rewrite(rule)
    remove_dead_nodes(graph)


def _casts(node: Node, source: str, target: str) -> bool:
    return isinstance(node.op, Cast) and (node.inputs[0].dtype, node.op.dtype) == (source, target)
