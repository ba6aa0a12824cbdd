"""What a net carries from pass to pass: recurrent state, random numbers, and the place in a plugin's data."""

import numpy as np
import pytest

from caffec.layers import HostLayer, LayerType, layer_types
from tests.compiler.nets import build, given, layer, normal
from tests.training import samples
from tests.training.samples import assert_equal, live_weights, make_solver


@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
@pytest.mark.parametrize("streams", [1, 5])
def test_recurrent_state_survives_a_change_in_the_number_of_streams(kind, streams):
    param = 'recurrent_param { num_output: 4 weight_filler { type: "gaussian" } }'
    text = given("x", 2, 3, 5) + given("cont", 2, 3) + layer("h", kind, "x cont", fields=param)
    x, kept = normal(4, 5, 5), min(streams, 3)
    whole = build(text).forward({"x": x[:, :3], "cont": np.ones((4, 3))}).blobs["h"]
    fresh = build(text).forward({"x": x[2:], "cont": np.ones((2, 5))}).blobs["h"]
    net = build(text)
    net.forward({"x": x[:2, :3], "cont": np.ones((2, 3))})
    found = net.forward({"x": x[2:, :streams], "cont": np.ones((2, streams))}).blobs["h"]
    np.testing.assert_allclose(found[:, :kept], whole[2:, :kept], atol=1e-5)
    np.testing.assert_allclose(found[:, kept:], fresh[:, kept:streams], atol=1e-5)


class Draws(HostLayer):
    """A plugin's data layer, which draws each batch from the seed and the batch's number."""

    def setup(self, bottoms):
        self.count = 0
        return [(4, 5), (4, 3)]

    def forward(self, bottoms):
        self.count += 1
        random = np.random.default_rng([self.context.seed, self.count])
        return [random.normal(size=(4, 5)), random.normal(size=(4, 3))]

    def position(self):
        return {"count": self.count}

    def seek(self, position):
        self.count = position["count"]


def test_a_plugins_data_layer_resumes_like_a_built_in_one(monkeypatch):
    monkeypatch.setitem(layer_types.loaded(), "Draws", LayerType("Draws", host=Draws, bottoms=0, tops=2))
    net = layer("draws", "Draws", "", "x y") + samples.dense("fit", "x", 3) + samples.squared_error("fit")
    # With no random_seed, the second solver starts with another seed.
    unbroken, resumed = make_solver(net=net), make_solver(net=net)
    unbroken.step(3)
    resumed.restore(unbroken.snapshot())
    for solver in (unbroken, resumed):
        solver.step(3)
    assert_equal(live_weights(resumed.net), live_weights(unbroken.net))
