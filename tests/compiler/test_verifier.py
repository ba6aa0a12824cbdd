"""The verifier catches broken IR, and a failure names the pass at fault."""

from types import SimpleNamespace

import pytest

from caffec.compiler.passes import graph_pass, no_dead_nodes
from caffec.diagnostics import InternalError
from caffec.ir import ops
from caffec.ir.graph import Graph, Kind, Port
from caffec.ir.options import Options
from caffec.ir.unit import Mode
from caffec.ir.verifier import verify, verify_memory
from tests.compiler.nets import build, dense, given

WEIGHTS, RESULT = Port(Kind.PARAM, "w"), Port(Kind.BLOB, "y")
JOB = SimpleNamespace(options=Options(verify_passes=True))


@pytest.fixture
def graph():
    graph = Graph("float32")
    graph.outputs[RESULT] = ops.sum(ops.tanh(graph.input(WEIGHTS, (2, 3))), [1])
    verify(graph)
    return graph


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda graph: graph.nodes.reverse(), "not defined before it"),
        (lambda graph: graph.nodes.append(graph.nodes[0]), "not its own"),
        (lambda graph: graph.nodes.pop(), "output y is not defined"),
        (lambda graph: setattr(graph.outputs[RESULT], "shape", (3,)), "wrong shapes"),
        (lambda graph: graph.outputs.update({WEIGHTS: graph.outputs[RESULT]}), "variable w changes shape"),
        (lambda graph: ops.matmul(graph.inputs[WEIGHTS], graph.inputs[WEIGHTS]), "does not fit"),
    ],
)
def test_a_pass_that_breaks_the_graph_is_named(graph, damage, complaint):
    with pytest.raises(InternalError, match=f"in pass vandal: .*{complaint}.*a bug in caffec"):
        graph_pass("vandal")(lambda graph, job: damage(graph)).run(graph, JOB)


def test_a_pass_is_held_to_what_it_ensures(graph):
    litter = graph_pass("litter", ensures=[no_dead_nodes])(lambda graph, job: ops.exp(graph.inputs[WEIGHTS]))
    with pytest.raises(InternalError, match="in pass litter: no_dead_nodes does not hold"):
        litter.run(graph, JOB)


def test_overruns_of_memory_are_caught():
    net = build(given("data", 8, 64) + dense("ip", "data", 64), optimize=False)
    graph = net.graphs(Mode.FORWARD)[0]
    graph.arena_size -= 1
    with pytest.raises(InternalError, match="overruns the arena"):
        verify_memory(graph)
    graph.arena_size += 1
    graph.nodes[-1].outputs[0].storage.size -= 4
    with pytest.raises(InternalError, match="overruns its storage"):
        verify_memory(graph)
