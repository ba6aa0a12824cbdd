"""Files that earlier releases wrote. They are never to be written again: they stand for what users have kept.

Release 0.1.0 wrote all but `v2_conv.plan`. Its `adam_iter_8.caffemodel` is what it reached from `adam_iter_4`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import caffec
from tests.training import samples
from tests.training.samples import assert_close, assert_equal

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("name", ["v1_conv.plan", "v2_conv.plan"])
def test_an_inference_plan_gives_what_it_gave(name, monkeypatch):
    # As any later release finds them.
    monkeypatch.setattr("caffec.api.nets.VERSION", "later")
    monkeypatch.setattr("caffec.formats.plan.VERSION", "later")
    result = caffec.load(FIXTURES / name).run({"data": samples.IMAGES[:2] / np.float32(128) - 1})
    assert_close([result["prob"]], [np.load(FIXTURES / "conv_output.npy")], 1e-5)


@pytest.mark.parametrize("start", ["", "--snapshot adam_iter_4.solverstate", "--snapshot adam_iter_4.solverstate.h5"])
def test_training_goes_where_it_went(start):
    """The net shuffles its rows and has BatchNorm, Dropout and an LSTM whose state carries over. The solver is Adam."""
    for path in FIXTURES.glob("adam_iter_4.*") if start else ():
        shutil.copy(path, path.name)
    assert samples.caffec(f"run {FIXTURES}/v1_adam.plan train {start}") == 0
    assert_close(*map(samples.stored_weights, ("adam_iter_8.caffemodel", FIXTURES / "adam_iter_8.caffemodel")))


def test_a_plan_with_weights_scores_and_resumes():
    weights, bias = samples.stored_weights(FIXTURES / "v1_iter_2.caffemodel")
    model = caffec.load(FIXTURES / "v1.plan")
    error = samples.ROWS[:4] @ weights.T + bias - samples.TARGETS[:4]
    assert model.run()["loss"] == pytest.approx((error**2).sum() / 8, 1e-5)
    assert_equal([model.run({"x": np.zeros((1, 5)), "y": np.zeros((1, 3))}, ["fit"])["fit"][0]], [bias])

    assert samples.caffec(f"run {FIXTURES}/v1.plan train --snapshot {FIXTURES}/v1_iter_2.solverstate") == 0
    assert_close(
        samples.stored_weights("v1_iter_4.caffemodel"), samples.stored_weights(FIXTURES / "v1_iter_4.caffemodel")
    )
