"""Whatever a layer or blob is called, the name stays text."""

import os
from pathlib import Path

import numpy as np
import pytest

from caffec.api.planning import read_plan
from tests.compiler.nets import dense, given, layer
from tests.training.samples import FIXED, assert_equal, caffec, live_weights, make_solver, stored_weights

# As a prototxt writes it.
ODD = r"../up/%s{0}\\\"\nforged\033[2J\r\000é"
NET = f'name: "{ODD}"\n' + given("x", 2, 3) + dense(ODD, "x") + layer(f"{ODD}2", "TanH", ODD, fields="loss_weight: 1")
SOLVER = f"{FIXED} max_iter: 1 display: 1 debug_info: true test_iter: 1 test_interval: 1 snapshot_format: HDF5"


@pytest.mark.parametrize(
    "command",
    [
        "train -O0 -solver solver.prototxt",
        "test -O0 -model net.prototxt -weights run_iter_0.caffemodel.h5 -iterations 1",
        "time -O0 -model net.prototxt -iterations 1 -kernels",
        "compile net.prototxt --dump-ir=all",
        "run net.plan forward --input x.npy",
        "inspect net.prototxt",
    ],
)
def test_in_logs_and_listings(command, capsys):
    make_solver(SOLVER, NET).snapshot()
    np.save("x.npy", np.ones((2, 3)))
    assert caffec("compile net.prototxt -O0 --weights run_iter_0.caffemodel.h5") == 0
    assert caffec(command) == 0
    text = "".join(capsys.readouterr())
    assert r"\nforged" in text
    assert not [mark for mark in ("\nforged", "] forged", "\033", "\r", "\0") if mark in text]


def test_in_snapshots_and_plans():
    before = set(os.listdir())
    solver = make_solver(SOLVER, NET)
    make_solver(SOLVER, NET).restore(solver.snapshot())
    assert_equal(stored_weights("run_iter_0.caffemodel.h5"), live_weights(solver.net))
    assert caffec("compile net.prototxt --weights run_iter_0.caffemodel.h5") == 0
    assert read_plan("net.plan").net.message.layer[1].name == solver.net.graph.layers[1].name
    written = {"run_iter_0.caffemodel.h5", "run_iter_0.solverstate.h5", "net.plan"}
    assert set(os.listdir()) - before == {"net.prototxt", "solver.prototxt", *written}
    assert not Path("../up").exists()
