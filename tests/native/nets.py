"""Small nets, run forward and backward, to compare the native engine with the reference."""

import numpy as np

from caffec import proto
from caffec.api.nets import open_net
from caffec.grammar import parse_text
from caffec.ir.net import NetState
from caffec.ir.options import Options

FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" }'


def make_net(layers, shape, phase="TRAIN", **options):
    """`layers` are (type, settings) in a chain from blob "x" to blob "y"."""
    text = f'force_backward: true input: "x" input_shape {{ dim: {list(shape)} }}'
    names = ["x", *(f"h{index}" for index in range(len(layers) - 1)), "y"]
    for (kind, settings), bottom, top in zip(layers, names, names[1:], strict=False):
        text += f'\nlayer {{ name: "{top}" type: "{kind}" bottom: "{bottom}" top: "{top}" {settings} }}'
    document, options = parse_text(text, "NetParameter"), Options(verify_passes=True, **options)
    return open_net(document, NetState(phase), options, solver=proto.new("SolverParameter"), seed=3)


def convolution(settings, kind="Convolution"):
    return kind, f"convolution_param {{ {settings} {FILLERS} }}"


def results(net, shape):
    random = np.random.default_rng(0)
    y = net.forward({"x": random.standard_normal(shape)}, record=True).blobs["y"]
    dx = net.backward({"y": random.standard_normal(y.shape)}, observe=["x"])["x"]
    return [y, dx, *(net.weights.gradient(param).read() for param in net.info.params)]


def assert_matches_reference(layers, shape, phase="TRAIN", **options):
    expected = results(make_net(layers, shape, phase, optimize=False, dtype="float64"), shape)
    actual = results(make_net(layers, shape, phase, **options), shape)
    tolerance = 1e-11 if options.get("dtype") == "float64" else 2e-5
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max(), err_msg=str((layers, shape)))
