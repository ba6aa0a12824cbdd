"""What scripts written for Caffe rely on, and faults of Caffe that no other area's tests cover."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest

from caffec.runtime.loading import save_weights
from tests.compiler.nets import build, given, layer
from tests.training.samples import FIXED, LINEAR, caffec, make_solver, refusal, write_solver

DUMMY = layer(
    "source",
    "DummyData",
    tops="data label",
    fields="dummy_data_param { shape { dim: [4, 3] } shape { dim: 4 } data_filler { value: 1 } }",
)


@pytest.mark.parametrize(
    ("command", "ignored"),
    [
        ("train -O0 -solver solver.prototxt -model absent -phase TEST", 2),
        ("test -O0 -model net.prototxt -weights w.caffemodel -solver absent -sigint_effect none", 2),
        ("time -O0 -model net.prototxt -iterations 1 -solver absent -snapshot absent -sighup_effect=stop", 3),
        ("device_query -model absent -iterations 3", 2),
    ],
)
def test_a_command_accepts_the_flags_of_the_others(command, ignored, small_data, caplog):
    save_weights(make_solver(f"{FIXED} max_iter: 1").net, "w.caffemodel")
    assert caffec(command) == 0
    assert caplog.text.count("warning[ignored-flag]") == ignored


@pytest.mark.parametrize("iter_size", [1, 2])
def test_clipping_is_logged_when_it_happens(iter_size, caplog):
    caplog.set_level(logging.INFO, "caffec")
    net = layer("w", "Parameter", fields="parameter_param { shape { dim: 4 } } loss_weight: 3")
    make_solver(f"{FIXED} iter_size: {iter_size} clip_gradients: 100", net).step()
    make_solver(f"{FIXED} iter_size: {iter_size} clip_gradients: 3", net).step()
    assert re.findall("Gradient clipping.*", caplog.text) == [
        f"Gradient clipping: scaling down gradients (L2 norm {6 * iter_size} > 3) by scale factor {0.5 / iter_size}"
    ]


def test_a_given_shape_replaces_that_of_dummy_data(capsys):
    Path("net.prototxt").write_text(DUMMY + layer("loss", "SoftmaxWithLoss", "data label"))
    assert caffec("compile net.prototxt -O0 --shape data=6,5") == 0
    assert caffec("run net.plan train --iterations 1") == 0
    log = capsys.readouterr().err
    assert "Top shape: 6 5 (30)" in log
    assert "Top shape: 6 (6)" in log
    assert float(re.findall(r"loss = ([\d.]+)", log)[0]) == pytest.approx(np.log(5), abs=1e-4)


@pytest.mark.parametrize(("flag", "kept"), [("", True), ("-level 0", False)])
def test_the_solvers_level_holds_unless_the_flag_is_given(flag, kept, small_data, capsys):
    net = LINEAR + layer("extra", "TanH", "fit", fields="include { min_level: 2 }")
    write_solver(f"{FIXED} max_iter: 1 train_state {{ level: 2 }}", net)
    assert caffec(f"train -O0 -solver solver.prototxt {flag}") == 0
    assert ("Creating Layer extra" in capsys.readouterr().err) == kept


def test_a_transform_on_an_input_changes_nothing_and_warns(caplog):
    net = build(given("x", 2).replace("input_param", "transform_param { scale: 3 } input_param"))
    assert net.forward({"x": [1, 2]}).blobs["x"].tolist() == [1, 2]
    assert "has transform_param, which Input ignores" in caplog.text


def test_five_pixels_do_not_make_three_pyramid_levels():
    text = given("x", 1, 1, 5, 5) + layer("pyramid", "SPP", "x", fields="spp_param { pyramid_height: 3 }")
    assert 'layer "pyramid" cannot cut its input (1, 1, 5, 5)' in refusal(build, text).message
