"""A host layer is a call from within the program, and costs the rest of the net nothing."""

from collections import Counter

import numpy as np
import pytest

from caffec.ir.graph import Kind
from caffec.ir.unit import Mode
from caffec.runtime.executor import Executor
from tests.compiler.nets import assert_close, build, conv, dense, given, gradients, layer, normal
from tests.compiler.test_host_layers import python
from tests.compiler.user_layers import Through

BODY = (
    given("data", 4, 3, 16, 16)
    + given("target", 4, 3)
    + conv("first", "data", 16)
    + layer("norm", "BatchNorm", "first", "first")
    + layer("relu", "ReLU", "first", "first")
    + conv("second", "first", 16)
    + dense("scores", "second")
)
FEED = {"data": normal(4, 3, 16, 16), "target": normal(4, 3, seed=1)}


def with_middle(middle):
    return build(BODY + middle + layer("loss", "EuclideanLoss", "last target"), "TRAIN")


@pytest.fixture
def units(monkeypatch):
    """Every unit that runs."""
    seen, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda self, unit, *rest: seen.append(unit) or run(self, unit, *rest))
    monkeypatch.setattr(Through, "calls", Counter())
    return seen


def test_a_step_with_a_python_layer_is_one_program_that_stores_no_gradient_or_tape(units):
    net, plain = (
        with_middle(python("through", "Through", "scores", "last")),
        with_middle(layer("last", "Power", "scores")),
    )
    losses = [each.step(0.001, iteration, FEED).loss for each in (net, plain) for iteration in range(3)]
    assert losses[:3] == pytest.approx(losses[3:], rel=1e-5)
    assert [unit.mode for unit in units] == [Mode.STEP] * 6
    assert Through.calls == {"forward": 3, "backward": 3}
    assert not net.weights.of_kind(Kind.GRADIENT)
    [graph], [plain_graph] = net.graphs(Mode.STEP), plain.graphs(Mode.STEP)
    packed = sum(value.nbytes for port, value in plain_graph.outputs.items() if port.kind is Kind.DERIVED)
    assert graph.arena_size <= 1.1 * (plain_graph.arena_size + packed)


def test_a_layer_whose_shapes_were_mispredicted_is_not_called_twice(units):
    middle = python("through", "Through", "scores") + python("some", "Positive", "through target", "last kept")
    net = build(BODY + middle + layer("loss", "EuclideanLoss", "last kept"), "TRAIN")
    for passes in range(1, 4):
        feed = FEED | {"target": normal(4, 3, seed=passes)}
        result = net.accumulate_gradients(feed, ["scores", "last"])
        np.testing.assert_array_equal(result.blobs["last"], result.blobs["scores"][feed["target"][:, 0] > 0])
        assert Through.calls == {"forward": passes, "backward": passes}


def test_a_misprediction_moves_the_statistics_once():
    feed = FEED | {"target": np.array([[1, 0, 0], [-1, 0, 0], [1, 2, 0], [-1, 0, 0]])}
    chosen = python("some", "Positive", "scores target", "last kept")
    selector = layer("column", "Slice", "target", "head rest", "slice_param { slice_point: 1 }")
    selector += layer("quiet", "Silence", "rest", "") + layer("positive", "Threshold", "head")
    filtered = selector + layer("some", "Filter", "scores target positive", "last kept")
    nets = [
        build(BODY + middle + layer("loss", "EuclideanLoss", "last kept"), "TRAIN") for middle in (chosen, filtered)
    ]
    for net in nets:
        net.accumulate_gradients(feed)
    assert_close(*map(gradients, nets))
    assert_close(*({param.key: net.weights.data(param).copy() for param in net.info.params} for net in nets))


def test_an_earlier_layer_reads_a_bottom_that_was_edited_going_backward(units):
    net = with_middle(layer("squashed", "Sigmoid", "scores") + python("scratching", "Scratching", "squashed", "last"))
    for passes in (1, 2, 3):
        net.clear_gradients()
        y = net.accumulate_gradients(FEED, ["last"]).blobs["last"]
        slope = y * (1 - y) if passes == 1 else 0.25
        np.testing.assert_allclose(gradients(net)["scores/1"], ((y - FEED["target"]) / 4 * slope).sum(0), rtol=1e-4)
    assert Through.calls == {"forward": 3, "backward": 3}
