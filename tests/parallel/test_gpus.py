"""One process for each GPU. The GPUs and NCCL are pretended; the processes and all of caffec's own code are real."""

import os
import re
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from caffec.backends.cuda.gpu import import_nccl
from tests.cuda import host_gpu
from tests.parallel.launching import (
    ENDLESS,
    SEEDED,
    Run,
    assert_like_one_process,
    classifier,
    finished,
    ranks,
    snapshots,
)
from tests.training import samples

PROGRAM = [sys.executable, "-m", "tests.parallel.pretended_gpus"]
ON_BOTH = [*PROGRAM, "train", "-solver", "solver.prototxt", "-gpu", "0,1"]


@pytest.fixture(autouse=True)
def _skip_unless_gpus_can_be_pretended():
    with host_gpu.installed():
        pass


def test_two_gpus_at_batch_8_are_one_cpu_at_batch_16():
    fields = f"{SEEDED} max_iter: 4"
    samples.write_solver(fields, classifier(8, width=520))
    log = finished([*ON_BOTH[:-1], "all"])
    assert "Using GPUs 0, 1" in log
    assert log.count("Solving ") == 1
    assert_like_one_process(fields, classifier(16, width=520), 4)


def test_mpi_ranks_take_a_gpu_each():
    fields = f"{SEEDED} max_iter: 3 iter_size: 2 solver_mode: GPU"
    samples.write_solver(fields)
    assert "Using GPUs 0, 1" in finished(ranks(2, "train -solver solver.prototxt -dtype float64", PROGRAM))
    assert_like_one_process(fields.replace("GPU", "CPU"), samples.LINEAR.replace("batch_size: 4", "batch_size: 8"), 3)


def test_one_gpu_s_failure_ends_both_with_its_message():
    rows = samples.ROWS.copy()
    rows[9] = np.nan
    samples.write_rows(rows)
    samples.write_solver(f"{ENDLESS} snapshot: 1")
    log = finished([*ON_BOTH, "-log_dir=."], status=1)
    assert log.count("error[") == 1
    [file] = Path().glob("*.log.INFO.*")
    for text in (log, file.read_text()):
        assert re.search(r"^F\d{4} .*\] error\[non-finite-loss\]", text, re.MULTILINE)
    assert "error[non-finite-loss]" in log and "on rank 1 of 2" in log
    assert snapshots() == ["run_iter_1.solverstate"]


def test_the_first_rank_s_failure_is_reported_once():
    log = finished(ON_BOTH, status=1)
    assert log.count("error[missing-file]") == log.count("error[") == 1


@pytest.mark.parametrize(
    ("rank", "number", "status", "saved"),
    [(1, signal.SIGINT, 0, 1), (0, signal.SIGKILL, -signal.SIGKILL, 0)],
)
def test_a_signal_to_either_rank_leaves_no_process(rank, number, status, saved):
    samples.write_solver(ENDLESS)
    with Run(ON_BOTH) as run:
        run.wait_for("Iteration 5 ")
        os.kill(run.processes("spawn_main")[0] if rank else run.process.pid, number)
        assert run.finish() == status, run.log[-2000:]
    assert len(snapshots()) == saved


def test_without_nccl_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", SimpleNamespace(available=False))
    assert "caffec[cuda13]" in samples.refusal(import_nccl).help
