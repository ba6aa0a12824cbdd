"""A plan runs without the parser and the compiler, and gives the bits that its prototxt gives."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffec
from caffec.runtime.loading import save_weights
from tests.compiler.nets import build, dense, given, layer, normal
from tests.plans import nets
from tests.training import samples

_CHILD = """
import json, sys
sys.modules["lark"] = sys.modules["caffec.compiler"] = None  # importing either is now an error
import numpy as np
import caffec
from caffec.cli.main import main

for job in json.loads(sys.argv[1]):
    if isinstance(job, str):
        assert main(job.split()) == 0
    else:
        model = caffec.load(job[0])
        for name in job[1:]:
            np.savez(f"out_{name}", **model.run(dict(np.load(name))))
"""
_PRIORS = "prior_box_param { min_size: 4 aspect_ratio: 2 flip: false variance: 0.1 }"
_DETECTIONS = "detection_output_param { num_classes: 3 keep_top_k: 5 nms_param { top_k: 9 } code_type: CENTER_SIZE }"


def head(name, outputs):
    return (
        nets.convolution(f"{name}_map", "features", f"num_output: {outputs} kernel_size: 1")
        + layer(f"{name}_pixels", "Permute", f"{name}_map", fields="permute_param { order: [0, 2, 3, 1] }")
        + layer(name, "Flatten", f"{name}_pixels")
    )


DETECTOR = (
    given("data", 1, 3, 16, 16)
    + nets.convolution("features", "data", "num_output: 8 kernel_size: 3 stride: 2 pad: 1")
    + head("boxes", 8)
    + head("scores", 6)
    + layer("priors", "PriorBox", "features data", fields=_PRIORS)
    + layer("found", "DetectionOutput", "boxes scores priors", fields=_DETECTIONS)
)
LSTM = (
    given("data", 3, 2, 4)
    + given("cont", 3, 2)
    + layer("lstm", "LSTM", "data cont", fields=f"recurrent_param {{ num_output: 5 {nets.GAUSSIAN} }}")
)
PYTHON = given("data", 4, 5) + dense("a", "data", 5) + nets.python("gain", "Gain", "a") + dense("b", "gain")
_NOISE = 'dummy_data_param { shape { dim: [4, 5] } shape { dim: [4, 3] } data_filler { type: "gaussian" } }'
DUMMY = layer("noise", "DummyData", tops="x y", fields=_NOISE) + samples.dense("fit", "x", 3)


def without_the_compiler(*jobs):
    """A job is a command line, or a plan and the files of inputs to give it. Gives the log."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", _CHILD, json.dumps(jobs)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stderr


def assert_runs_as_its_prototxt(text, sizes):
    Path("net.prototxt").write_text(text)
    save_weights(build(text), "w.caffemodel")
    caffec.compile("net.prototxt", weights="w.caffemodel", phase="TEST").save("net.plan")
    feeds = {f"{n}.npz": {name: normal(*shape) for name, shape in each.items()} for n, each in enumerate(sizes)}
    for name, feed in feeds.items():
        np.savez(name, **feed)
    without_the_compiler(["net.plan", *feeds], "run net.plan forward --input 0.npz --output first.npz")
    model = caffec.load("net.prototxt", weights="w.caffemodel")
    for name, feed in feeds.items():
        expected = model.run(feed)
        assert all(np.isfinite(array).all() and array.any() for array in expected.values())
        np.testing.assert_equal(dict(np.load(f"out_{name}")), expected)
    np.testing.assert_equal(dict(np.load("first.npz")), dict(np.load("out_0.npz")))


def images(*shapes):
    return [{"data": shape} for shape in shapes]


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        pytest.param(DETECTOR, images((1, 3, 16, 16), (3, 3, 16, 16), (1, 3, 23, 31), (2, 3, 40, 9)), id="detector"),
        pytest.param(nets.IMAGES, images((2, 4, 9, 9), (1, 4, 9, 9), (5, 4, 12, 17)), id="images"),
        pytest.param(nets.PRODUCTS, images((1, 512), (2, 512), (37, 512)), id="one_row_declared"),
        pytest.param(nets.PRODUCTS.replace("[1, 512]", "[8, 512]"), images((8, 512), (1, 512)), id="rows_declared"),
        pytest.param(LSTM, [{"data": (n, 2, 4), "cont": (n, 2)} for n in (3, 3, 7)], id="lstm"),
        pytest.param(PYTHON, images((4, 5), (4, 5), (9, 5), (1, 5)), id="python"),
    ],
)
def test_inference_at_the_declared_size_and_at_others(text, sizes):
    assert_runs_as_its_prototxt(text, sizes)


def test_mobilenet_ssd(corpus):
    text = (corpus / "chuanqi305__MobileNet-SSD" / "MobileNetSSD_deploy.prototxt").read_text()
    assert_runs_as_its_prototxt(text, images((1, 3, 300, 300), (2, 3, 300, 300), (1, 3, 320, 416)))


@pytest.mark.parametrize(
    ("net", "more"),
    [
        pytest.param(samples.CLASSIFIER, "test_iter: 2 test_interval: 2 display: 1", id="data"),
        pytest.param(samples.CLASSIFIER, 'iter_size: 2 type: "Adam" clip_gradients: 1', id="accumulating"),
        pytest.param(samples.RESTLESS, "test_iter: 1 test_interval: 2", id="recurrent"),
        pytest.param(DUMMY + samples.squared_error("fit"), "", id="dummy_data"),
        pytest.param(
            DUMMY + nets.python("gain", "Gain", "fit") + nets.python("loss", "SquaredError", "gain y", nets.LOSS),
            "",
            id="python",
        ),
    ],
)
def test_training_and_scoring(net, more, capfd):
    def scores(log):
        return [line.split("] ", 1)[1] for line in log.splitlines() if "] Batch " in line]

    samples.write_solver(f"{samples.FIXED} max_iter: 4 random_seed: 5 {more}", net)
    assert samples.caffec("compile solver.prototxt") == samples.caffec("train --solver solver.prototxt") == 0
    os.rename("run_iter_4.caffemodel", "w.caffemodel")
    assert samples.caffec("test --model net.prototxt --weights w.caffemodel --iterations 2") == 0
    expected = scores(capfd.readouterr().err)
    os.remove("net.prototxt")
    log = without_the_compiler("run solver.plan train", "run solver.plan test --weights w.caffemodel --iterations 2")
    samples.assert_equal(samples.stored_weights("run_iter_4.caffemodel"), samples.stored_weights("w.caffemodel"))
    assert scores(log) == expected != []
