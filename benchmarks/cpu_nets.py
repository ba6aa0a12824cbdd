"""Turns a published deploy net into the files that every program in a benchmark starts from."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caffec import proto
from caffec.api.nets import open_net
from caffec.cli.main import main
from caffec.ir import cost
from caffec.ir.net import TEST, TRAIN, NetState
from caffec.ir.options import Options
from caffec.ir.types import Array
from caffec.ir.unit import Mode
from caffec.proto import Document, to_text
from caffec.runtime.loading import save_weights
from caffec.runtime.opening import read_net

# Within the corpus folder.
NETS = {
    "AlexNet": "BVLC__caffe/bvlc_alexnet/deploy.prototxt",
    "GoogLeNet": "BVLC__caffe/bvlc_googlenet/deploy.prototxt",
    "ResNet-50": "KaimingHe__deep-residual-networks/ResNet-50-deploy.prototxt",
    "VGG-16": "ethereon__netscope/vgg-16.prototxt",
    "SqueezeNet-1.1": "forresti__SqueezeNet/v1.1/deploy.prototxt",
    "MobileNet-v1": "shicai__MobileNet-Caffe/mobilenet_deploy.prototxt",
    "Inception-v3": "soeaver__caffe-model/deploy_inception-v3.prototxt",
    "MobileNet-v2": "shicai__MobileNet-Caffe/mobilenet_v2_deploy.prototxt",
    "FCN-8s": "shelhamer__fcn.berkeleyvision.org/voc-fcn8s/deploy.prototxt",
    "ResNet-152": "KaimingHe__deep-residual-networks/ResNet-152-deploy.prototxt",
}
_BLOCKS = {
    "Convolution": "convolution_param",
    "Deconvolution": "convolution_param",
    "InnerProduct": "inner_product_param",
}
# The rate is too small to blow up random weights, however many steps are timed.
SOLVER = 'net: "net.prototxt" base_lr: 1e-6 lr_policy: "fixed" momentum: 0.9 weight_decay: 5e-4 max_iter: 1000000'


@dataclass(frozen=True)
class Case:
    folder: Path
    # Of one pass or step, counting every convolution as direct.
    flops: int


def write_case(
    source: Path, folder: Path, training: bool, batch: int, with_onnx: bool = False, backend: str = "cpu"
) -> Case:
    """Writes net.prototxt, weights.caffemodel and inputs.npz; for training also solver.prototxt and check.prototxt."""
    folder.mkdir(parents=True)
    document = _with_live_fillers(read_net(source))
    layers = document.message.layer
    shape = layers[0].input_param.shape[0].dim
    shape[0] = batch
    random = np.random.default_rng(0)
    inputs = {layers[0].top[0]: random.standard_normal(tuple(shape), np.float32)}
    classes = _write_weights(document, inputs, folder / "weights.caffemodel", backend)
    if training:
        layers[0].top.append("label")
        layers[0].input_param.shape.add(dim=[batch])
        layers[-1].type = "SoftmaxWithLoss"
        layers[-1].bottom.append("label")
        inputs["label"] = random.integers(classes, size=batch).astype(np.float32)
        (folder / "solver.prototxt").write_text(SOLVER)
    np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
    (folder / "net.prototxt").write_text(to_text(document.message))
    flops = _count_flops(document, training)
    # Losses can be compared only without dropout, since each program draws its own masks.
    for layer in layers:
        if layer.type == "Dropout":
            layer.dropout_param.dropout_ratio = 0
    (folder / "check.prototxt").write_text(to_text(document.message))
    if with_onnx:
        net, weights, onnx = (str(folder / name) for name in ("net.prototxt", "weights.caffemodel", "net.onnx"))
        if main(["export", net, "--weights", weights, "-o", onnx, "--minloglevel=2"]):
            raise SystemExit(f"could not export {source}")
    return Case(folder, flops)


def _with_live_fillers(document: Document) -> Document:
    """Activations must stay near 1 through any depth, or comparing outputs would mean nothing."""
    for layer in document.message.layer:
        if layer.type in _BLOCKS:
            block = getattr(layer, _BLOCKS[layer.type])
            block.weight_filler.CopyFrom(proto.new("FillerParameter", type="msra"))
            block.bias_filler.CopyFrom(proto.new("FillerParameter", type="gaussian", std=0.1))
        if layer.type == "BatchNorm":
            layer.batch_norm_param.ClearField("use_global_stats")
        if layer.type == "Scale":
            # Centred on ReLU's kink, a deep random net is chaotic, and no two programs agree to four digits.
            layer.scale_param.bias_filler.CopyFrom(proto.new("FillerParameter", type="gaussian", mean=1, std=0.1))
    return document


def _write_weights(document: Document, inputs: dict[str, Array], path: Path, backend: str) -> int:
    """One training pass gives BatchNorm its statistics, and the scores their scale. Gives the number of classes."""
    net = open_net(document, NetState(TRAIN), Options(backend), seed=0)
    last = max(index for index, layer in enumerate(net.graph.layers) if layer.type in _BLOCKS)
    name = net.graph.layers[last].tops[0]
    scores = net.forward(inputs, observe=[name]).blobs[name]
    for use in net.info.uses[last]:
        net.weights.assign(use.param, net.weights.data(use.param).read() / scores.std())
    save_weights(net, path)
    return int(scores.shape[1])


def _count_flops(document: Document, training: bool) -> int:
    net = open_net(document, NetState(TRAIN if training else TEST), Options(optimize=False))
    (graph,) = net.graphs(Mode.GRADIENTS if training else Mode.FORWARD)
    return sum(cost.flops(node) for node in graph.nodes)
