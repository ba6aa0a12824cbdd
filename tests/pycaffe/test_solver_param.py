"""Setting a field of `solver.param` takes effect or raises."""

import copy
from pathlib import Path

import pytest
from google.protobuf import text_format

import caffe
from caffec.diagnostics import Diagnostic
from tests.training import samples
from tests.training.samples import assert_equal, stored_weights

START = 'base_lr: 0.05 lr_policy: "fixed" momentum: 0.5 random_seed: 1 max_iter: 9'


@pytest.fixture
def solver():
    samples.write_rows()
    return caffe.get_solver(samples.write_solver(START))


def weights(solver):
    return [blob.data.copy() for blob in solver.net.params["fit"]]


@pytest.mark.parametrize("in_callback", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"momentum": 0.9, "weight_decay": 0.3, "regularization_type": "L1", "clip_gradients": 0.5},
        {"lr_policy": "step", "stepsize": 3, "gamma": 0.1, "base_lr": 0.2, "iter_size": 2},
    ],
)
def test_a_change_is_that_of_resuming_with_another_file(solver, fields, in_callback):
    def change():
        for name, value in fields.items():
            setattr(solver.param, name, value)

    solver.step(2)
    solver.snapshot()
    solver.add_callback(change, lambda: None) if in_callback else change()
    solver.step(3)
    Path("other.prototxt").write_text(text_format.MessageToString(copy.deepcopy(solver.param)))
    other = caffe.get_solver("other.prototxt")
    other.restore("run_iter_2.solverstate")
    other.step(3)
    samples.assert_close(weights(solver), weights(other), 1e-6)
    assert all(getattr(other.param, name) == pytest.approx(value) for name, value in fields.items())


def test_the_loop_follows_its_fields(solver):
    solver.param.lr_policy, solver.param.gamma, solver.param.snapshot_prefix = "multistep", 0.5, "moved"
    solver.param.stepvalue.append(2)
    solver.param.max_iter = 3
    solver.solve()
    assert solver.lr == pytest.approx(0.025)
    assert_equal(stored_weights("moved_iter_3.caffemodel"), weights(solver))


def test_what_cannot_take_effect_raises_and_changes_nothing(solver):
    for name, value in {"type": "Adam", "net": "other", "random_seed": 2, "solver_mode": 0}.items():
        with pytest.raises(Diagnostic, match=f"`{name}` cannot change"):
            setattr(solver.param, name, value)
    with pytest.raises(AttributeError):
        solver.param.learning_rate = 1
    with pytest.raises(AttributeError):
        solver.param = copy.deepcopy(solver.param)
    solver.param.iter_size = 0
    with pytest.raises(Diagnostic, match="iter_size"):
        solver.step(1)
    solver.param.iter_size = 1
    solver.param.train_state.stage.append("late")
    with pytest.raises(Diagnostic, match="train_state"):
        solver.step(1)
    solver.param.ClearField("train_state")
    solver.step(1)
    assert solver.iter == 1
