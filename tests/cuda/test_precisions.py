"""The conformance table on tensor cores, within the bounds that `caffec check` derives from each type."""

import dataclasses
import functools

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from caffec.export.checking.bounds import Bounds, measure
from caffec.export.checking.checker import PRODUCTS
from caffec.ir import opset
from caffec.ir.graph import Kind
from caffec.ir.layout import channels_last
from caffec.ir.options import PRODUCT_ULPS, Options
from caffec.ir.unit import Mode
from tests.conformance.case import Case
from tests.conformance.engines import REFERENCE, Engine
from tests.conformance.oracle import expected_after_reshape, expected_results
from tests.conformance.runner import Runner, full_results, fused_runner
from tests.conformance.table import entries
from tests.conformance.trial import reshaped_trial_of, trial_of
from tests.cuda.harness import WITH_PRODUCT, convolution_text, make_net, normal
from tests.cuda.host_gpu.machine import machine
from tests.reference.closeness import relative_error

# Without --full-cuda, one in so many of the cases that have a product, and the precisions take turns.
SAMPLING = 8


def pytest_generate_tests(metafunc):
    if "entry" in metafunc.fixturenames:
        pairs = [(entry, precision) for entry in entries(Case) for precision in PRODUCT_ULPS]
        if not metafunc.config.getoption("full_cuda"):
            pairs = [pair for pair in pairs if "num_output" in pair[0].layers][:: SAMPLING * len(PRODUCT_ULPS) + 1]
        metafunc.parametrize(("entry", "precision"), pairs, ids=str)


def test_case(any_gpu, entry, precision):
    engine = Engine(precision, Options("cuda", precision=precision, verify_passes=True))
    trial, expected = trial_of(entry), expected_results(entry)
    runner = Runner(trial, engine)

    def check(run, trial, expected):
        def rerun(perturb, dtype):
            reference = Engine(dtype, dataclasses.replace(REFERENCE.options, dtype=dtype))
            moved = {name: {k: perturb(x) for k, x in getattr(trial, name).items()} for name in ("bottoms", "params")}
            return full_results(Runner(trial_of(entry), reference), dataclasses.replace(trial, **moved))

        actual = run(trial)
        nodes = [node for graph in runner.net.graphs(Mode.FORWARD) for node in graph.nodes]
        has_products = any(isinstance(node.op, PRODUCTS) for node in nodes)
        bounds = Bounds.of(engine.options, has_products, is_finite=True, is_whole_net=entry.layers.count("type:") > 1)
        errors = measure(actual, {name: np.asarray(expected[name], np.float64) for name in actual}, bounds, rerun)
        assert errors and not {name: error for name, error in errors.items() if error.share > 1}

    trains = entry.case.backward and precision != "fp16"
    run = runner.forward_backward if trains else runner.forward
    check(runner.forward, trial, expected)
    if trains:
        check(run, trial, expected)
        check(fused_runner(trial, engine).accumulate, trial, expected)
    if reshaped := reshaped_trial_of(entry):
        check(run, reshaped, expected_after_reshape(entry))


@pytest.mark.parametrize("precision", PRODUCT_ULPS)
def test_products_are_rounded_to_the_type(host_gpu, precision):
    text, feed = convolution_text((8, 64, 6, 6)) + WITH_PRODUCT, {"x": normal(8, 64, 6, 6)}
    exact = make_net(text, backend="cpu", dtype="float64", optimize=False).forward(feed).blobs
    for name, blob in make_net(text, precision=precision).forward(feed).blobs.items():
        assert blob.dtype == np.float32
        assert 1 / 16 < relative_error(blob, exact[name]) / PRODUCT_ULPS[precision] < 2


@pytest.mark.parametrize(("precision", "dtype", "unit"), [("tf32", "float32", 4), ("bf16", "bfloat16", 8)])
def test_a_step_pads_channels_and_keeps_its_variables_in_float32(precision, dtype, unit):
    text = convolution_text((2, 3, 6, 6)).replace("num_output: 4", "num_output: 5").replace('"y"', '"y" loss_weight: 1')
    (graph,) = make_net(text, precision=precision).graphs(Mode.STEP)
    convolutions = [node for node in graph.nodes if isinstance(node.op, opset.Convolution)]
    values = [value for node in convolutions for value in (*node.inputs, *node.outputs)]
    assert len(convolutions) == 2
    assert {(x.dtype, x.layout.order, x.shape[1] % unit) for x in values} == {(dtype, channels_last(4), 0)}
    assert {port.kind for port in graph.outputs} >= {Kind.PARAM, Kind.HISTORY}
    assert {value.dtype for value in graph.outputs.values()} == {"float32"}


def test_what_a_precision_cannot_do(host_gpu):
    def code(action, **options):
        with pytest.raises(Diagnostic) as caught:
            action(make_net("force_backward: true" + convolution_text(), **options))
        return caught.value.code

    feed = {"x": normal(2, 4, 6, 6)}
    assert code(lambda net: net.step(0.1, 0, feed), precision="fp16") == "inference-only"
    infer = functools.partial(code, lambda net: net.forward(feed), precision="bf16")
    assert infer(backend="cpu") == infer(dtype="float64") == "bad-option"
    with host_gpu.context() as patch:
        patch.setitem(make_net(convolution_text()).device.gpu.properties, "major", 7)
        patch.setattr(machine, "major", 7)
        assert infer() == "unsupported-gpu"
