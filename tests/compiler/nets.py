"""Short ways to write, build and print nets."""

import numpy as np

from caffec import proto
from caffec.api.nets import open_net
from caffec.grammar import parse_text
from caffec.ir.net import NetState
from caffec.ir.options import Options
from tests.conformance.cases import wiring
from tests.reference import closeness

GAUSSIAN = 'weight_filler { type: "gaussian" std: 0.3 } bias_filler { type: "gaussian" std: 0.3 }'


def layer(name, kind, bottoms="", tops=None, fields=""):
    """Bottoms and tops are names with spaces between. The top is named after the layer unless given."""
    return wiring.layer(kind, bottoms, name if tops is None else tops, fields, name)


def given(name, *shape):
    return layer(name, "Input", fields=f"input_param {{ shape {{ dim: {list(shape)} }} }}")


def conv(name, bottom, outputs=4, fields=""):
    param = f"convolution_param {{ num_output: {outputs} kernel_size: 3 pad: 1 {GAUSSIAN} }}"
    return layer(name, "Convolution", bottom, fields=f"{param} {fields}")


def dense(name, bottom, outputs=3, fields=""):
    param = f"inner_product_param {{ num_output: {outputs} {GAUSSIAN} }}"
    return layer(name, "InnerProduct", bottom, fields=f"{param} {fields}")


def build(text, phase="TEST", level=0, stages=(), observe_passes=None, **options):
    return open_net(
        parse_text(text, "NetParameter", "net.prototxt"),
        NetState(phase, level, stages),
        Options(**{"verify_passes": True} | options),
        solver=proto.new("SolverParameter"),
        seed=1,
        observe_passes=observe_passes,
    )


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def gradients(net):
    return {param.key: net.weights.gradient(param).read().copy() for param in net.info.params}


def assert_close(actual, expected):
    """Two dicts of arrays."""
    assert actual.keys() == expected.keys()
    closeness.assert_close(actual, expected, "the two runs")


def train(net, feed, steps, rate=0.05):
    """The loss before each step."""
    losses = []
    for iteration in range(steps):
        net.weights.clear_gradients()
        losses.append(net.accumulate_gradients(feed).loss)
        net.update(rate, iteration)
    return losses


def forward_in_ranges(net, feed, ranges):
    blobs, loss = dict(feed), 0
    for layers in ranges:
        written = {name: None for index in layers for name in net.graph.layers[index].written}
        # Each range then draws the random numbers of the first pass.
        net.passes = 0
        result = net.forward(blobs, layers, written, record=True)
        blobs, loss = blobs | result.blobs, loss + result.loss
    return blobs, loss


def backward_in_ranges(net, ranges):
    diffs = {}
    for layers in reversed(ranges):
        members = [net.graph.layers[index] for index in layers]
        written = {name for each in members if each.bottoms for name in each.written}
        made = {name for each in members if each.bottoms for name in each.tops if name not in each.bottoms}
        read = {name for each in members for name in each.bottoms} - made
        seeds = {name: diffs.pop(name) for name in written & diffs.keys()}
        diffs |= net.backward(seeds, layers, read)
    return diffs
