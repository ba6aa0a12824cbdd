"""The passes over ops, on their printed IR. A made-up engine keeps them apart from any real one's choices."""

import re
from types import SimpleNamespace

import pytest

from caffec import proto
from caffec.backends import Backend, backends
from caffec.backends.cpu.device import CpuDevice
from caffec.backends.cpu.memory import array_of
from caffec.backends.cpu.reference import reference
from caffec.compiler.lowering.in_place import update_in_place
from caffec.compiler.lowering.layouts import assign_layouts
from caffec.compiler.pipeline import PASS_NAMES, Compiler
from caffec.ir import ops, opset
from caffec.ir.graph import Graph, Kind, Port
from caffec.ir.kernels import Engine, KernelTable
from caffec.ir.layout import ANY, Need, channels_last
from caffec.ir.options import Options
from caffec.ir.unit import Mode
from caffec.ir.window import Window
from caffec.layers import Expansion
from caffec.layers import layer as layer_type
from tests.compiler.nets import assert_close, build, conv, dense, given, gradients, layer, normal

PIXELS = Need(channels_last(4), dense=True)
picky = Engine("picky")
picky.kernel(opset.Conv, needs=lambda node: ([PIXELS, ANY], PIXELS), epilogue=True)(lambda *_: None)

IMAGE = given("data", 2, 3, 8, 8)
BLOCK = (
    IMAGE
    + conv("conv", "data")
    + layer("norm", "BatchNorm", "conv", "conv")
    + layer("scale", "Scale", "conv", "conv", "scale_param { bias_term: true }")
    + layer("relu", "ReLU", "conv", "conv")
)


def passes(text, mode=Mode.FORWARD, phase="TEST", engine=reference, optimize=True):
    """The IR after each pass."""
    net = build(text, phase, optimize=False)
    for each in net.graph.layers:
        each.engine = engine.name
    table = KernelTable([engine, reference], lambda _: engine.name, ("reference",))
    compiler = Compiler(net.info, table, Options(optimize=optimize, verify_passes=True), proto.new("SolverParameter"))
    texts = {}
    compiler.observe = lambda name, show: texts.update({name: show()})
    compiler.compile(*net.declared_units(mode))
    return texts


def lines(text, op, shape=""):
    """The lines of the main graph that apply `op`, to give something of that shape."""
    main = text[text.rindex("graph ") :]
    return [line.strip() for line in main.splitlines() if f" = {op} " in line and shape in line.split(" = ")[0]]


def arena(text):
    return int(re.findall(r"arena=(\d+)", text)[-1])


def test_every_pass_can_be_printed():
    assert list(passes(BLOCK)) == PASS_NAMES[PASS_NAMES.index("expand") :]


def test_bias_batch_norm_and_scale_fold_into_one_product_and_one_sum():
    ir = passes(BLOCK)
    assert len(lines(ir["simplify"], "map", "(2, 4, 8, 8)")) == 6
    product, total, relu = lines(ir["fold"], "map", "(2, 4, 8, 8)")
    assert (" * " in product, " + " in total, "max(" in relu) == (True, True, True)


def test_a_blob_that_is_read_twice_ends_a_fold():
    text = IMAGE + layer("a", "Bias", "data") + layer("b", "Bias", "a") + layer("c", "TanH", "a")
    ir = passes(text)
    assert ir["fold"] == ir["simplify"]


def test_weights_that_train_are_neither_folded_nor_hoisted():
    ir = passes(BLOCK, phase="TRAIN")
    assert ir["fold"] == ir["simplify"]
    assert 'param "scale/0"' in ir["hoist"]
    assert "derived" not in ir["hoist"]


def test_work_on_weights_alone_is_hoisted():
    prepare, main = passes(BLOCK)["hoist"].split("graph TEST forward {")
    assert "sqrt" in prepare
    assert "sqrt" not in main
    assert re.findall(r'= (param ".*"|derived)', main) == ['param "conv/0"', "derived", "derived"]


def test_unoptimised_programs_skip_the_optimisations():
    ir = passes(BLOCK, optimize=False)
    assert ir["fold"] == ir["simplify"]
    assert ir["fuse"] == ir["hoist"] == ir["lower"]


def test_a_chain_of_maps_becomes_one_loop():
    text = given("data", 5) + layer("a", "TanH", "data") + layer("b", "ReLU", "a") + layer("c", "AbsVal", "b")
    assert lines(passes(text)["fuse"], "map") == ["%1: (5) = map {abs(max(tanh(%0), 0))} engine=reference"]


def test_a_map_fuses_into_the_reduction_that_reads_it():
    ir = passes(given("a", 2, 3) + given("b", 2, 3) + layer("loss", "EuclideanLoss", "a b"))["fuse"]
    assert lines(ir, "map", "(2, 3)") == []
    assert "reduce {t0 = (%0 - %1); (t0 * t0)} fold=sum axes=[0,1]" in ir


def test_maps_become_the_epilogue_of_a_kernel_that_takes_one():
    ir = passes(BLOCK, engine=picky)["partition"]
    assert lines(ir, "map") == []
    assert re.search(r"then \{max\(\(\(it \* %\d\) \+ %\d\), 0\)\} engine=picky", lines(ir, "conv")[0])


chaining = Engine("chaining")
# It has no lone kernel but the one that leads the region.
chaining.kernel(opset.Conv)(lambda node, *arrays: reference.kernels.get("conv").bind(node.op, *arrays))


@chaining.region(opset.Conv, opset.Map, opset.AvePool, opset.Map, accepts=lambda node: node.operands[0].shape[0] > 1)
def _run_chain(node, *arrays):
    result, rest = None, list(arrays)
    for op, count in [(node.op, len(node.operands)), *node.tail]:
        operands, rest = [*([] if result is None else [result]), *rest[:count]], rest[count:]
        result = reference.kernels.get(op.name).bind(op, *operands)
        result = result[0] if isinstance(result, list) else result
    return result


class _ChainingDevice(CpuDevice):
    def _link(self, nodes, locate):
        def run():
            for node in nodes:
                arrays = [array_of(value, locate) for value in node.inputs]
                array_of(node.outputs[0], locate)[...] = chaining.kernels.get(node.pattern).bind(node, *arrays)

        return run


_CHAINING_TABLE = KernelTable([chaining, reference], lambda _: chaining.name, (reference.name,))
backends.add("chaining", Backend(lambda options: _CHAINING_TABLE, _ChainingDevice))


@pytest.mark.parametrize(
    ("batch", "observe", "pattern"),
    [(2, ["out"], "conv+map+ave_pool+map"), (2, ["out", "pool"], "conv"), (1, ["out"], "conv")],
    ids=["claimed", "a_value_inside_is_observed", "declined"],
)
def test_an_engine_claims_a_longer_region_by_its_pattern(batch, observe, pattern):
    text = (
        given("data", batch, 3, 8, 8)
        + given("other", batch, 4, 4, 4)
        + conv("conv", "data")
        + layer("relu", "ReLU", "conv", "conv")
        + layer("pool", "Pooling", "conv", fields="pooling_param { pool: AVE kernel_size: 2 stride: 2 }")
        + layer("out", "Eltwise", "other pool", fields="eltwise_param { coeff: [2, -1] }")
    )
    feed = {"data": normal(batch, 3, 8, 8), "other": normal(batch, 4, 4, 4, seed=1)}
    net, plain = build(text, backend="chaining"), build(text, optimize=False)
    assert_close(net.forward(feed, observe=observe).blobs, plain.forward(feed, observe=observe).blobs)
    ((_, program),) = net.programs
    claimed = [
        (each.op, *(op for op, _ in each.tail)) for each in program.main.instructions if each.engine == "chaining"
    ]
    assert ["+".join(op.name for op in ops) for ops in claimed] == [pattern]


def test_repeated_work_is_done_once():
    text = given("data", 5) + layer("a", "TanH", "data") + layer("b", "TanH", "data")
    ir = passes(text)
    assert (len(lines(ir["expand"], "map")), len(lines(ir["simplify"], "map"))) == (2, 1)


def test_layouts_change_only_at_the_ends_of_a_run_of_kernels():
    text = IMAGE + conv("a", "data") + layer("relu", "ReLU", "a", "a") + conv("b", "a", 5)
    ir = passes(text, engine=picky)["layout"]
    first, last = lines(ir, "map")
    assert re.fullmatch(r"%\d+: \(2, 3, 8, 8\) order=\[0,2,3,1\] = map \{%0\} engine=reference", first)
    assert re.fullmatch(r"%\d+: \(2, 5, 8, 8\) = map \{%\d+\} engine=reference", last)
    assert len(lines(ir, "conv", "order=[0,2,3,1]")) == 2


def test_the_parts_of_a_concat_are_written_in_place():
    text = IMAGE + layer("a", "TanH", "data") + layer("b", "AbsVal", "data") + layer("both", "Concat", "a b")
    ir = passes(text)["memory"]
    (whole,) = (int(offset) for offset in re.findall(r"@(\d+) = concat", ir))
    parts = re.findall(r"@(\d+)", " ".join(lines(ir, "map")))
    assert sorted(map(int, parts)) == [whole, whole + 3 * 8 * 8 * 4]


def test_slices_and_reshapes_copy_nothing():
    text = given("data", 4, 2, 3) + layer("flat", "Flatten", "data") + layer("cut", "Slice", "flat", "a b")
    ir = passes(text + layer("sum", "Eltwise", "a b"))["memory"]
    assert ir.count("engine=") == 1


@pytest.mark.parametrize("optimize", [False, True])
def test_memory_does_not_grow_with_depth(optimize):
    def chain(depth):
        return given("x0", 16, 64) + "".join(dense(f"x{n + 1}", f"x{n}", 64) for n in range(depth))

    shallow, deep = (arena(passes(chain(depth), optimize=optimize)["memory"]) for depth in (2, 12))
    assert shallow == deep == 2 * 16 * 64 * 4


def test_a_map_takes_over_the_memory_of_its_input():
    assert arena(passes(given("data", 1024) + layer("a", "TanH", "data"))["memory"]) == 4096


def test_a_step_stores_no_gradient_and_computes_none_for_the_data():
    ir = passes(IMAGE + conv("conv", "data", fields="loss_weight: 1"), Mode.STEP, "TRAIN")["memory"]
    assert 'param "conv/0" <-' in ir
    assert "gradient" not in ir
    assert "conv_data_grad" not in ir


def test_an_lstm_does_not_grow_with_its_steps_and_multiplies_its_inputs_once():
    def lstm(length):
        fields = "recurrent_param { num_output: 5 } loss_weight: 1"
        text = given("x", length, 2, 7) + given("cont", length, 2) + layer("h", "LSTM", "x cont", fields=fields)
        return passes(text, Mode.GRADIENTS, "TRAIN")["simplify"]

    short, long = lstm(4), lstm(12)
    assert long.count("\n") == short.count("\n")
    assert long.count(" = scan ") == 2
    assert len(lines(long, "matmul", "(24, 20)")) == len(lines(long, "matmul", "(20, 7)")) == 1
    assert len(lines(long, "matmul", "(20, 5)")) == 1


def test_an_lstm_keeps_no_gates_without_a_backward_pass():
    fields = "recurrent_param { num_output: 5 }"
    ir = passes(given("x", 6, 2, 7) + given("cont", 6, 2) + layer("h", "LSTM", "x cont", fields=fields))["simplify"]
    (scan,) = [line for line in ir.splitlines() if " = scan " in line]
    assert scan.count("(6, 2, 5)") == 1


def _affine(kind, name, bottom, axis=1):
    return layer(name, kind, bottom, fields=f'{kind.lower()}_param {{ axis: {axis} filler {{ type: "gaussian" }} }}')


def _permute(name, bottom, order):
    return layer(name, "Permute", bottom, fields=f"permute_param {{ order: {order} }}")


CUBE = given("data", 2, 3, 3, 3)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CUBE + conv("a", "data") + layer("b", "BatchNorm", "a") + _affine("Scale", "c", "b"), id="mean"),
        pytest.param(CUBE + _affine("Scale", "a", "data") + _affine("Scale", "c", "a", axis=2), id="other_axes"),
        pytest.param(CUBE + _affine("Scale", "a", "data") + _affine("Bias", "c", "a"), id="scale_and_shift"),
    ],
)
def test_folding_changes_no_result(text):
    def results(optimize):
        net = build(text, optimize=optimize)
        for number, param in enumerate(net.info.params):
            net.weights.assign(param, 0.5 + abs(normal(*param.shape, seed=number)))
        return net.forward({"data": normal(2, 3, 3, 3)}).blobs

    assert_close(results(True), results(False))


def test_an_observed_blob_ends_a_fold():
    net = build(CUBE + _affine("Scale", "a", "data") + _affine("Scale", "b", "a"))
    net.forward({"data": normal(2, 3, 3, 3)}, observe=["a", "b"])
    ((_, program),) = net.programs
    assert not program.prepare.instructions


def test_two_transposes_merge_in_the_right_order():
    net, x = build(CUBE + _permute("a", "data", [0, 2, 1, 3]) + _permute("b", "a", [0, 1, 3, 2])), normal(2, 3, 3, 3)
    assert_close(net.forward({"data": x}).blobs, {"b": x.transpose(0, 2, 3, 1)})


@layer_type("TwoResultsFromWeights")
def _two_results_from_weights(site, x):
    maxima, places = ops.max_pool(site.constant([[[[5, 7]]]]), Window((1, 2), (1, 1), (0, 0), (1, 1)), (1, 1))
    return Expansion(x * maxima + ops.cast(places, x.dtype) * x * x)


def test_each_result_of_a_hoisted_op_has_a_variable_of_its_own():
    net = build(given("data", 1, 1, 1, 1) + layer("y", "TwoResultsFromWeights", "data"))
    assert net.forward({"data": [[[[2]]]]}).blobs["y"].item() == 2 * 7 + 1 * 4


def test_a_variable_that_is_read_after_its_new_value_is_made_is_written_last():
    graph, port = Graph("float32"), Port(Kind.PARAM, "w")
    old = graph.input(port, (3,))
    graph.outputs[port] = old + 1
    graph.outputs[Port(Kind.BLOB, "y")] = old * 2
    job = SimpleNamespace(
        table=KernelTable([reference], lambda _: reference.name, (reference.name,)), options=Options()
    )
    for node in graph.nodes:
        job.table.bind(node)
    assign_layouts.run(graph, job)
    update_in_place.run(graph, job)
    assert len(graph.nodes) == 3
    assert graph.outputs[port].producer is graph.nodes[-1]


def _branch(name, activation="ReLU"):
    return conv(name, "data") + layer(f"{name}_relu", activation, name, name)


POOLED = layer("pool", "Pooling", "x", fields="pooling_param { pool: MAX kernel_size: 3 stride: 2 }")
JOINED = layer("x", "Concat", "a b")
MASKS = {
    "a concat": (_branch("a") + _branch("b") + JOINED + conv("pool", "x"), ["(2, 8, 8, 8)"]),
    "pooling": (_branch("x") + POOLED, ["(2, 4, 4, 4)"]),
    "a concat and pooling": (_branch("a") + _branch("b") + JOINED + POOLED, ["(2, 8, 4, 4)"]),
    "a part without a mask": (_branch("a") + _branch("b", "TanH") + JOINED + POOLED, ["(2, 4, 8, 8)"]),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_move_up_the_gradient_and_change_no_result(name):
    layers, shapes = MASKS[name]
    text, printed = IMAGE + layers + dense("y", "pool") + layer("loss", "Reduction", "y", fields="loss_weight: 1"), {}
    moved = build(text, "TRAIN", observe_passes=lambda each, listing: printed.update({each: listing()}))
    plain = build(text, "TRAIN", optimize=False)
    for net in (moved, plain):
        net.accumulate_gradients({"data": normal(2, 3, 8, 8)})
    assert re.findall(r"(\(.*\)) = map \{\(0 < ", printed["simplify"]) == shapes
    assert_close(gradients(moved), gradients(plain))
