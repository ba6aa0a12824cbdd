"""The log lines that Caffe's users parse."""

import re

import pytest

from caffec.runtime.loading import save_weights
from tests.training import samples
from tests.training.samples import caffec, make_solver, run_caffe

PREFIX = re.compile(r"[IWE]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ [\w.]+:\d+\] (.*)")
NUMBER = re.compile(r"(?<![\w#])-?\d[\d.]*(?:e[-+]\d+)?")
SET_UP = "Creating (Layer|t)|Setting up|Top shape|Memory|    with loss|This net|Network|.* backward comp|.* (<-|->) "
PROGRESS = r"Use CPU|Solv|Starting|Finetuning|Learning|Iteration|    T\w+ net|Test loss|Snapshot|Optimiz|MultiStep"
SOLVER = """base_lr: 0.05 momentum: 0.9 lr_policy: "multistep" gamma: 0.5 stepvalue: 4 max_iter: 8 display: 2
    average_loss: 3 test_iter: [2, 3] test_interval: 4 test_compute_loss: true snapshot: 3"""


def lines_of(log, wanted):
    messages = [match[1] for match in map(PREFIX.fullmatch, log.splitlines()) if match]
    return [re.sub(r"\(\S+ iter/s, \S+s/", "(", line) for line in messages if re.match(wanted, line)]


def assert_same_lines(ours, theirs):
    assert [NUMBER.sub("N", line) for line in ours] == [NUMBER.sub("N", line) for line in theirs] != []
    for our, their in zip(ours, theirs, strict=True):
        assert list(map(float, NUMBER.findall(our))) == pytest.approx(list(map(float, NUMBER.findall(their))), 1e-3), (
            our
        )


@pytest.fixture
def compare(real_caffe, capsys):
    def run(solver, command, *wanted):
        save_weights(make_solver(solver, samples.CLASSIFIER).net, "start.caffemodel")
        theirs = run_caffe(real_caffe, command)
        capsys.readouterr()
        assert caffec(command + " -O0") == 0
        ours = capsys.readouterr().err
        for pattern in wanted:
            assert_same_lines(lines_of(ours, pattern), lines_of(theirs, pattern))
        return ours, theirs

    return run


def test_training_log_is_caffes(compare):
    compare(SOLVER, "train -solver solver.prototxt -weights start.caffemodel", SET_UP, PROGRESS)


def test_testing_log_is_caffes(compare):
    command = "test -model net.prototxt -weights start.caffemodel -iterations 3"
    compare(SOLVER, command, SET_UP, "Running|Batch|Loss:|(accuracy|loss) =|Ignoring")


def test_debug_info_is_caffes(compare):
    solver = f"{samples.FIXED} max_iter: 3 display: 2 debug_info: true"
    compare(solver, "train -solver solver.prototxt -weights start.caffemodel", r"    \[(For|Back)ward\]")


def test_timing_log_has_caffes_lines(compare):
    logs = compare(SOLVER, "time -model net.prototxt -iterations 2")
    ours, theirs = ([NUMBER.sub("N", line) for line in lines_of(log, r".*(ms\.|\*\*\*)$")] for log in logs)
    assert ours == theirs != []


def test_every_line_has_the_prefix_and_events_come_in_caffes_order(capsys):
    fields = f"{samples.FIXED} max_iter: 2 display: 2 test_iter: 1 test_interval: 2"
    assert caffec(f"train -O0 -solver {samples.write_solver(fields)}") == 0
    log = capsys.readouterr().err
    assert all(map(PREFIX.fullmatch, log.splitlines()))
    assert [NUMBER.sub("N", line) for line in lines_of(log, "Iteration|    T|Snap|Optim")] == [
        "Iteration N, Testing net (#0)",
        "    Test net output #0: loss = N (* N = N loss)",
        "Iteration N (N iters), loss = N",
        "    Train net output #0: loss = N (* N = N loss)",
        "Iteration N, lr = N",
        "Snapshotting to binary proto file run_iter_2.caffemodel",
        "Snapshotting solver state to binary proto file run_iter_2.solverstate",
        "Iteration N, loss = N",
        "Iteration N, Testing net (#0)",
        "    Test net output #0: loss = N (* N = N loss)",
        "Optimization Done.",
        "Optimization Done.",
    ]
