"""Slips that a new user makes get a message that says what to write instead."""

from pathlib import Path

import numpy as np
import pytest

import caffe
import caffec
from caffec.cli.main import main

NET = "net.prototxt"


@pytest.fixture(autouse=True)
def _files(small_data):
    Path(NET).write_text("""
        layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 1, 4, 4] } } }
        layer { name: "relu" type: "ReLU" bottom: "data" top: "relu" }
    """)
    caffec.compile(NET).save("net.plan")


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("train solver.prototxt", "usage: caffec train --solver SOLVER"),
        ("run train net.plan", "usage: caffec run PLAN JOB"),
        ("train --solver net.plan", "caffec run PLAN"),
        ("run net.plan forward", "add --input"),
        ("compile net.prototxt --backend gpu", 'did you mean "cuda"?'),
        ("compute_image_mean db/data.mdb", 'give its folder, "db"'),
    ],
)
def test_on_the_command_line(command, advice, capsys):
    assert main(command.split()) == 1
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        (lambda: caffec.load(NET, threads="2"), caffec.Diagnostic, "a whole number"),
        (lambda: caffec.compile(NET, shapes=(1, 1, 4, 4)), caffec.Diagnostic, "a dict by blob name"),
        (lambda: caffec.compile(NET, shapes={"data": 4}), caffec.Diagnostic, "whole numbers"),
        (lambda: caffec.load(NET).run({"data": np.ones((4, 4))}), caffec.Diagnostic, "x[None, None]"),
        (lambda: caffe.Net(NET, "m.caffemodel"), TypeError, "caffe.TEST"),
        (lambda: caffe.Net(NET, caffe.TEST).forward(np.ones((1, 1, 4, 4))), TypeError, "forward(data=x)"),
    ],
)
def test_in_python(call, error, advice):
    with pytest.raises(error) as caught:
        call()
    assert advice in str(caught.value)
