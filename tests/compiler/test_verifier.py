"""The verifier catches broken IR, and a failure names the pass at fault."""

from types import SimpleNamespace

import pytest

from caffec.compiler.passes import graph_pass, no_dead_nodes
from caffec.diagnostics import InternalError
from caffec.ir import ops, opset
from caffec.ir.formula import IDENTITY
from caffec.ir.graph import Graph, Kind, Port
from caffec.ir.layout import Layout
from caffec.ir.memory import can_overwrite
from caffec.ir.options import Options
from caffec.ir.unit import Mode
from caffec.ir.verifier import verify, verify_kernels, verify_memory
from caffec.ir.window import Window
from tests.compiler.nets import build, conv, dense, given, layer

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
        (lambda graph: setattr(graph.outputs[RESULT], "dtype", "int32"), "wrong types"),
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


@pytest.mark.parametrize(
    "victim",
    [
        pytest.param(lambda graph, node: graph.inputs[Port(Kind.BLOB, "b")], id="read_later"),
        pytest.param(lambda graph, node: node.inputs[0], id="its_own_operand"),
    ],
)
def test_two_live_values_that_overlap_are_caught(victim):
    text = given("a", 8, 64) + given("b", 8, 64) + dense("ip", "a", 64) + layer("sum", "Eltwise", "ip b")
    (graph,) = build(text, optimize=False).graphs(Mode.FORWARD)
    verify_memory(graph)
    product = next(node for node in graph.nodes if isinstance(node.op, opset.Matmul))
    product.outputs[0].storage.offset = victim(graph, product).storage.offset
    with pytest.raises(InternalError, match="writes over"):
        verify_memory(graph)


def test_two_inputs_that_overlap_are_caught():
    (graph,) = build(given("a", 64) + given("b", 64) + layer("sum", "Eltwise", "a b")).graphs(Mode.FORWARD)
    first, second = (value.storage for value in graph.inputs.values())
    second.offset = first.offset + first.size - 4
    with pytest.raises(InternalError, match="two inputs overlap"):
        verify_memory(graph)


def test_a_map_may_overwrite_only_an_operand_that_lies_as_its_result_does():
    text = given("a", 4, 4) + layer("b", "Permute", "a", fields="permute_param { order: [1, 0] }")
    (graph,) = build(text + given("c", 4, 4) + layer("sum", "Eltwise", "b c"), optimize=False).graphs(Mode.FORWARD)
    node = next(node for node in graph.nodes if len(node.inputs) == 2)
    assert sorted(can_overwrite(node, value.storage, node.outputs[0]) for value in node.inputs) == [False, True]


def _reorder(value, order):
    value.layout = Layout.packed(value.shape, order)


def _first(graph, name):
    return next(node for node in graph.nodes if node.op.name == name)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda graph: setattr(_first(graph, "direct_conv").outputs[0].storage, "size", 4), "overruns its storage"),
        (lambda graph: _reorder(_first(graph, "direct_conv").inputs[1], (3, 2, 1, 0)), "a layout that it cannot"),
        (lambda graph: setattr(_first(graph, "direct_conv"), "engine", "reference"), "has no kernel"),
        (lambda graph: setattr(graph, "dtype", "float64"), "has another type"),
        (lambda graph: _reorder(graph.inputs[Port(Kind.BLOB, "data")], (0, 2, 3, 1)), "not a whole array"),
        (lambda graph: _first(graph, "concat").inputs.append(_first(graph, "concat").inputs[0]), "cannot hold"),
    ],
)
def test_a_kernel_is_not_given_what_it_cannot_take(damage, complaint):
    net = build(given("data", 2, 3, 5, 5) + conv("a", "data") + conv("b", "data") + layer("both", "Concat", "a b"))
    (graph,) = net.graphs(Mode.FORWARD)
    verify_kernels(graph, net.programs.table)
    damage(graph)
    with pytest.raises(InternalError, match=complaint):
        verify_kernels(graph, net.programs.table)


PIXEL = Window((1, 1), (1, 1), (0, 0), (1, 1))


@pytest.mark.parametrize(
    ("op", "operands", "results"),
    [
        (opset.Map(IDENTITY), "float64 float64", "float64"),
        (opset.Map(IDENTITY), "float32 float64", None),
        (opset.Map(IDENTITY), "int32", None),
        (opset.Map(IDENTITY), "float16", None),
        (opset.Cast("int8"), "bfloat16", "int8"),
        (opset.Cast("uint32"), "float32", None),
        (opset.Transpose((0, 1, 3, 2)), "uint8", "uint8"),
        (opset.Concat(0), "int64 int64", "int64"),
        (opset.Concat(0), "int32 float32", None),
        (opset.Gather(0), "int8 int64", "int8"),
        (opset.Gather(0), "float32 float32", None),
        (opset.Scatter(0, 5), "float64 int32", "float64"),
        (opset.Scatter(0, 5), "int32 int32", None),
        (opset.ArgMax(1, last=True), "float64", "int32"),
        (opset.TopK(1, 2), "int32", None),
        (opset.MaxPool(PIXEL, (2, 2)), "float64", "float64 int32"),
        (opset.MaxPoolGrad(PIXEL, (2, 2)), "float32 int32", "float32"),
        (opset.MaxPoolGrad(PIXEL, (2, 2)), "float32 int64", None),
        (opset.HostCall(0, False, ((2,),), "float32"), "float32", "float32 float32"),
        (opset.HostCall(0, False, ((2,),), "float32"), "float64", None),
    ],
)
def test_types_follow_from_the_operands(op, operands, results):
    graph = Graph("float32")
    values = [graph.value((2, 2, 2, 2), dtype) for dtype in operands.split()]
    if results:
        assert [value.dtype for value in graph.add(op, *values)] == results.split()
    else:
        with pytest.raises(InternalError, match="does not fit"):
            graph.add(op, *values)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (opset.LRN(3, 1.0, 0.75, 1.0), [(1, 2, 2, 2)] * 2),
        (opset.LRN(-1, 1.0, 0.75, 1.0), [(1, 2, 2, 2)]),
        (opset.LRNGrad(3, 1.0, 0.75, 1.0), [(1, 2, 2, 2)]),
        (opset.Conv(PIXEL, 2), [(1, 4, 2, 2), (3, 2, 1, 1)]),
        (opset.Conv(Window((1, 1), (1, 1), (0, 0), (1, -1)), 1), [(1, 4, 2, 2), (3, 4, 1, 1)]),
        (opset.ConvDataGrad(PIXEL, 1, (2, 2)), [(1, 3, 2, 2), (3, 4, 0, 1)]),
        (opset.ConvWeightGrad(PIXEL, 3), [(1, 4, 2, 2), (1, 3, 2, 2)]),
        (opset.Softmax(2), [(2, 2)]),
        (opset.Uniform((3,), salt=-1), [(2,)]),
        (opset.Slice(0, 1, 2, 2), [(3,)]),
    ],
)
def test_settings_that_would_take_a_kernel_outside_its_operands_are_refused(op, shapes):
    with pytest.raises(InternalError, match="does not fit"):
        op.infer(shapes)
