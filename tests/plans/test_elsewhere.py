"""A plan whose programs do not suit is compiled again, and one whose file goes away does no harm."""

import dataclasses
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import caffec
from caffec.api.model import Model
from caffec.api.nets import open_trained
from caffec.api.planning import read_plan
from caffec.compiler.pipeline import Compiler
from caffec.layers import layer_types
from caffec.runtime.loading import save_weights
from tests.compiler.nets import build, dense, given, layer, normal
from tests.plans import nets
from tests.training import samples
from tests.training.samples import refusal

# Its weights are large enough to stay in the file.
NET = given("data", 2, 200) + dense("fit", "data", 200)
FEED = {"data": normal(2, 200)}


@pytest.fixture
def compiled(monkeypatch):
    """The units that have been compiled."""
    units, compile_unit = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *args: units.append(args[1]) or compile_unit(*args))
    return units


def write_plan(path, factor=1):
    """Gives what it must compute."""
    net = build(NET)
    weights, bias = (factor * array for array in samples.live_weights(net))
    for param, array in zip(net.info.params, (weights, bias), strict=True):
        net.weights.assign(param, array)
    save_weights(net, "w.caffemodel")
    Path("net.prototxt").write_text(NET)
    caffec.compile("net.prototxt", weights="w.caffemodel", phase="TEST").save(path)
    return [FEED["data"] @ weights.T + bias]


def results(model):
    return list(model.run(FEED).values())


@pytest.mark.parametrize(
    ("options", "header"),
    [
        ({}, {}),
        ({"instruction_set": "generic"}, {}),
        ({"backend": "guarded"}, {}),
        ({"dtype": "float64"}, {}),
        ({"optimize": False}, {}),
        ({}, {"release": "0.0.1"}),
    ],
)
def test_anything_but_what_it_was_compiled_for_compiles_again(options, header, compiled):
    import tests.native.guarded  # noqa: F401 (it registers the backend)

    expected, plan = write_plan("a.plan"), read_plan("a.plan")
    plan.compiled["TEST"] = plan.compiled["TEST"]._replace(**header)
    compiled.clear()
    model = Model(open_trained(plan, "TEST", dataclasses.replace(plan.options, **options), None), plan)
    samples.assert_close(results(model), expected, 1e-5)
    assert len(compiled) == bool(options or header)


@pytest.mark.parametrize("change", ["solver", "data"])
def test_another_solver_or_data_set_trains_as_from_the_prototxt(change, compiled):
    fields = f"{samples.FIXED} max_iter: 3 random_seed: 1"
    assert samples.caffec(f"compile {samples.write_solver(fields)}") == 0
    if change == "solver":
        samples.write_solver(f"{fields} momentum: 0.5 weight_decay: 0.1")
    else:
        samples.write_rows(normal(12, 7))
    compiled.clear()
    assert samples.caffec("run solver.plan train --solver solver.prototxt") == 0
    assert compiled
    os.rename("run_iter_3.caffemodel", "planned.caffemodel")
    assert samples.caffec("train --solver solver.prototxt") == 0
    samples.assert_equal(*map(samples.stored_weights, ("planned.caffemodel", "run_iter_3.caffemodel")))


def test_an_error_of_a_stored_program_points_into_the_net(compiled):
    Path("net.prototxt").write_text(nets.SEQUENCES)
    caffec.compile("net.prototxt", phase="TEST").save("a.plan")
    compiled.clear()
    feed = {"data": np.zeros((3, 2)), "cont": np.zeros((3, 2)), "label": np.full((3, 2), 5)}
    message = refusal(caffec.load("a.plan").run, feed).render()
    assert not compiled
    assert "index-out-of-range" in message
    assert "--> a.plan/net.prototxt:" in message
    assert 'name: "loss"' in message


def test_a_missing_plugin_is_named(monkeypatch):
    Path("net.prototxt").write_text(nets.REGIONS)
    caffec.compile("net.prototxt", phase="TEST").save("a.plan")
    with monkeypatch.context() as patch:
        patch.delitem(layer_types._entries, "OpsOfNoStockLayer")
        message = refusal(caffec.load, "a.plan").render()
    assert '"OpsOfNoStockLayer"' in message
    assert "--> a.plan/net.prototxt:" in message
    monkeypatch.delitem(caffec.ir.opset.op_types, "region_align")
    assert '"region_align"' in refusal(caffec.load, "a.plan").message


@pytest.mark.parametrize(
    "event",
    [
        pytest.param(lambda: os.rename("a.plan", "b.plan"), id="renamed"),
        pytest.param(lambda: os.remove("a.plan"), id="deleted"),
        pytest.param(lambda: os.utime("a.plan", (1, 1)), id="touched"),
        pytest.param(lambda: write_plan("a.plan", 2), id="compiled_again"),
        pytest.param(lambda: read_plan("a.plan").save("a.plan"), id="saved_over_itself"),
    ],
)
def test_mapped_weights_outlive_the_file(event):
    expected, model = write_plan("a.plan"), caffec.load("a.plan")
    assert any(model._net.weights.data(param).is_mapped for param in model._net.info.params)
    event()
    copy = pickle.loads(pickle.dumps(model))
    samples.assert_close(results(model), expected, 1e-5)
    samples.assert_equal(results(copy), results(model))


@pytest.mark.parametrize("how", ["emptied", "other_weights", "other_weights_same_time"])
def test_a_plan_that_is_overwritten_in_place_is_an_error(how):
    expected, _ = write_plan("a.plan"), write_plan("other.plan", 2)
    plan, used, unused, before = read_plan("a.plan"), caffec.load("a.plan"), caffec.load("a.plan"), os.stat("a.plan")
    used.run(FEED)
    Path("a.plan").write_bytes(b"" if how == "emptied" else Path("other.plan").read_bytes())
    if how == "other_weights_same_time":
        os.utime("a.plan", ns=(before.st_atime_ns, before.st_mtime_ns))
    for use in (lambda: unused.run(FEED), lambda: pickle.dumps(unused), lambda: caffec.load(plan)):
        assert refusal(use).code == "changed-file"
    assert refusal(plan.save, "b.plan").code == "changed-file"
    # It has packed its weights, and needs the file no more.
    samples.assert_close(results(used), expected, 1e-5)


def test_weights_that_a_layer_adapts_are_not_read_from_a_file_that_has_been_emptied():
    text = given("data", 1, 3, 2, 2) + layer("norm", "BN", "data", fields="bn_param { frozen: true }")
    Path("net.prototxt").write_text(text)
    save_weights(build(text), "w.caffemodel")
    caffec.compile("net.prototxt", weights="w.caffemodel", phase="TEST").save("a.plan")
    plan = read_plan("a.plan")
    Path("a.plan").write_bytes(b"")
    assert refusal(caffec.load, plan).code == "changed-file"
