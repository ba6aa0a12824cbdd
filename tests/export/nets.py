"""Small nets with random weights, and the command line in this process."""

from pathlib import Path

import numpy as np

from caffec.api.nets import open_net
from caffec.cli.main import main
from caffec.grammar import parse_text
from caffec.ir.net import NetState
from caffec.ir.options import Options
from caffec.runtime.loading import save_weights
from tests.compiler.nets import layer
from tests.conformance.trial import source_layer


def conv(name, bottom, settings="", kind="Convolution", more=""):
    return layer(name, kind, bottom, None, f"convolution_param {{ num_output: 4 kernel_size: 3 {settings} }} {more}")


def normalised(blob, top=None):
    """BatchNorm and Scale, in place unless `top` is given."""
    top = top or blob
    scale = layer(f"{top}_scale", "Scale", top, top, "scale_param { bias_term: true }")
    return layer(f"{top}_bn", "BatchNorm", blob, top) + "\n" + scale


def trained(*layers, shape=(2, 4, 7, 7)):
    """Also saved as net.prototxt and net.caffemodel."""
    text = "\n".join([source_layer("data", shape), *layers])
    net = open_net(parse_text(text, "NetParameter"), NetState(), Options(optimize=False), seed=0)
    generator = np.random.default_rng(0)
    for param in net.info.params:
        numbers = generator.normal(0, 0.3, param.shape) if param.learnable else generator.uniform(0.5, 2, param.shape)
        net.weights.assign(param, numbers)
    Path("net.prototxt").write_text(text)
    save_weights(net, "net.caffemodel")
    return net


def export(output, *flags):
    return main(["export", "net.prototxt", "--weights", "net.caffemodel", "-o", output, *flags])
