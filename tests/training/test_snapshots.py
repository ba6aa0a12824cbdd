"""Snapshots, and resuming from them."""

import errno
import os
import random
from pathlib import Path

import pytest

from caffec.api.nets import open_solver
from caffec.diagnostics import Diagnostic
from caffec.formats.state import read_state, write_state
from caffec.formats.weights import read_net_message
from caffec.runtime.training import read_settings
from tests.training import samples
from tests.training.samples import FIXED, assert_close, assert_equal, live_weights, make_solver, refusal

RESTLESS = 'base_lr: 0.01 lr_policy: "fixed" type: "Adam" momentum: 0.9 average_loss: 6 test_iter: 2 test_interval: 2'


def snapshot_after(steps, fields=f"{FIXED} momentum: 0.9"):
    solver = make_solver(fields)
    solver.step(steps)
    return solver, solver.snapshot()


def ending(solver):
    solver.step(8 - solver.iter)
    return [*live_weights(solver.net), solver.smoothed_loss, solver.test(0).loss]


@pytest.mark.parametrize("more", ["", "random_seed: 4", "snapshot_format: HDF5 iter_size: 2"])
def test_a_resumed_run_equals_an_unbroken_one(more):
    unbroken = make_solver(f"{RESTLESS} {more}", samples.RESTLESS)
    unbroken.step(5)
    state = unbroken.snapshot()
    expected = ending(unbroken)
    for solver in (make_solver(f"{RESTLESS} {more}", samples.RESTLESS), unbroken):
        solver.restore(state)
        assert_equal(ending(solver), expected)


def test_a_stop_in_the_middle_of_a_test_loses_nothing(monkeypatch):
    unbroken, stopped, resumed = (make_solver(f"{RESTLESS} random_seed: 4", samples.RESTLESS) for _ in range(3))
    forward = stopped.test_nets[0].forward

    def forward_then_stop():
        stopped.requests.stop = stopped.iter == 4
        return forward()

    monkeypatch.setattr(stopped.test_nets[0], "forward", forward_then_stop)
    stopped.solve(8)
    resumed.restore("run_iter_4.solverstate")
    assert_equal(ending(resumed), ending(unbroken))


def test_another_solver_type_is_refused_even_in_caffes_state():
    _, path = snapshot_after(2)
    assert '"SGD", not "AdaGrad"' in refusal(make_solver(f'{FIXED} type: "AdaGrad"').restore, path).message
    state = read_state(path)
    state.extra = {}
    write_state(path, state)
    for other in ("AdaGrad", "Adam"):
        assert refusal(make_solver(f'{FIXED} type: "{other}"').restore, path).code == "other-solver"


def test_new_stepvalues_act_at_once(caplog):
    policy = 'base_lr: 0.08 lr_policy: "multistep" gamma: 0.5 display: 1'
    _, path = snapshot_after(6, f"{policy} stepvalue: 100")
    solver = make_solver(f"{policy} stepvalue: [1, 2, 3]")
    solver.restore(path)
    solver.step()
    assert "Iteration 6, lr = 0.01\n" in caplog.text


def test_a_param_frozen_after_the_snapshot_coasts_as_in_caffe():
    first, path = snapshot_after(2)
    solver = make_solver(f"{FIXED} momentum: 0.9", samples.LINEAR.replace("param { }", "param { lr_mult: 0 }"))
    solver.restore(path)
    solver.step()
    assert_close(live_weights(solver.net)[:1], [live_weights(first.net)[0] - 0.9 * read_state(path).history[0]])


def test_a_moved_pair_uses_the_model_beside_the_state():
    first, _ = snapshot_after(2)
    Path("moved").mkdir()
    for path in list(Path().glob("run_iter_2.*")):
        path.rename("moved" / path)
    solver, _ = snapshot_after(2)
    solver.restore("moved/run_iter_2.solverstate")
    assert_equal(live_weights(solver.net), live_weights(first.net))


def test_a_model_overwritten_by_another_run_is_noticed(caplog):
    solver, path = snapshot_after(2)
    solver.restore(path)
    assert "changed-weights" not in caplog.text
    state = Path(path).read_bytes()
    snapshot_after(2)
    Path(path).write_bytes(state)
    solver.restore(path)
    assert "changed-weights" in caplog.text


def test_wrong_files_are_explained():
    solver, path = snapshot_after(1)
    assert "-weights" in refusal(solver.restore, "run_iter_1.caffemodel").help
    Path("cut").write_bytes(Path(path).read_bytes()[:-1])
    assert refusal(solver.restore, "cut").code == "truncated-file"
    Path("run_iter_1.caffemodel").unlink()
    assert "run_iter_1.caffemodel" in refusal(solver.restore, path).message


def test_a_mutated_snapshot_resumes_or_is_refused():
    solver, path = snapshot_after(2)
    draw, refused = random.Random(1), 0
    for file in (Path(path), Path("run_iter_2.caffemodel")):
        whole = file.read_bytes()
        for _ in range(150):
            place = draw.randrange(len(whole))
            file.write_bytes(whole[:place] + draw.randbytes(draw.randrange(3)) + whole[place + 1 :])
            try:
                solver.restore(path)
            except Diagnostic:
                refused += 1
        file.write_bytes(whole)
    assert 0 < refused < 300


@pytest.mark.parametrize("prefix", ["missing/run", "missing/", "n" * 250])
def test_the_destination_is_checked_before_the_first_step(prefix):
    solver = make_solver(f"{FIXED} max_iter: 3", prefix=prefix)
    assert refusal(solver.solve).span.line == 2
    assert solver.iter == 0


@pytest.mark.parametrize(("prefix", "written"), [("", "solver_iter_0"), ("db", "db/solver_iter_0")])
def test_without_a_name_snapshots_take_the_solver_files(prefix, written):
    solver = open_solver(read_settings(samples.write_solver(FIXED, prefix=prefix)), samples.PLAIN)
    assert solver.snapshot() == f"{written}.solverstate"


def test_a_full_disk_leaves_the_earlier_snapshot_whole(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    solver, _ = snapshot_after(1)
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    solver.net.weights.data(solver.net.info.params[0]).write(1)
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in refusal(solver.snapshot).message
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


def test_snapshot_diff_stores_the_update():
    _, path = snapshot_after(2, f"{FIXED} momentum: 0.9 snapshot_diff: true")
    stored = read_net_message("run_iter_2.caffemodel").layer[1].blobs
    assert_equal([list(blob.diff) for blob in stored], [array.ravel() for array in read_state(path).history])
