"""The update writes the packed weights, and no pass ever reads a copy that is out of date."""

import sys
import types

import numpy as np
import pytest

import caffe
from caffec.compiler.optimisation import keep_packed
from caffec.diagnostics import Diagnostic
from caffec.ir.graph import Section
from caffec.ir.opset import Packing
from caffec.ir.unit import Mode
from caffec.runtime.linking import Preparation
from tests.compiler.nets import given, layer
from tests.training.samples import FILLERS, assert_equal, write_solver

FIELDS = 'base_lr: 0.002 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.01 random_seed: 1 max_iter: 99 '


def conv(name, bottom, settings, more="", kind="Convolution"):
    return layer(name, kind, bottom, fields=f"{more} convolution_param {{ {settings} {FILLERS} }}")


def net_text(size=12, middle=None):
    """It has every kind of packing: direct, grouped, Winograd's, depthwise, transposed, and large enough to stream."""
    return (
        given("x", 2, 3, size, size)
        + conv("first", "x", "num_output: 32 kernel_size: 3 pad: 1")
        + (middle or layer("middle", "TanH", "first"))
        + conv("square", "middle", "num_output: 32 kernel_size: 3 pad: 1", 'param { name: "tied" }')
        + conv("twin", "square", "num_output: 32 kernel_size: 3 pad: 1", 'param { name: "tied" }')
        + conv("frozen", "twin", "num_output: 40 kernel_size: 1", "param { lr_mult: 0 }")
        + conv("each", "frozen", "num_output: 40 group: 40 kernel_size: 3")
        + conv("wide", "each", "num_output: 420 group: 2 kernel_size: 5 stride: 2")
        + conv("up", "wide", "num_output: 17 kernel_size: 2 stride: 2", kind="Deconvolution")
        + layer("loss", "Reduction", "up", fields="loss_weight: 0.01 reduction_param { operation: SUMSQ }")
    )


def feed(solver, size=12):
    blob = solver.net.blobs["x"]
    blob.reshape(2, 3, size, size)
    blob.data[...] = np.random.default_rng(size).standard_normal(blob.data.shape)


def solver_for(fields="", **keywords):
    solver = caffe.get_solver(write_solver(FIELDS + fields, net_text(**keywords)))
    feed(solver, keywords.get("size", 12))
    return solver


def packing_sections(solver, mode=Mode.STEP):
    """For each layer, where in the program its weights are packed."""
    sections = {}
    for graph in solver.net._live.net.graphs(mode):
        for node in graph.nodes:
            if isinstance(node.op, Packing):
                sections.setdefault(node.role.layer.name, set()).add(node.role.section)
    return sections


@pytest.fixture
def preparations(monkeypatch):
    """Each run of one."""
    seen, run = [], Preparation.run
    monkeypatch.setattr(Preparation, "run", lambda self: seen.append(self) or run(self))
    return seen


def test_only_the_update_packs_and_it_leaves_frozen_weights_alone():
    moving = "first", "square", "each", "wide", "up"
    assert packing_sections(solver_for()) == {name: {Section.UPDATE} for name in moving}


def test_weights_that_many_pixels_read_are_not_kept():
    sections = packing_sections(solver_for(size=32))
    assert sections["frozen"] == sections["each"] == {Section.FORWARD, Section.BACKWARD}
    assert sections["wide"] == {Section.UPDATE}


def test_steps_need_no_preparation_after_the_first(preparations):
    solver = solver_for("test_iter: 1 test_interval: 2")
    solver.step(3)
    solver.step(2)
    for_tests, for_steps, *later = preparations
    assert for_steps is not for_tests
    assert later == [for_tests] * 2


def test_the_passes_of_an_iter_size_share_one_packing(preparations):
    solver = solver_for("iter_size: 3")
    solver.step(2)
    assert len(preparations) == 2
    assert not packing_sections(solver, Mode.GRADIENTS)


def _edit(solver):
    for name in "square", "frozen", "wide":
        solver.net.params[name][0].data[...] *= 0.5
        solver.step(1)


def _edit_in_a_callback(solver):
    def clip():
        for blobs in solver.net.params.values():
            np.clip(blobs[0].data, -0.05, 0.05, out=blobs[0].data)

    solver.add_callback(clip, lambda: None)


def _restore(solver):
    solver.snapshot()
    solver.step(2)
    solver.restore("run_iter_2.solverstate")


def _fail(solver):
    solver.net.blobs["x"].data[0] = np.nan
    with pytest.raises(Diagnostic):
        solver.step(1)
    feed(solver)


def _change_sizes(solver):
    for size in 32, 12, 20, 32, 12:
        feed(solver, size)
        solver.step(1)


def _update_by_hand(solver):
    solver.net.clear_param_diffs()
    solver.net.forward()
    solver.net.backward()
    solver.apply_update()


def _look_at_a_diff(solver):
    solver.net.params["frozen"][1].data[0] += solver.net.params["wide"][0].diff.sum()


def _let_another_solver_train(solver):
    other = solver_for()
    other.net.share_with(solver.net)
    for each in other, solver, other:
        each.step(1)


@pytest.mark.parametrize("fields", ["", "iter_size: 2"])
@pytest.mark.parametrize(
    "interlude",
    [
        _edit,
        _edit_in_a_callback,
        _restore,
        _fail,
        _change_sizes,
        _update_by_hand,
        _look_at_a_diff,
        _let_another_solver_train,
    ],
)
def test_training_gives_the_bits_that_it_gives_with_nothing_kept(interlude, fields, monkeypatch, tmp_path):
    def train(folder):
        folder.mkdir()
        monkeypatch.chdir(folder)
        solver = solver_for(fields)
        solver.step(2)
        interlude(solver)
        solver.step(2)
        return [blob.data.copy() for blobs in solver.net.params.values() for blob in blobs]

    kept = train(tmp_path / "kept")
    monkeypatch.setattr(keep_packed, "_MAX_BYTES", 0)
    assert_equal(kept, train(tmp_path / "plain"))


def test_later_layers_see_what_a_python_layer_does_to_their_weights_during_the_pass(monkeypatch):
    class Prune(caffe.Layer):
        def setup(self, bottom, top):
            pass

        def reshape(self, bottom, top):
            top[0].reshape(*bottom[0].data.shape)

        def forward(self, bottom, top):
            top[0].data[...] = bottom[0].data
            for array in pruned:
                array[...] = 0

        def backward(self, top, propagate_down, bottom):
            bottom[0].diff[...] = top[0].diff

    pruned = []
    monkeypatch.setitem(sys.modules, "pruning", types.SimpleNamespace(Prune=Prune))
    solver = solver_for(
        middle=layer("middle", "Python", "first", fields='python_param { module: "pruning" layer: "Prune" }')
    )
    solver.step(1)
    assert solver.net.blobs["loss"].data > 0
    pruned += [blob.data for blob in solver.net.params["up"]]
    solver.step(1)
    assert solver.net.blobs["loss"].data == 0
