"""Blobs that are computed late show the pass that they belong to, and computing them changes nothing."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe import _context
from caffec.backends.cpu.memory import HostMemory
from caffec.ir.options import Options
from caffec.ir.unit import Mode
from caffec.runtime.executor import Executor
from caffec.runtime.variables import Checkpoint

DENSE = 'inner_product_param { num_output: 4 weight_filler { type: "gaussian" } }'
NET = f"""
layer {{ name: "data" type: "Input" top: "x" input_param {{ shape {{ dim: 3 dim: 4 }} }} }}
layer {{ name: "a" type: "InnerProduct" bottom: "x" top: "a" {DENSE} }}
layer {{ name: "norm" type: "BatchNorm" bottom: "a" top: "norm" }}
layer {{ name: "drop" type: "Dropout" bottom: "norm" top: "drop" }}
layer {{ name: "twice" type: "Power" bottom: "drop" top: "y" power_param {{ scale: 2 }} loss_weight: 1 }}
"""
RECURRENT = """
layer { name: "data" type: "Input" top: "x" top: "go"
        input_param { shape { dim: 2 dim: 1 dim: 3 } shape { dim: 2 dim: 1 } } }
layer { name: "h" type: "LSTM" bottom: "x" bottom: "go" top: "h"
        recurrent_param { num_output: 2 weight_filler { type: "gaussian" } } }
layer { name: "twice" type: "Power" bottom: "h" top: "y" power_param { scale: 2 } }
"""


def open_net(text=NET, phase=caffe.TRAIN):
    Path("net.prototxt").write_text(text)
    net = caffe.Net("net.prototxt", phase)
    net.blobs["x"].data[...] = np.random.default_rng(0).normal(size=net.blobs["x"].shape)
    return net


def open_solver():
    open_net()
    Path("solver.prototxt").write_text('net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" weight_decay: 0.1')
    return caffe.SGDSolver("solver.prototxt")


@pytest.fixture
def units(monkeypatch):
    """Every unit that runs."""
    seen, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda self, unit, *rest: seen.append(unit) or run(self, unit, *rest))
    return seen


def test_a_late_read_repeats_the_dropout_mask_and_leaves_the_statistics():
    net = open_net()
    for passes in (1, 2):
        y = net.forward()["y"]
        np.testing.assert_allclose(2 * net.blobs["drop" if passes == 1 else "norm"].data * (y != 0) * passes, y, 1e-5)
    assert net.params["norm"][2].data == pytest.approx(1.999)


def test_a_recurrent_backward_pass_uses_cont_as_the_forward_pass_saw_it():
    nets = [open_net(RECURRENT.replace('top: "y"', 'top: "y" loss_weight: 1')) for _ in range(2)]
    nets[1].share_with(nets[0])
    gradients = []
    for net, later in zip(nets, (1, 0), strict=True):
        net.clear_param_diffs()
        net.blobs["x"].data[...] = net.blobs["go"].data[...] = 1
        net.forward()
        net.blobs["go"].data[...] = later
        net.backward()
        gradients.append(net.params["h"][0].diff.copy())
    assert gradients[0].any()
    np.testing.assert_array_equal(*gradients)


def test_a_late_read_starts_from_the_recurrent_state_of_its_pass():
    nets = [open_net(RECURRENT, caffe.TEST) for _ in range(2)]
    nets[1].share_with(nets[0])
    for net in nets:
        net.blobs["go"].data[...] = 1
        first = net.forward()["y"].copy()
        second = net.forward()["y"]
    assert not np.allclose(first, second)
    np.testing.assert_allclose(2 * nets[1].blobs["h"].data, second, 1e-5)
    np.testing.assert_array_equal(nets[1].forward()["y"], nets[0].forward()["y"])


def test_edits_after_a_pass_do_not_reach_a_late_read():
    net = open_net()
    x, weights = net.blobs["x"].data, net.params["a"][0].data
    expected = x @ weights.T
    net.forward()
    x[...] = weights[...] = 7
    np.testing.assert_allclose(net.blobs["a"].data, expected, 1e-5, 1e-6)


def test_a_slice_of_a_view_stays_live_both_ways():
    net = open_net(phase=caffe.TEST)
    row, column = net.params["a"][0].data[1], net.blobs["a"].data.T[1]
    for value in (1, 2):
        row[...] = value
        net.forward()
        np.testing.assert_allclose(column, value * net.blobs["x"].data.sum(axis=1), 1e-5)


def test_a_pass_gives_out_only_what_the_script_keeps_reading(units):
    net = open_net(phase=caffe.TEST)
    net.forward()
    assert [blob.data.shape for blob in net.blobs.values()] == [(3, 4)] * 5
    # The pass, a replay for the first blob that was missing, and one for all the rest.
    assert len(units) == 3
    for _ in range(3):
        units.clear()
        net.forward()
        net.blobs["a"].data.sum()
    assert [(unit.mode, unit.observe) for unit in units] == [(Mode.FORWARD, ("a", "y"))]


def test_the_tape_is_recorded_once_backward_is_a_habit(units):
    net = open_net()
    for _ in range(2):
        net.forward()
        net.backward()
    assert [unit.mode for unit in units] == [Mode.FORWARD, Mode.RECORD, Mode.BACKWARD, Mode.RECORD, Mode.BACKWARD]


def test_steps_are_fused_until_a_view_needs_more(units):
    solver = open_solver()
    for _ in range(3):
        solver.step(1)
        float(solver.net.blobs["y"].data.sum() + solver.net.params["a"][0].data.sum())
    assert [unit.mode for unit in units] == [Mode.STEP] * 3
    update, weights = solver.net.params["a"][0].diff, solver.net.params["a"][0].data.copy()
    units.clear()
    solver.step(1)
    assert [unit.mode for unit in units] == [Mode.GRADIENTS, Mode.UPDATE]
    np.testing.assert_allclose(weights - update, solver.net.params["a"][0].data, 1e-5)


def test_apply_update_uses_the_diffs_and_the_rate_that_a_script_sets():
    solver = open_solver()
    blob = solver.net.params["a"][0]
    blob.data[...], blob.diff[...], solver.param.base_lr = 0, 3, 0.5
    solver.apply_update()
    assert (solver.iter, solver.lr, np.unique(blob.data).tolist()) == (1, 0.5, [-1.5])


def test_a_seed_repeats_weights_and_masks():
    results = []
    for seed in (1, 1, 2):
        caffe.set_random_seed(seed)
        results.append(open_net().forward()["y"].tolist())
    assert results[0] == results[1] != results[2]


def test_views_survive_a_change_of_device(monkeypatch):
    """Other options stand in for a GPU: the weights move to new memory, and the script's views become mirrors."""
    net, other = open_net(phase=caffe.TEST), open_net(phase=caffe.TEST)
    other.share_with(net)
    weights, x = net.params["a"][0].data, net.blobs["x"].data
    other.forward()
    for value, options in enumerate([Options(optimize=False), Options()], 1):
        monkeypatch.setattr(_context, "options", lambda options=options: options)
        net.forward()
        weights[...] = value
        np.testing.assert_allclose(net.forward(["a"])["a"][:, 0], value * x.sum(axis=1), 1e-5)
    np.testing.assert_allclose(other.forward(["a"])["a"], net.blobs["a"].data, 1e-5)


def test_passes_leave_no_copies_of_the_weights_behind():
    solver = open_solver()
    counts = []
    for _ in range(2):
        for _ in range(5):
            solver.step(1)
        counts.append(sum(isinstance(each, HostMemory | Checkpoint) for each in gc.get_objects()))
    assert counts[1] <= counts[0]


def use_net():
    net = open_net()
    for _ in range(2):
        net.forward(), net.blobs["a"].data, net.params["a"][0].data, net.backward(), net.blobs["a"].diff
    return net, net._live.net


def use_solver():
    solver = open_solver()
    solver.step(2), solver.net.params["a"][0].diff, solver.step(1)
    return solver, solver.net._live.net


@pytest.mark.parametrize("use", [use_net, use_solver])
def test_what_is_dropped_is_freed_at_once(use):
    gc.disable()
    try:
        owner, net = use()
        parts = [net, net.hosts, net.executor._arena, net.weights.data(net.info.params[0]).memory, net.device]
        references = [weakref.ref(part) for part in parts]
        del owner, net, parts
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def test_a_blob_outlives_its_net():
    net = open_net(phase=caffe.TEST)
    expected, blob = net.blobs["x"].data @ net.params["a"][0].data.T, net.blobs["a"]
    net.forward()
    del net
    np.testing.assert_allclose(blob.data, expected, 1e-5, 1e-6)


def test_a_seed_reaches_the_layers_of_a_net_that_exists():
    noise = """layer { name: "noise" type: "DummyData" top: "noise"
        dummy_data_param { shape { dim: 6 } data_filler { type: "gaussian" } } }"""
    net = open_net(NET + noise)

    def draws(seed):
        caffe.set_random_seed(seed)
        return [np.append(out["noise"], out["y"] != 0).tolist() for out in (net.forward() for _ in range(2))]

    first, other, again = draws(1), draws(2), draws(1)
    assert first == again
    assert len({str(each) for each in first + other}) == 4


def test_a_large_output_is_written_where_the_blob_is():
    net = open_net(NET.replace("dim: 3", "dim: 70000"), caffe.TEST)
    addresses = []
    for rows in (70000, 70000, 68000, 71000):
        net.blobs["x"].reshape(rows, 4)
        net.blobs["x"].data[...] = x = np.random.default_rng(len(addresses)).normal(size=(rows, 4))
        net.forward(end="a")
        np.testing.assert_allclose(net.blobs["a"].data, x @ net.params["a"][0].data.T, atol=1e-5)
        addresses.append(net.blobs["a"].data.ctypes.data)
    assert addresses[0] == addresses[1] == addresses[2]
