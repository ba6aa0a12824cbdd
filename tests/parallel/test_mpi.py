"""Real MPI ranks on this machine."""

import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from caffec.formats.state import read_state
from tests.parallel.launching import (
    ENDLESS,
    LOOPBACK_TCP,
    SEEDED,
    Run,
    assert_like_one_process,
    classifier,
    finished,
    mpiexec,
    ranks,
    snapshots,
)
from tests.training import samples

TRAIN = "train -solver solver.prototxt"
PLAIN = f"{TRAIN} -O0"
DEALER = """
import caffe, h5py

class Dealer(caffe.Layer):
    def reshape(self, bottom, top):
        with h5py.File("rows.h5") as file:
            for blob, name in zip(top, "xy"):
                share = file[name][caffe.solver_rank() :: caffe.solver_count()]
                blob.reshape(*share.shape)
                blob.data[...] = share

    forward = reshape
"""


@pytest.mark.parametrize(("line", "environment"), [(TRAIN, {}), (PLAIN, LOOPBACK_TCP)], ids=["memory", "loopback_tcp"])
def test_two_ranks_at_batch_8_are_one_process_at_batch_16(line, environment):
    fields = f"{SEEDED} max_iter: 12 display: 6 test_iter: 2 test_interval: 6"
    samples.write_solver(fields, classifier(8, width=600))
    log = finished(ranks(2, f"{line} -log_dir ."), environment)
    assert log.count("Solving ") == log.count("Snapshotting solver state") == 1
    assert log.count("Testing net") == 3
    assert len(list(Path().glob("caffec.*.log.INFO.*"))) == 1
    assert "Solving " in Path("caffec.INFO").read_text()
    assert_like_one_process(fields, classifier(16, width=600), 12)


def test_three_ranks_run_a_plan_and_average_before_clipping():
    fields = f"{SEEDED} max_iter: 6 iter_size: 2 clip_gradients: 0.3"
    samples.write_solver(fields, classifier(2))
    assert samples.caffec("compile solver.prototxt -O0 -o net.plan") == 0
    finished(ranks(3, "run net.plan train"))
    assert_like_one_process(fields, classifier(6), 6)


def test_resume_is_exact_with_a_random_seed_and_files_that_only_rank_0_sees(caplog):
    fields = f"{samples.FIXED} momentum: 0.9 max_iter: 8 snapshot: 4 test_iter: 2 test_interval: 3 average_loss: 5"
    samples.write_solver(fields, samples.RESTLESS)
    finished(ranks(2, PLAIN))
    unbroken, state = samples.stored_weights("run_iter_8.caffemodel"), read_state("run_iter_8.solverstate")
    (follower,) = state.extra["followers"]
    assert follower["seed"] == state.extra["nets"][0]["seed"]
    assert not any(np.array_equal(follower["statistics"][0], array) for array in unbroken)

    Path("run_iter_8.caffemodel").unlink()
    Path("elsewhere").mkdir()
    for name in ("solver.prototxt", "net.prototxt", "db", "rows.txt", "rows.h5"):
        Path("elsewhere", name).symlink_to(Path(name).resolve())
    rank = [*samples.CAFFEC, *PLAIN.split(), "-snapshot", "run_iter_4.solverstate"]
    finished([*mpiexec(), "-n", "1", *rank, ":", "-n", "1", "-wdir", os.path.abspath("elsewhere"), *rank])
    samples.assert_equal(samples.stored_weights("run_iter_8.caffemodel"), unbroken)
    np.testing.assert_equal(read_state("run_iter_8.solverstate").extra, state.extra)
    assert not list(Path("elsewhere").glob("run*"))

    assert samples.caffec(f"{PLAIN} -snapshot run_iter_8.solverstate -iterations 9") == 0
    assert "the snapshot is of 2 ranks, and this run has 1" in caplog.text
    positions = read_state("run_iter_9.solverstate").extra["nets"][0]["positions"]
    assert positions["Data/data/0"] == {"records": 8 * 8 + 4}


def test_more_ranks_go_on_from_the_record_where_one_process_stopped():
    fields = f"{SEEDED} max_iter: 8"
    samples.write_solver(fields, classifier(16))
    assert samples.caffec(f"{PLAIN} -iterations 3") == 0
    samples.write_solver(fields, classifier(8))
    assert "warning[other-ranks]" in finished(ranks(2, f"{PLAIN} -snapshot run_iter_3.solverstate"))
    assert_like_one_process(fields, classifier(16), 8)


def test_a_python_layer_learns_its_rank():
    Path("dealer.py").write_text(DEALER)
    dealer = 'layer { name: "d" type: "Python" top: "x" top: "y" python_param { module: "dealer" layer: "Dealer" } }'
    fields, net = f"{SEEDED} max_iter: 3", samples.LINEAR
    samples.write_solver(fields, net.replace(samples.rows(), dealer))
    finished(ranks(2, PLAIN))
    assert_like_one_process(fields, net.replace("batch_size: 4", "batch_size: 12"), 3)


def test_signals_to_one_rank_snapshot_and_stop_them_all():
    samples.write_solver(f"{ENDLESS} snapshot_after_train: false")
    with Run(ranks(2, PLAIN)) as run:
        run.wait_for("Iteration 5 ")
        (follower,) = run.processes("PMI_RANK=1")
        os.kill(follower, signal.SIGHUP)
        run.wait_for(r"(?s)Snapshotting solver state.*Iteration \d+ ")
        os.kill(follower, signal.SIGTERM)
        assert run.finish() == 128 + signal.SIGTERM, run.log[-2000:]
    assert len(snapshots()) == 2
    for state in map(read_state, snapshots()):
        assert state.extra["followers"][0]["passes"] == state.extra["nets"][0]["passes"] == state.iteration


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([PLAIN, "run gone.plan train"], "gone.plan"),
        ([PLAIN, f"{PLAIN} -dtype float64"], "rank 1 has another dtype"),
    ],
    ids=["missing_on_one", "ranks_differ"],
)
def test_a_rank_that_cannot_start_ends_them_all(flags, message):
    samples.write_solver(ENDLESS)
    first, second = (["-n", "1", *samples.CAFFEC, *line.split(), "-log_dir=."] for line in flags)
    with Run([*mpiexec(), *first, ":", *second]) as run:
        assert run.finish() != 0
    for log in (run.log, "".join(path.read_text() for path in Path().glob("*.log.INFO.*"))):
        assert re.search(rf"^F\d{{4}} .*{message}", log, re.MULTILINE)
    assert "Traceback" not in run.log


def test_a_launcher_of_another_mpi_is_refused():
    mpiexec()
    samples.write_solver(ENDLESS)
    foreign = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    assert "error[other-mpi]" in finished([*samples.CAFFEC, *PLAIN.split()], foreign, status=1)


def test_mpi4py_is_needed_under_a_launcher_and_only_there(monkeypatch, capsys):
    samples.write_solver(f"{SEEDED} max_iter: 1")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("PMI_RANK", "1")
    monkeypatch.setenv("PMI_SIZE", "2")
    assert samples.caffec(PLAIN) == 1
    assert "pip install 'caffec[mpi]'" in capsys.readouterr().err
    assert not snapshots()
    monkeypatch.delenv("PMI_RANK")
    assert samples.caffec(PLAIN) == 0
