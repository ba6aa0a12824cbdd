"""When one rank fails, no rank's step counts, and the last good iteration is saved."""

import os
import re
import signal
import sys

import numpy as np
import pytest

from caffec.formats.state import read_state
from caffec.runtime.data.datums import serialize_array
from caffec.runtime.data.writer import create_database
from tests.cuda import host_gpu
from tests.parallel.launching import (
    ENDLESS,
    SEEDED,
    Run,
    assert_like_one_process,
    classifier,
    finished,
    python_layer,
    ranks,
    snapshots,
)
from tests.training import samples

TRAIN = "train -solver solver.prototxt"
PLAIN = f"{TRAIN} -O0"
HALVE = python_layer("Halve", "second", "middle")
# Each rank has statistics and random numbers of its own, and one of two buckets leaves before Python runs backward.
NORMALISE = """layer { name: "norm" type: "BatchNorm" bottom: "second" top: "second" }
    layer { name: "drop" type: "Dropout" bottom: "second" top: "second" }\n"""
NET = classifier(2, 520, NORMALISE + HALVE)
RESIZING = classifier(
    2, 520, NORMALISE + python_layer("Halve", "second", "early", "reshape 0 1") + HALVE.replace('"second"', '"early"')
)
_unbroken = {}


def saved(iteration):
    state = read_state(f"run_iter_{iteration}.solverstate")
    return samples.stored_weights(f"run_iter_{iteration}.caffemodel"), state.history, state.extra


def unbroken(command, fields, net):
    """The snapshots of iterations 2 and 4 of a run that nothing disturbs."""
    key = (*command, fields, net)
    if key not in _unbroken:
        samples.write_solver(f"{SEEDED} {fields} max_iter: 4 snapshot: 2", net)
        finished(command)
        _unbroken[key] = saved(2), saved(4)
        for name in snapshots():
            os.remove(name)
    samples.write_solver(f"{SEEDED} {fields} max_iter: 4", net)
    return _unbroken[key]


def assert_fails_at_iteration_2(command, mishap, report, expected):
    log = finished(command, {"CAFFEC_TEST_MISHAP": mishap}, status=1)
    assert log.count("error[") == 1 and "warning[" not in log, log[-3000:]
    assert re.search(report, log, re.DOTALL), log[-3000:]
    assert snapshots() == ["run_iter_2.solverstate"]
    np.testing.assert_equal(saved(2), expected)


@pytest.mark.parametrize(
    ("fields", "mishap", "report"),
    [
        ("", "forward 1 2", "ValueError: a mishap.*on rank 1 of 2"),
        ("", "backward 0 2", "ValueError: a mishap"),
        ("", "nan_top 1 2", 'non-finite-loss.*iteration 2: it began in layer "middle".*on rank 1 of 2'),
        ("", "nan_diff 1 2", 'non-finite-gradient.*it began in layer "middle".*on rank 1 of 2'),
        ("iter_size: 2", "backward 1 5", "ValueError: a mishap.*on rank 1 of 2"),
        ("iter_size: 2", "nan_diff 1 4", 'non-finite-gradient.*it began in layer "middle".*on rank 1 of 2'),
    ],
)
def test_a_failure_in_a_step_saves_what_an_unbroken_run_had(fields, mishap, report):
    command = ranks(2, PLAIN)
    assert_fails_at_iteration_2(command, mishap, report, unbroken(command, fields, NET)[0])


def test_three_ranks_resume_exactly_after_a_failure_in_backward_with_sizes_that_differ():
    command = ranks(3, TRAIN)
    before, after = unbroken(command, "", RESIZING)
    assert_fails_at_iteration_2(command, "backward 2 2", "a mishap.*on rank 2 of 3", before)
    finished([*command, "-snapshot", "run_iter_2.solverstate"])
    np.testing.assert_equal(saved(4), after)


def test_a_failure_in_a_test_is_saved_too():
    command, fields = ranks(2, PLAIN), "test_iter: 1 test_interval: 2"
    assert_fails_at_iteration_2(command, "test 0 1", "a mishap", unbroken(command, fields, NET)[0])


@pytest.mark.parametrize(
    ("record", "report"),
    [(b"\xff\xff", "00000009"), (serialize_array(samples.IMAGES[9], label=7), "label")],
    ids=["record", "label"],
)
def test_bad_data_on_one_rank(record, report):
    command = ranks(2, PLAIN)
    before, _ = unbroken(command, "", NET)
    os.rename("db", "sound")
    with create_database("db") as database:
        for number, image in enumerate(samples.IMAGES):
            database.put(f"{number:08d}", record if number == 9 else serialize_array(image, label=number % 4))
    assert_fails_at_iteration_2(command, "none 0 0", rf"error\[.*{report}.*on rank 1 of 2", before)


def test_a_gpu_sends_the_buckets_that_its_failed_step_owes():
    with host_gpu.installed():
        command = [sys.executable, "-m", "tests.parallel.pretended_gpus", *TRAIN.split(), "-gpu", "0,1"]
    assert_fails_at_iteration_2(command, "backward 1 2", "a mishap.*on rank 1 of 2", unbroken(command, "", NET)[0])


def test_tops_that_change_shape_on_one_rank_alone():
    fields = f"{SEEDED} max_iter: 4"
    samples.write_solver(fields, classifier(8, 520, HALVE))
    finished(ranks(2, PLAIN), {"CAFFEC_TEST_MISHAP": "reshape 1 2"})
    assert_like_one_process(fields, classifier(16, 520, HALVE), 4)


@pytest.mark.parametrize("spared", [False, True])
def test_a_killed_rank_ends_them_all(spared):
    """Rank 0 saves, unless the launcher kills it first. A shell that outlives its rank hides the death from that."""
    samples.write_solver(ENDLESS, classifier(2))
    shell = ["sh", "-c", '"$@"; sleep 50', "shell"] if spared else []
    with Run(ranks(2, PLAIN, [*shell, *samples.CAFFEC])) as run:
        run.wait_for("Iteration 5 ")
        [rank] = set(run.processes("PMI_RANK=1")) - set(run.processes("; sleep 50"))
        os.kill(rank, signal.SIGKILL)
        assert run.finish() != 0
    if spared:
        assert "error[rank-lost]" in run.log
        [state] = map(read_state, snapshots())
        assert_like_one_process(f"{SEEDED} max_iter: {state.iteration}", classifier(4), state.iteration)
