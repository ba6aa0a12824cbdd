"""A model that is run again on the same shapes takes a shortcut, which must never show."""

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from caffec.runtime.net import Net
from tests.api.test_processes import LSTM, load
from tests.compiler.nets import conv, given, layer, normal

SHAPE = (1, 16, 40, 40)
NET = given("x", *SHAPE) + conv("y", "x", 16) + layer("z", "Sigmoid", "y")


def numbers(seed, shape=SHAPE):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def expected(model, feed, outputs=None):
    return model._net.forward(feed, observe=outputs).blobs


def test_a_repeated_run_does_not_go_through_the_net_and_gives_new_arrays(tmp_path, monkeypatch):
    model = load(NET, tmp_path)
    wanted = [expected(model, {"x": numbers(seed)})["z"] for seed in range(3)]
    results = [model.run({"x": numbers(0)})["z"]]
    monkeypatch.delattr(Net, "forward")
    results += [model.run({"x": numbers(seed)})["z"] for seed in (1, 2)]
    np.testing.assert_array_equal(results, wanted)
    assert model._net.passes == 6


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "x",
    [
        numbers(1, (1, 16, 20, 80)),
        numbers(1).astype(np.float64),
        numbers(1).astype(">f4"),
        numbers(1).swapaxes(2, 3),
        numbers(1).tolist(),
        unaligned(numbers(1)),
    ],
    ids=["shape", "type", "byte order", "strides", "list", "alignment"],
)
def test_an_input_may_differ_from_the_last_in_any_way(x, tmp_path):
    model = load(NET, tmp_path)
    model.run({"x": numbers(0)})
    got = model.run({"x": x})["z"]
    np.testing.assert_array_equal(got, expected(model, {"x": np.array(x, np.float32)})["z"])


def test_the_outputs_may_differ_from_the_last(tmp_path):
    model, feed, names = load(NET, tmp_path), {"x": numbers(0)}, ["y"]
    assert [list(model.run(feed, each)) for each in (None, names, "z", names)] == [["z"], ["y"], ["z"], ["y"]]
    names.append("x")
    for _ in range(2):
        np.testing.assert_array_equal(model.run(feed, names)["x"], feed["x"])


@pytest.mark.parametrize(
    ("feed", "code"),
    [
        ({}, "missing-input"),
        ({"w": numbers(0)}, "unknown-input"),
        ({"x": numbers(0), "w": numbers(0)}, "unknown-input"),
        ({"x": numbers(0).astype(complex)}, "bad-input"),
        ([numbers(0)], "bad-input"),
    ],
)
def test_a_bad_input_after_a_good_one_is_refused(feed, code, tmp_path):
    model = load(NET, tmp_path)
    model.run({"x": numbers(0)})
    with pytest.raises(Diagnostic) as caught:
        model.run(feed)
    assert caught.value.code == code


def test_a_change_of_weights_counts(tmp_path):
    model, feed = load(NET, tmp_path), {"x": numbers(0)}
    model.run(feed)
    for param in model._net.info.params:
        model._net.weights.assign(param, np.zeros(param.shape, np.float32))
    np.testing.assert_array_equal(model.run(feed)["z"], 0.5)


def test_state_goes_on_from_run_to_run(tmp_path):
    model = load(given("x", 2, 1, 3) + given("cont", 2, 1) + layer("h", "LSTM", "x cont", fields=LSTM), tmp_path)
    feed = {"x": normal(2, 1, 3).astype(np.float32), "cont": np.ones((2, 1), np.float32)}
    assert len({model.run(feed)["h"].tobytes() for _ in range(3)}) == 3


def test_labels_are_checked_in_every_run(tmp_path):
    model = load(given("x", 2, 3) + given("label", 2) + layer("hits", "Accuracy", "x label"), tmp_path)
    model.run({"x": numbers(0, (2, 3)), "label": np.float32([0, 2])})
    with pytest.raises(Diagnostic, match="label"):
        model.run({"x": numbers(0, (2, 3)), "label": np.float32([0, 3])})
