"""A step is all or nothing, whatever stops it and wherever that happens."""

import os
import random
import signal
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from caffec.compiler.pipeline import Compiler
from caffec.diagnostics import Diagnostic
from caffec.ir.graph import Kind
from caffec.ir.options import Options
from caffec.runtime.data.datums import serialize_array
from caffec.runtime.data.writer import create_database
from tests.compiler.user_layers import Through
from tests.training import samples
from tests.training.samples import FIXED, assert_equal, caffec, live_weights, make_solver, refusal, stored_weights

MOMENTUM = 'base_lr: 0.01 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.01 random_seed: 3'


def python(cls, bottom, top):
    bottoms = f'bottom: "{bottom}"' if bottom else ""
    param = f'python_param {{ module: "tests.compiler.user_layers" layer: "{cls}" }}'
    return f'layer {{ name: "{cls}" type: "Python" {bottoms} top: "{top}" {param} }}\n'


def before_the_loss(layers):
    """The net with every kind of state, with more layers from "rnn" to "last"."""
    return samples.RESTLESS.replace(samples.squared_error("rnn"), layers + samples.squared_error("last"))


WITH_PYTHON = before_the_loss(python("Through", "rnn", "through") + samples.dense("last", "through", 3))


@pytest.fixture(autouse=True)
def _untroubled(monkeypatch):
    monkeypatch.setattr(Through, "calls", Counter())
    monkeypatch.setattr(Through, "trouble", {})


def everything(solver):
    """Weights, statistics, history and recurrent state."""
    kinds = (Kind.PARAM, Kind.HISTORY, Kind.STATE)
    found = [item for kind in kinds for item in solver.net.weights.of_kind(kind).items()]
    return [variable.copy() for _, variable in sorted(found, key=lambda item: str(item[0]))]


@pytest.mark.parametrize("options", [samples.PLAIN, Options()], ids=["O0", "optimised"])
@pytest.mark.parametrize("iter_size", [1, 2])
@pytest.mark.parametrize("method", ["forward", "backward"])
def test_an_exception_in_a_python_layer_changes_nothing(method, iter_size, options):
    fields = f"{MOMENTUM} iter_size: {iter_size}"
    unbroken = make_solver(fields, WITH_PYTHON, options=options)
    unbroken.step(4)
    Through.calls.clear()
    Through.trouble[method, 3 * iter_size] = KeyError("the user's own")
    solver = make_solver(fields, WITH_PYTHON, options=options)
    solver.step(2)
    before = everything(solver)
    with pytest.raises(KeyError, match="own"):
        solver.step(2)
    assert solver.iter == 2
    assert_equal(everything(solver), before)
    solver.step(2)
    assert_equal(everything(solver), everything(unbroken))


def write_bad_label(record):
    with create_database("bad") as database:
        for number, image in enumerate(samples.IMAGES):
            database.put(f"{number:08d}", serialize_array(image, label=9 if number == record else number % 4))
    return samples.CLASSIFIER.replace('"db"', '"bad"')


@pytest.mark.parametrize("iter_size", [1, 2])
def test_a_bad_label_changes_nothing(iter_size):
    solver = make_solver(f"{MOMENTUM} iter_size: {iter_size}", write_bad_label(13), options=Options())
    solver.step(3 // iter_size)
    before = everything(solver)
    assert "label 9" in refusal(solver.step).message
    assert_equal(everything(solver), before)


def test_a_run_that_fails_saves_its_last_good_iteration(capsys):
    solver = samples.write_solver(f"{MOMENTUM} max_iter: 10", write_bad_label(13))
    assert caffec(f"train -solver {solver}") == 1
    assert "label 9" in capsys.readouterr().err
    assert sorted(path.name for path in Path().glob("run_*")) == ["run_iter_3.caffemodel", "run_iter_3.solverstate"]

    # With the record mended, the run goes on as if nothing had happened.
    samples.write_solver(f"{MOMENTUM} max_iter: 10", samples.CLASSIFIER)
    assert caffec(f"train -solver {solver} -snapshot run_iter_3.solverstate") == 0
    resumed = stored_weights("run_iter_10.caffemodel")
    assert caffec(f"train -solver {solver}") == 0
    assert_equal(resumed, stored_weights("run_iter_10.caffemodel"))


@pytest.mark.parametrize("options", [samples.PLAIN, Options()], ids=["O0", "optimised"])
@pytest.mark.parametrize("fields", ["", "iter_size: 2", "clip_gradients: 1"])
def test_a_gradient_that_is_not_finite_names_its_layer_and_changes_nothing(fields, options):
    # The square root of 0 is finite, and its slope is not.
    x = np.abs(samples.ROWS)
    x[9] = 0
    samples.write_rows(x)
    gain = 'layer { name: "gain" type: "Scale" bottom: "x" top: "gain" }'
    root = 'layer { name: "root" type: "Power" bottom: "gain" top: "root" power_param { power: 0.5 } }'
    net = samples.rows() + gain + root + samples.dense("fit", "root", 3) + samples.squared_error("fit")
    solver = make_solver(f"{MOMENTUM} {fields}", net, options=options)
    solver.step(2 // solver.message.iter_size)
    before = everything(solver)
    problem = refusal(solver.step)
    assert (problem.code, 'began in layer "root"' in problem.message) == ("non-finite-gradient", True)
    assert_equal(everything(solver), before)


def train_until_ctrl_c(solver, seconds):
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start(), solver.step(10**5)


NOISY = before_the_loss(
    python("Noise", "", "noise")
    + python("Through", "rnn", "through")
    + samples.dense("b", "noise", 3)
    + 'layer { name: "flat" type: "Flatten" bottom: "through" top: "flat" }\n'
    + 'layer { name: "last" type: "Eltwise" bottom: "flat" bottom: "b" top: "last" }\n'
)


@pytest.mark.parametrize(
    ("net", "fields"), [(samples.RESTLESS, ""), (NOISY, ""), (NOISY, "iter_size: 2")], ids=["plain", "python", "parts"]
)
def test_a_run_interrupted_100_times_goes_on_to_the_weights_of_an_unbroken_one(net, fields):
    solver, draw = make_solver(f"{MOMENTUM} {fields}", net, options=Options()), random.Random(0)
    # The first few are likely to find it compiling.
    for times, longest in (10, 0.1), (90, 0.01):
        for _ in range(times):
            train_until_ctrl_c(solver, draw.uniform(0, longest))
        solver.step(1)
    assert solver.iter > 20
    unbroken = make_solver(f"{MOMENTUM} {fields}", net, options=Options())
    unbroken.step(solver.iter)
    assert_equal(everything(solver), everything(unbroken))


def test_after_an_interrupt_a_test_net_uses_the_weights_that_the_solver_has():
    fields = f"{MOMENTUM} test_iter: 1 test_interval: 1000000"
    solver, draw = make_solver(fields, samples.CLASSIFIER, options=Options()), random.Random(1)
    feed = {"data": samples.IMAGES[:5] / 100, "label": np.zeros(5)}
    plain = make_solver(fields, samples.CLASSIFIER, options=Options()).test_nets[0]
    solver.step(1)
    for _ in range(10):
        train_until_ctrl_c(solver, draw.uniform(0, 0.01))
        for param, array in zip(plain.info.params, live_weights(solver.net), strict=True):
            plain.weights.assign(param, array)
        assert solver.test_nets[0].forward(feed).loss == plain.forward(feed).loss


def test_ctrl_c_does_not_wait_for_the_compiler(monkeypatch):
    compile_unit, finished = Compiler.compile, []

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        finished.append(compile_unit(*args))

    solver = make_solver(FIXED)
    monkeypatch.setattr(Compiler, "compile", interrupted)
    with pytest.raises(KeyboardInterrupt):
        solver.step(1)
    assert (finished, solver.iter) == ([], 0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_finaliser_of_the_compiler_is_not_lost(monkeypatch):
    class Finalised:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    solver, compile_unit = make_solver(FIXED), Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *args: (bool(Finalised()), compile_unit(*args))[1])
    with pytest.raises(KeyboardInterrupt):
        solver.step(1)
    assert solver.iter == 0


def test_a_failure_in_the_first_step_saves_nothing():
    with pytest.raises(Diagnostic):
        make_solver(f"{MOMENTUM} max_iter: 5", write_bad_label(0)).solve()
    assert not list(Path().glob("run_*"))
