"""What pycaffe relies on: any blob can be seen, any range of layers runs, and edited weights count."""

import itertools

import numpy as np
import pytest

from tests.compiler.nets import (
    assert_close,
    backward_in_ranges,
    build,
    conv,
    dense,
    forward_in_ranges,
    given,
    gradients,
    layer,
    normal,
)

NET = (
    "force_backward: true\n"
    + given("data", 2, 3, 5, 5)
    + conv("conv", "data")
    + layer("norm", "BatchNorm", "conv", "conv")
    + layer("scale", "Scale", "conv", "conv", "scale_param { bias_term: true }")
    + layer("flat", "Flatten", "conv")
    + layer("relu", "ReLU", "flat", "flat")
    + layer("tanh", "TanH", "conv")
    + dense("left", "flat")
    + dense("right", "tanh")
    + layer("loss", "EuclideanLoss", "left right")
)
FEED = {"data": normal(2, 3, 5, 5)}


def make(optimize=True):
    net = build(NET, optimize=optimize)
    for param in net.info.params:
        if not param.learnable:
            net.weights.assign(param, 1 + np.abs(normal(*param.shape)))
    return net


def whole_pass(net):
    blobs = net.forward(FEED, observe=net.info.blob_shapes, record=True).blobs
    return blobs, net.backward(observe=net.info.blob_shapes), gradients(net)


@pytest.fixture(scope="module")
def expected():
    return whole_pass(make(optimize=False))


def test_every_blob_and_gradient_can_be_seen_at_once(expected):
    for actual, wanted in zip(whole_pass(make()), expected, strict=True):
        assert_close(actual, wanted)
    # What reads the blob that the ReLU changes through Flatten passes its gradient to the ReLU.
    assert expected[0].keys() - expected[1].keys() == {"conv_scale_0_split_1"}


def test_each_blob_can_be_seen_alone(expected):
    net = make()
    for name, array in expected[0].items():
        assert_close(net.forward(FEED, observe=[name]).blobs, {name: array})


def test_an_in_place_blob_is_as_the_last_layer_run_left_it():
    net = make()
    relu = [each.name for each in net.graph.layers].index("relu")
    assert net.forward(FEED, range(relu), ["flat"]).blobs["flat"].min() < 0
    assert [array.min() for array in net.forward(FEED, range(relu + 1), ["flat", "conv"]).blobs.values()] == [0, 0]


def cut_at(*bounds):
    return [range(*pair) for pair in itertools.pairwise([0, *bounds, 11])]


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (cut_at(*range(1, 11)), cut_at(*range(1, 11))),
        (cut_at(*range(1, 11)), cut_at()),
        (cut_at(), cut_at(*range(1, 11))),
        (cut_at(3, 7), cut_at(6)),
        (cut_at(6), cut_at(2, 7)),
        (cut_at(5), cut_at(5, 9)),
    ],
)
def test_ranges_compose_to_the_whole(forward, backward, expected):
    net = make()
    blobs, loss = forward_in_ranges(net, FEED, forward)
    assert_close(blobs, expected[0])
    assert loss == pytest.approx(expected[0]["loss"], rel=1e-5)
    assert_close(backward_in_ranges(net, backward), {"data": expected[1]["data"]})
    assert_close(gradients(net), expected[2])


def test_backward_starts_from_a_seeded_blob_and_adds_up_param_gradients():
    net = build("force_backward: true\n" + given("data", 2, 4) + dense("ip", "data") + layer("p", "Softmax", "ip"))
    x, seed = normal(2, 4), normal(2, 3)
    net.forward({"data": x}, record=True)
    for _ in range(2):
        diffs = net.backward({"ip": seed}, range(2), ["data"])
    assert_close(diffs, {"data": seed @ net.weights.data(net.info.params[0]).read()})
    assert_close(gradients(net), {"ip/0": 2 * seed.T @ x, "ip/1": 2 * seed.sum(0)})


def test_edited_weights_refresh_their_folded_and_packed_copies():
    fast, plain = make(), make(optimize=False)
    feeds = [FEED, {"data": normal(1, 3, 5, 5, seed=1)}]
    for index in range(len(fast.info.params)):
        before = [fast.forward(feed).loss for feed in feeds]
        for net in (fast, plain):
            variable = net.weights.data(net.info.params[index])
            variable.read()[...] += 0.25
            variable.commit()
        after = [fast.forward(feed).loss for feed in feeds]
        assert after != before
        assert after == pytest.approx([plain.forward(feed).loss for feed in feeds], rel=1e-4)


def test_recurrent_state_carries_over_so_that_halves_make_the_whole():
    fields = 'recurrent_param { num_output: 3 weight_filler { type: "gaussian" } }'
    for kind in ("LSTM", "RNN"):
        text = given("x", 4, 2, 5) + given("cont", 4, 2) + layer("h", kind, "x cont", fields=fields)
        x, cont, net = normal(4, 2, 5), np.ones((4, 2)), build(text)
        halves = [net.forward({"x": half, "cont": cont[:2]}).blobs["h"] for half in (x[:2], x[2:])]
        assert_close({"h": np.concatenate(halves)}, build(text).forward({"x": x, "cont": cont}).blobs)
