"""Runs that are interrupted."""

import itertools
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from caffec.runtime import interrupts
from caffec.runtime.training import Solver
from tests.training import samples
from tests.training.samples import CAFFEC, FIXED, assert_equal, caffec, stored_weights, write_solver

# Dies as kill -9 does, just before the Nth file of its snapshots would take its name.
DIE_WHILE_SAVING = """
import itertools, os, pathlib, signal, sys
from caffec.cli.main import main
replace, count = pathlib.Path.replace, itertools.count(1)
def dying(self, target):
    if "_iter_" in str(target) and next(count) == int(sys.argv[1]):
        os.truncate(self, 40)
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)
pathlib.Path.replace = dying
main(sys.argv[2:])
"""


def saved_iterations():
    return sorted(int(path.stem.split("_")[-1]) for path in Path().glob("run_iter_*.solverstate"))


def wait_for(process, words):
    assert any(words in line for line in process.stderr), f"the run ended without logging {words}"


@pytest.mark.parametrize(
    ("number", "flags", "fields", "status", "saved"),
    [
        (signal.SIGINT, "", "", 0, [3]),
        (signal.SIGINT, "", "snapshot_after_train: false", 0, []),
        (signal.SIGINT, "-sigint_effect snapshot", "", 0, [3, 6]),
        (signal.SIGINT, "-sigint_effect none", "", 0, [6]),
        (signal.SIGHUP, "", "", 0, [3, 6]),
        (signal.SIGHUP, "-sighup_effect stop", "", 0, [3]),
        (signal.SIGTERM, "", "snapshot_after_train: false", 143, [3]),
    ],
)
def test_signal_effects(number, flags, fields, status, saved, monkeypatch):
    solve, handler = Solver.solve, signal.getsignal(number)

    def solve_with_a_signal(solver, until):
        solver.on_start.append(lambda: solver.iter == 2 and os.kill(os.getpid(), number))
        solve(solver, until)

    monkeypatch.setattr(Solver, "solve", solve_with_a_signal)
    with pytest.raises(SystemExit) as ended:
        sys.exit(caffec(f"train -O0 -solver {write_solver(f'{FIXED} max_iter: 6 {fields}')} {flags}"))
    assert (ended.value.code, saved_iterations(), signal.getsignal(number)) == (status, saved, handler)


def test_ctrl_c_saves_although_the_logs_pipe_has_closed():
    solver = write_solver(f"{FIXED} max_iter: 200000 display: 1")
    with subprocess.Popen([*CAFFEC, "train", "-O0", "-solver", solver], stderr=subprocess.PIPE, text=True) as process:
        wait_for(process, "Iteration 2, lr")
        process.stderr.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    [iteration] = saved_iterations()
    assert 2 < iteration < 200000


def test_a_run_killed_again_and_again_ends_as_an_unbroken_one():
    fields = 'base_lr: 0.01 lr_policy: "fixed" momentum: 0.9 random_seed: 9 snapshot: 7 test_iter: 1 test_interval: 10'
    train = ["train", "-solver", write_solver(f"{fields} max_iter: 1000000", samples.RESTLESS)]
    draw = random.Random(2)

    def resuming():
        return [*train, *(f"-snapshot=run_iter_{last}.solverstate" for last in saved_iterations()[-1:])]

    # The third file is a model, and the fourth a state.
    for file in (3, 4):
        died = subprocess.run([sys.executable, "-c", DIE_WHILE_SAVING, str(file), *resuming()], capture_output=True)
        assert died.returncode == -signal.SIGKILL, died.stderr
    assert saved_iterations() == [7, 14]
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        with subprocess.Popen([*CAFFEC, *resuming()], stderr=subprocess.PIPE, text=True) as process:
            wait_for(process, "Snapshotting solver state")
            time.sleep(draw.uniform(0, 0.05))
            process.send_signal(number)
            process.communicate(timeout=60)

    end = saved_iterations()[-1] + 5
    assert caffec(" ".join([*resuming(), f"-iterations {end}"])) == 0
    resumed = stored_weights(f"run_iter_{end}.caffemodel")
    assert caffec(" ".join([*train, f"-iterations {end}"])) == 0
    assert_equal(resumed, stored_weights(f"run_iter_{end}.caffemodel"))


def test_a_signal_at_any_line_of_a_held_block_leaves_the_next_one_held():
    def interrupt_at(line):
        """Whether the block has so many lines."""
        lines = itertools.count()

        def trace(frame, event, argument):
            if event == "line" and frame.f_code.co_name in ("__enter__", "__exit__") and next(lines) == line:
                signal.raise_signal(signal.SIGINT)
            return trace

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            with interrupts.held():
                pass
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(tracer)
        return False

    handler, line = signal.getsignal(signal.SIGINT), 0
    while interrupt_at(line):
        reached = []
        with pytest.raises(KeyboardInterrupt), interrupts.held():
            reached.append(signal.raise_signal(signal.SIGINT))
        assert reached, f"after a signal at line {line}"
        signal.signal(signal.SIGINT, handler)
        line += 1
    assert line > 10
