"""Lets engines claim regions: chains of nodes that one kernel runs, such as a convolution and its epilogue."""

import dataclasses
import itertools

from caffec.compiler.passes import Job, graph_pass, kernels_bound
from caffec.ir.formula import FormulaBuilder
from caffec.ir.graph import Graph, Member, Node, Value
from caffec.ir.kernels import Kernel
from caffec.ir.opset import Map


@graph_pass("partition", requires=[kernels_bound], ensures=[kernels_bound], optimisation=True)
def partition(graph: Graph, job: Job) -> None:
    """Longer patterns choose first. Of two nodes that lead to one, the later gets it, so that no result waits."""
    kernels = {engine.name: engine.kernels.loaded() for engine in job.table.engines}
    users, observed = graph.users(), set(graph.outputs.values())
    successors = {
        node: users[node.outputs[0]][0]
        for node in graph.nodes
        if len(node.outputs) == 1 and len(users[node.outputs[0]]) == 1 and node.outputs[0] not in observed
    }
    # For each claimed node: its region if it is the last of it, where all the inputs are ready.
    claimed: dict[Node, Node | None] = {}
    longest = max((pattern.count("+") + 1 for each in kernels.values() for pattern in each), default=0)
    for length in range(longest, 1, -1):
        for head in reversed(graph.nodes):
            chain = [head]
            while len(chain) < length and chain[-1] in successors:
                chain.append(successors[chain[-1]])
            kernel = kernels.get(head.engine, {}).get("+".join(node.op.name for node in chain))
            if kernel and len(chain) == length and not any(node in claimed for node in chain):
                claimed.update(_claim(chain, kernel))
    graph.nodes = [kept for node in graph.nodes if (kept := claimed.get(node, node))]


def _claim(chain: list[Node], kernel: Kernel) -> dict[Node, Node | None]:
    head, last = chain[0], chain[-1]
    region = Node(head.op, list(head.inputs), last.outputs, head.role, head.engine)
    for before, node in itertools.pairwise(chain):
        passed = before.outputs[0]
        others = [value for value in node.inputs if value is not passed]
        if isinstance(node.op, Map):
            region.tail += (Member(_with_first_operand(node.op, node.inputs, passed), len(others)),)
        elif node.inputs == [passed, *others]:
            region.tail += (Member(node.op, len(others)),)
        else:
            return {}
        region.inputs += others
    if not kernel.accepts(region):
        return {}
    for value in region.outputs:
        value.producer = region
    return dict.fromkeys(chain) | {last: region}


def _with_first_operand(op: Map, operands: list[Value], first: Value) -> Map:
    builder: FormulaBuilder[int] = FormulaBuilder()
    leading = builder.operand(-1)
    terms = [leading if value is first else builder.operand(position) for position, value in enumerate(operands)]
    return dataclasses.replace(op, formula=builder.finish(builder.inline(op.formula, terms))[0])
