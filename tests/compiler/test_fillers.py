"""Fillers draw from Caffe's distributions, in params and in DummyData."""

import json
import math

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from tests.compiler.nets import build, dense, given, layer

# 4500 of its elements lie behind each index of axis 0, and 9000 behind each of axis 1.
SHAPE = (40, 20, 15, 15)


def dummy(filler, shape=SHAPE):
    return layer(
        "x", "DummyData", fields=f"dummy_data_param {{ shape {{ dim: {list(shape)} }} data_filler {{ {filler} }} }}"
    )


def filled(filler, shape=SHAPE):
    return build(dummy(filler, shape), optimize=False).forward().blobs["x"]


def assert_moments(x, mean, deviation, kurtosis):
    assert x.mean() == pytest.approx(mean, abs=0.01 * deviation)
    assert x.std() == pytest.approx(deviation, rel=0.01)
    assert (((x - mean) / deviation) ** 4).mean() == pytest.approx(kurtosis, rel=0.05)


def test_uniform():
    x = filled('type: "uniform" min: -1 max: 3')
    assert -1 <= x.min() < x.max() <= 3
    assert_moments(x, 1, 4 / math.sqrt(12), 1.8)


def test_gaussian():
    assert_moments(filled('type: "gaussian" mean: 2 std: 0.5'), 2, 0.5, 3)


def test_sparse_keeps_its_share_of_the_first_axis():
    assert np.mean(filled('type: "gaussian" sparse: 10') != 0) == pytest.approx(10 / 40, abs=0.005)


@pytest.mark.parametrize(("norm", "fan"), [("", 4500), ("FAN_OUT", 9000), ("AVERAGE", 6750)])
def test_xavier_and_msra(norm, fan):
    setting = f"variance_norm: {norm}" if norm else ""
    assert_moments(filled(f'type: "xavier" {setting}'), 0, math.sqrt(1 / fan), 1.8)
    assert_moments(filled(f'type: "msra" {setting}'), 0, math.sqrt(2 / fan), 3)


def test_xavier_on_five_axes():
    assert_moments(filled('type: "xavier"', (40, 20, 3, 5, 15)), 0, math.sqrt(1 / 4500), 1.8)


def test_positive_unitball():
    x = filled('type: "positive_unitball"', (5, 3, 2))
    assert x.min() >= 0
    np.testing.assert_allclose(x.sum((1, 2)), 1, rtol=1e-6)


@pytest.mark.parametrize("taps", [[0.5, 0.5], [0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25]])
def test_bilinear(taps):
    shape = (2, 1, len(taps), len(taps))
    np.testing.assert_allclose(filled('type: "bilinear"', shape), np.broadcast_to(np.outer(taps, taps), shape))


@pytest.mark.parametrize(
    "filler", ['type: "bilinear"', "sparse: 2", 'type: "uniform" min: 2 max: 1', 'type: "gaussian" std: -1']
)
def test_bad_settings_are_refused(filler):
    with pytest.raises(Diagnostic, match="bad-filler"):
        filled(filler, (2, 3))


def weights_of(text):
    net = build(given("data", 2, 4) + text, optimize=False)
    return {param.key: net.weights.data(param).read() for param in net.info.params}


def test_weights_are_zero_by_default():
    weights = weights_of(layer("ip", "InnerProduct", "data", fields="inner_product_param { num_output: 3 }"))
    assert [np.count_nonzero(array) for array in weights.values()] == [0, 0]


def test_a_layers_weights_depend_on_the_seed_and_its_name_alone():
    alone, both = weights_of(dense("b", "data")), weights_of(dense("a", "data") + dense("b", "data"))
    np.testing.assert_array_equal(alone["b/0"], both["b/0"])
    assert not np.array_equal(both["a/0"], both["b/0"])


def test_dummy_data_draws_anew_and_resumes_from_its_position():
    first, second = (build(dummy('type: "gaussian"', (3,)), optimize=False) for _ in range(2))
    earlier = first.forward().blobs["x"]
    second.hosts.layers[0].seek(json.loads(json.dumps(first.hosts.layers[0].position())))
    later = first.forward().blobs["x"]
    assert not np.array_equal(earlier, later)
    np.testing.assert_array_equal(second.forward().blobs["x"], later)


def test_a_constant_top_is_fresh_for_each_in_place_layer():
    net = build(dummy("value: 1", (2,)) + layer("double", "Power", "x", "x", "power_param { scale: 2 }"))
    assert [net.forward().blobs["x"].tolist() for _ in range(3)] == [[2, 2]] * 3
