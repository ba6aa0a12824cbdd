"""A NaN reaches the outputs that it would reach in Caffe, although cuDNN's fused ReLU drops it."""

import numpy as np
import pytest

from caffec.ir.opset import BiasedConv
from caffec.ir.unit import Mode
from tests.compiler.nets import conv, given, layer
from tests.cuda.harness import make_net, normal


def block(name, bottom):
    return conv(name, bottom, 8).replace("kernel_size: 3 pad: 1", "kernel_size: 1") + layer(
        f"{name}/relu", "ReLU", name, name
    )


NET = (
    given("x", 2, 8, 6, 6) + block("a", "x") + layer("root", "Power", "a", fields="power_param { power: 0.5 shift: 0 }")
)


@pytest.mark.parametrize("source", ["none", "input", "infinity", "weight", "bias", "layer"])
def test_nan_is_kept(any_gpu, source):
    text = (
        (NET.replace("shift: 0", "shift: -0.01") if source == "layer" else NET) + block("b", "root") + block("c", "b")
    )
    nets, x = [make_net(text, "TEST"), make_net(text, "TEST", backend="cpu", optimize=False)], normal(2, 8, 6, 6)
    x[0, :, 2, 3] = {"input": np.nan, "infinity": np.inf}.get(source, 1)
    for net in nets if source in ("weight", "bias") else ():
        param = next(each for each in net.info.params if each.key == f"c/{int(source == 'bias')}")
        numbers = net.weights.data(param).copy()
        numbers.flat[3] = np.nan
        net.weights.assign(param, numbers)
    found, expected = (net.forward({"x": x}).blobs["c"] for net in nets)
    assert np.isnan(expected).any() == (source != "none")
    np.testing.assert_allclose(found, expected, atol=1e-5)
    (graph,) = nets[0].graphs(Mode.FORWARD)
    assert sum(isinstance(node.op, BiasedConv) and node.op.relu for node in graph.nodes) == 3
    assert len(list(nets[0].programs)) == (1 if source == "none" else 2)
