"""Lets loops load and store bytes and 16-bit floats, in place of the casts beside them, on the engines that can."""

import dataclasses
from collections.abc import Collection, Sequence

from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, kernels_bound
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.opset import Cast, CastingMap, Map, Moments, Reduce, View
from caffec.ir.types import HALF_TYPES

_WIDE = ("float32",)


@graph_pass("fuse-casts", requires=[kernels_bound], ensures=[kernels_bound], optimisation=True)
def fuse_casts(graph: Graph, job: Job) -> None:
    narrow = HALF_TYPES if job.table.stores_halves else ("uint8",)
    if not any(_casts(node, _WIDE, narrow) or _casts(node, narrow, _WIDE) for node in graph.nodes):
        return
    users, observed = graph.users(), set(graph.outputs.values())
    # What each narrowing cast is replaced by.
    stored: dict[Node, Value] = {}

    def as_stored(x: Value) -> Value:
        node = x.producer
        if node and isinstance(node.op, View) and job.table.stores_halves:
            source = as_stored(node.inputs[0])
            return x if source is node.inputs[0] else graph.add(node.op, source)[0]
        return node.inputs[0] if node and _casts(node, narrow, _WIDE) else x

    def rule(node: Node) -> Sequence[Value] | None:
        if node in stored:
            return [stored[node]]
        if isinstance(node.op, Reduce | Moments) and job.table.stores_halves:
            node.inputs = list(map(as_stored, node.inputs))
        if type(node.op) is not Map or not job.table.engine(node.engine).kernels.find(CastingMap.name):
            return None
        inputs = list(map(as_stored, node.inputs))
        narrowing = {x: [user for user in users[x] if _casts(user, _WIDE, narrow)] for x in node.outputs}
        if inputs == node.inputs and not any(narrowing.values()):
            return None
        terms = dict(zip(node.outputs, node.op.formula.results, strict=True))
        wanted = list(dict.fromkeys((x, cast.outputs[0].dtype) for x in terms for cast in narrowing[x]))
        wanted += [(x, x.dtype) for x in terms if x in observed or len(users[x]) > len(narrowing[x])]
        formula = dataclasses.replace(node.op.formula, results=tuple(terms[x] for x, _ in wanted))
        op = CastingMap(formula, tuple(dtype for _, dtype in wanted))
        results = dict(zip(wanted, graph.append(Node(op, inputs, [], node.role, node.engine)), strict=True))
        stored.update((cast, results[x, cast.outputs[0].dtype]) for x, casts in narrowing.items() for cast in casts)
        return [results.get((x, x.dtype), x) for x in terms]

    graph.rewrite(rule)
    remove_dead_nodes(graph)


def _casts(node: Node, sources: Collection[str], targets: Collection[str]) -> bool:
    return type(node.op) is Cast and node.inputs[0].dtype in sources and node.outputs[0].dtype in targets
