"""One program serves many input sizes, and is at each what compiling for that size gives."""

import math

import numpy as np
import pytest

from caffec.compiler.pipeline import listing
from caffec.ir.sizes import SizeTrace
from caffec.ir.specialise import specialise
from caffec.ir.unit import Mode
from caffec.layers import Expansion, layer
from tests.compiler import nets
from tests.compiler.nets import build, conv, given

FREE = (0, 2, 3)
STRIDED = f"convolution_param {{ num_output: 8 kernel_size: 3 stride: 2 pad: 1 {nets.GAUSSIAN} }}"
FULLY_CONVOLUTIONAL = (
    given("data", 2, 3, 20, 24)
    + conv("a", "data", 8)
    + nets.layer("norm", "BatchNorm", "a", "a")
    + nets.layer("prelu", "PReLU", "a", "a")
    + nets.layer("pool", "Pooling", "a", fields="pooling_param { kernel_size: 3 stride: 2 }")
    + nets.layer("b", "Convolution", "pool", fields=STRIDED)
    + nets.layer("prob", "Softmax", "b", fields="loss_weight: 1")
)


def test_arithmetic_is_done_again_and_comparisons_become_guards():
    trace = SizeTrace()
    height = trace.input(10, free=True)
    rows = math.ceil((height - 3) / 2) + 1
    assert rows > 2
    rule = trace.rule()
    assert rule.evaluate([21])[rows.term] == 10
    assert rule.evaluate([5]) is None


@pytest.mark.parametrize("use", [int, float, str, range, np.asarray, lambda size: f"{size:3}", lambda size: [0] * size])
def test_whatever_needs_the_number_pins_it(use):
    trace = SizeTrace()
    use(trace.input(10, free=True) * 2)
    assert trace.rule().evaluate([10]) is not None
    assert trace.rule().evaluate([11]) is None


def at(unit, shape):
    return unit._replace(inputs=(("data", shape),))


@pytest.mark.parametrize(("phase", "mode"), [("TEST", Mode.FORWARD), ("TRAIN", Mode.FORWARD)])
@pytest.mark.parametrize("shape", [(2, 3, 21, 24), (5, 3, 37, 90), (3, 3, 64, 64)])
def test_a_specialised_program_is_the_one_compiled_for_its_size(phase, mode, shape):
    net = build(FULLY_CONVOLUTIONAL, phase)
    (unit,) = net.declared_units(mode)
    general, exact = net.programs.compiler.compile(unit, FREE), net.programs.compiler.compile(at(unit, shape))
    assert listing(general, at(unit, shape), "") == listing(exact, at(unit, shape), "")


def test_training_at_ever_new_sizes_compiles_twice_and_gives_the_same_bits(monkeypatch):
    net, compiled = build(FULLY_CONVOLUTIONAL, "TRAIN"), []
    compile_unit = type(net.programs.compiler).compile
    monkeypatch.setattr(
        type(net.programs.compiler), "compile", lambda *args: compiled.append(args) or compile_unit(*args)
    )
    for height in range(30, 42):
        feed = {"data": nets.normal(2, 3, height, 71 - height // 2)}
        net.weights.clear_gradients()
        net.accumulate_gradients(feed)
    assert len(compiled) == 2
    fresh = build(FULLY_CONVOLUTIONAL, "TRAIN")
    fresh.accumulate_gradients(feed)
    np.testing.assert_equal(nets.gradients(net), nets.gradients(fresh))


def test_a_size_that_a_layer_refuses_is_still_its_error():
    net = build(FULLY_CONVOLUTIONAL)
    for size in (20, 30):
        net.forward({"data": np.zeros((1, 3, size, size))})
    with pytest.raises(RuntimeError, match='layer "pool" has no output'):
        net.forward({"data": np.zeros((1, 3, 1, 1))})


@layer("CountsBits")
def counts_bits(site, x):
    return Expansion(x * x.shape[2].bit_length())


def test_a_layer_that_does_not_declare_any_size_sees_integers():
    net = build(given("data", 1, 1, 4, 1) + nets.layer("y", "CountsBits", "data"))
    assert [net.forward({"data": np.ones((1, 1, n, 1))}).blobs["y"].max() for n in (4, 9, 17)] == [3, 4, 5]
    (unit,) = net.declared_units(Mode.FORWARD)
    assert specialise(net.programs.compiler.compile(unit, FREE), [1, 1, 5, 1]) is None
