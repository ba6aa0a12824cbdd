"""A convolution that is fused with the window after it gives the bits that the two kernels would."""

import math
import random

import numpy as np
import pytest

from caffec.backends.cpu.native import line_buffers
from caffec.backends.cpu.native.codegen import jit
from caffec.backends.cpu.native.host import supported
from caffec.ir.unit import Mode
from tests.native import guarded  # noqa: F401 (registers the backend)
from tests.native.nets import convolution, make_net


def pooling(draw, channels):
    kernel = draw.randint(2, 4)
    window = f"kernel_size: {kernel} stride: {draw.randint(1, 3)} pad: {draw.randrange(kernel)}"
    return [("Pooling", f"pooling_param {{ pool: {draw.choice(['MAX', 'AVE'])} {window} }}")]


def depthwise(draw, channels):
    window = f"kernel_size: {[draw.choice([1, 3, 3, 5, 9]), draw.choice([3, 9])]} stride: {draw.randint(1, 3)}"
    gaps = f"pad: {draw.randint(0, 4)} dilation: {draw.choice([1, 1, 2])}"
    return [convolution(f"num_output: {channels} group: {channels} {window} {gaps}")]


def separable(draw, channels):
    between = [("ReLU", "")][: draw.randint(0, 1)]
    return [*depthwise(draw, channels), *between, convolution(f"num_output: {draw.choice([8, 70])} kernel_size: 1")]


def patterns(net):
    return [node.pattern for node in net.graphs(Mode.FORWARD)[0].nodes]


@pytest.mark.parametrize("reader", [pooling, depthwise, separable])
@pytest.mark.parametrize("instruction_set", supported())
def test_any_window_on_any_ring(reader, instruction_set, monkeypatch):
    draw = random.Random(reader.__name__ + instruction_set)
    for _ in range(10 if instruction_set == next(iter(supported())) else 2):
        channels, kernel = draw.choice([16, 37]), draw.choice([1, 3])
        first = convolution(f"num_output: {channels} kernel_size: {kernel} pad: {kernel // 2}")
        layers = [first, *[("PReLU", "")][: draw.randint(0, 1)], *reader(draw, channels), ("ReLU", "")]
        shape = (draw.randint(1, 3), 3, draw.randint(18, 70), draw.randint(18, 40))
        feed = {"x": np.random.default_rng(0).standard_normal(shape)}
        monkeypatch.setattr(line_buffers, "_MIN_ELEMENTS", math.inf)
        expected = make_net(layers, shape, "TEST", instruction_set=instruction_set).forward(feed).blobs["y"]
        monkeypatch.setattr(line_buffers, "_MIN_ELEMENTS", 0)
        monkeypatch.setattr(line_buffers, "_L2_SHARE", draw.choice([1, 30, 1000]))
        options = {"backend": "guarded", "threads": draw.choice([1, 2, 5]), "instruction_set": instruction_set}
        net = make_net(layers, shape, "TEST", **options)
        np.testing.assert_array_equal(net.forward(feed).blobs["y"], expected, err_msg=str((layers, shape)))
        (region,) = [each for each in patterns(net) if each not in ("map", "concat", "broadcast", "reshape")]
        assert region.startswith("direct_conv+")


BLOCK = [
    convolution("num_output: 96 kernel_size: 1"),
    ("ReLU", ""),
    convolution("num_output: 96 group: 96 kernel_size: 3 pad: 1 stride: 2"),
    ("ReLU", ""),
    convolution("num_output: 24 kernel_size: 1"),
]


def test_an_inverted_residual_block_on_a_large_image_stores_nothing_between_its_layers():
    (graph,) = make_net(BLOCK, (1, 16, 112, 112), "TEST").graphs(Mode.FORWARD)
    assert "direct_conv+map+depthwise+map+direct_conv+map" in [node.pattern for node in graph.nodes]
    assert graph.arena_size < 96 * 112 * 112 * 4 / 2


def test_a_size_that_brings_a_line_buffer_needs_no_new_kernel():
    net = make_net(BLOCK, (1, 16, 40, 40), "TEST")
    assert "direct_conv+map" in patterns(net)
    net.forward({"x": np.ones((1, 16, 40, 40))})
    loaded = set(jit.loaded)
    net.forward({"x": np.ones((1, 16, 112, 112))})
    assert set(jit.loaded) == loaded
