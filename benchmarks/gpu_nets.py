"""Published deploy nets, made ready to time: random weights, any batch size, and a loss for training."""

from pathlib import Path

import numpy as np

from caffec import proto
from caffec.compiler.options import Options
from caffec.ir.net import TRAIN, NetState
from caffec.ir.types import Array
from caffec.runtime.net import Net
from caffec.runtime.opening import read_net

# Within the corpus folder.
NETS = {
    "LeNet": "BVLC__caffe/mnist/lenet.prototxt",
    "AlexNet": "BVLC__caffe/bvlc_alexnet/deploy.prototxt",
    "GoogLeNet": "BVLC__caffe/bvlc_googlenet/deploy.prototxt",
    "ResNet-50": "KaimingHe__deep-residual-networks/ResNet-50-deploy.prototxt",
}
# The rate is too small to blow up random weights, however many steps are timed.
RATE, MOMENTUM, DECAY = 1e-6, 0.9, 5e-4


def open_net(path: Path, phase: str, batch: int, options: Options) -> tuple[Net, dict[str, Array]]:
    """A net that has one input and ends in a Softmax, and a batch to feed it."""
    document = read_net(path)
    layers = document.message.layer
    source, last = layers[0], layers[-1]
    shape = source.input_param.shape[0].dim
    shape[0] = batch
    random = np.random.default_rng(0)
    feed = {source.top[0]: random.standard_normal(tuple(shape), np.float32)}
    for layer in layers:
        # Fillers that keep activations near 1 through any depth, so that comparing outputs means something.
        for block in {"Convolution": ["convolution_param"], "InnerProduct": ["inner_product_param"]}.get(
            layer.type, []
        ):
            getattr(layer, block).weight_filler.CopyFrom(proto.new("FillerParameter", type="xavier"))
        if layer.type == "BatchNorm":
            layer.batch_norm_param.ClearField("use_global_stats")
    if phase == TRAIN:
        source.top.append("label")
        source.input_param.shape.add(dim=[batch])
        last.type = "SoftmaxWithLoss"
        last.bottom.append("label")
    solver = proto.new("SolverParameter", momentum=MOMENTUM, weight_decay=DECAY)
    net = Net(document, NetState(phase), options, solver=solver, seed=0)
    if phase == TRAIN:
        feed["label"] = random.integers(net.info.blob_shapes[last.bottom[0]][1], size=batch).astype(np.float32)
    for layer, uses in zip(net.graph.layers, net.info.uses, strict=True):
        if layer.type == "BatchNorm":
            # A mean of 0 and a variance of 1, over one batch.
            for use in uses[1:]:
                net.weights.assign(use.param, np.ones(use.shape))
    return net, feed
