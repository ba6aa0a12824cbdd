"""Turns a published deploy net into the files that every program in a benchmark starts from."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caffec import proto
from caffec.api.nets import open_net
from caffec.ir import cost
from caffec.ir.net import TEST, TRAIN, LayerGraph, NetState
from caffec.ir.options import Options
from caffec.ir.types import Array
from caffec.ir.unit import Mode
from caffec.proto import Document, to_text
from caffec.runtime.loading import save_weights
from caffec.runtime.opening import read_net

# Within the corpus folder. First the small detectors, depthwise nets and others that people deploy.
DEPLOYED = {
    "LeNet": "BVLC__caffe/mnist/lenet.prototxt",
    "RFB-320": "Linzaer__Ultra-Light-Fast-Generic-Face-Detector-1MB/RFB-320.prototxt",
    "WeChat-QR": "WeChatCV__opencv_3rdparty/detect.prototxt",
    "MobileNet-SSD": "chuanqi305__MobileNet-SSD/MobileNetSSD_deploy.prototxt",
    "ShuffleNet-v2": "farmingyard__ShuffleNet/shufflenet_v2_1x_deploy.prototxt",
    "ResNeXt-50": "soeaver__caffe-model/deploy_resnext50-32x4d.prototxt",
    "Xception": "soeaver__caffe-model/deploy_xception.prototxt",
    "waifu2x": "lltcggie__waifu2x-caffe/upconv_7_scale2.0x.prototxt",
    "MobileNet-v2": "shicai__MobileNet-Caffe/mobilenet_v2_deploy.prototxt",
    "ShuffleNet-v1": "farmingyard__ShuffleNet/shufflenet_1x_g3_deploy.prototxt",
    "Pelee": "eric612__MobileNet-YOLO/pelee_deploy.prototxt",
    "P-Net": "kpzhang93__MTCNN_face_detection_alignment/det1.prototxt",
    "SE-ResNet-50": "shicai__SENet-Caffe/se_resnet_50_v1_deploy.prototxt",
    "DenseNet-121": "soeaver__caffe-model/deploy_densenet121.prototxt",
    "O-Net": "kpzhang93__MTCNN_face_detection_alignment/det3.prototxt",
    "SphereFace": "wy1iu__sphereface/sphereface_deploy.prototxt",
}
NETS = DEPLOYED | {
    "AlexNet": "BVLC__caffe/bvlc_alexnet/deploy.prototxt",
    "GoogLeNet": "BVLC__caffe/bvlc_googlenet/deploy.prototxt",
    "ResNet-50": "KaimingHe__deep-residual-networks/ResNet-50-deploy.prototxt",
    "VGG-16": "ethereon__netscope/vgg-16.prototxt",
    "SqueezeNet-1.1": "forresti__SqueezeNet/v1.1/deploy.prototxt",
    "MobileNet-v1": "shicai__MobileNet-Caffe/mobilenet_deploy.prototxt",
    "Inception-v3": "soeaver__caffe-model/deploy_inception-v3.prototxt",
    "FCN-8s": "shelhamer__fcn.berkeleyvision.org/voc-fcn8s/deploy.prototxt",
    "ResNet-152": "KaimingHe__deep-residual-networks/ResNet-152-deploy.prototxt",
    "Pose-stage": str(Path(__file__).resolve().with_name("pose_stage.prototxt")),
}
CLASSICS = ["AlexNet", "GoogLeNet", "ResNet-50", "VGG-16", "SqueezeNet-1.1", "MobileNet-v1"]
# Heights and widths, for nets that are run on larger images than they declare.
IMAGE_SIZES = {"P-Net": (480, 480)}
# Over one image, a BatchNorm on a 1x1 blob would find no variance, and then magnify every rounding error.
_MIN_STATISTICS_BATCH = 4
_BLOCKS = {
    "Convolution": "convolution_param",
    "ConvolutionDepthwise": "convolution_param",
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
    outputs: list[str]


def write_case(
    source: Path,
    folder: Path,
    training: bool,
    batch: int,
    *,
    backend: str = "cpu",
    image_size: tuple[int, int] | None = None,
    softmax: bool = True,
) -> Case:
    """Writes net.prototxt, check.prototxt, weights.caffemodel, inputs.npz and case.json; to train, solver.prototxt."""
    folder.mkdir(parents=True, exist_ok=True)
    document = _with_live_fillers(_shared_layers(read_net(source)))
    layers = document.message.layer
    shape = layers[0].input_param.shape[0].dim
    shape[:] = [batch, shape[1], *(image_size or shape[2:])]
    random = np.random.default_rng(0)
    images = random.standard_normal((max(batch, _MIN_STATISTICS_BATCH), *shape[1:]), np.float32)
    classes = _write_weights(document, {layers[0].top[0]: images}, folder / "weights.caffemodel", backend)
    inputs = {layers[0].top[0]: images[:batch]}
    if training:
        layers[0].top.append("label")
        layers[0].input_param.shape.add(dim=[batch])
        layers[-1].type = "SoftmaxWithLoss"
        layers[-1].bottom.append("label")
        inputs["label"] = random.integers(classes, size=batch).astype(np.float32)
        (folder / "solver.prototxt").write_text(SOLVER)
    elif not softmax and layers[-1].type == "Softmax":
        del layers[-1]
    np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
    (folder / "net.prototxt").write_text(to_text(document.message))
    facts = _describe(document, training)
    # Losses can be compared only without dropout, since each program draws its own masks.
    for layer in layers:
        if layer.type == "Dropout":
            layer.dropout_param.dropout_ratio = 0
    (folder / "check.prototxt").write_text(to_text(document.message))
    # Last, so that it marks the folder as complete.
    (folder / "case.json").write_text(json.dumps(facts))
    return read_case(folder)


def read_case(folder: Path) -> Case:
    return Case(folder, **json.loads((folder / "case.json").read_text()))


def _shared_layers(document: Document) -> Document:
    """Without what only training uses, and without an SSD's priors and detections, which not every peer can run."""
    layers, cut = document.message.layer, set()
    for layer in list(layers):
        trains_only = list(layer.include) == [proto.new("NetStateRule", phase=TRAIN)]
        if trains_only or layer.type == "PriorBox" or cut.intersection(layer.bottom):
            cut.update(layer.top)
            layers.remove(layer)
    return document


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
    heads = {index: net.graph.layers[index].tops[0] for index in _heads(net.graph)}
    scores = net.forward(inputs, observe=list(heads.values())).blobs
    for index, name in heads.items():
        for use in net.info.uses[index]:
            net.weights.assign(use.param, net.weights.data(use.param).read() / scores[name].std())
    save_weights(net, path)
    return int(scores[heads[max(heads)]].shape[1])


def _heads(graph: LayerGraph) -> list[int]:
    """The convolutions and InnerProducts whose results reach no other."""
    heads: list[int] = []
    hidden: set[str] = set()
    for index, layer in reversed(list(enumerate(graph.layers))):
        is_hidden = not hidden.isdisjoint(layer.tops)
        if layer.type in _BLOCKS and not is_hidden:
            heads.append(index)
        if layer.type in _BLOCKS or is_hidden:
            hidden.update(layer.bottoms)
    return heads


def _describe(document: Document, training: bool) -> dict[str, int | list[str]]:
    net = open_net(document, NetState(TRAIN if training else TEST), Options(optimize=False))
    (graph,) = net.graphs(Mode.GRADIENTS if training else Mode.FORWARD)
    return {"flops": sum(cost.flops(node) for node in graph.nodes), "outputs": list(net.graph.outputs)}
