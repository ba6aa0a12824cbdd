"""Every deploy net runs, or says why it cannot."""

import math

import numpy as np
import pytest

import caffec
from caffec.api import nets
from caffec.ir.net import NetState
from caffec.ir.options import Options
from caffec.ir.unit import Mode
from caffec.layers import layer_types
from caffec.proto import to_text
from caffec.runtime.loading import save_weights
from caffec.runtime.opening import read_net, read_net_or_solver
from tests.corpus.manifest import for_each_row, is_deploy_net, rows
from tests.reference.closeness import relative_error

# The diagnostic's code, and words that it must contain.
REFUSED = {
    "BVLC__caffe/pycaffe/linreg.prototxt": ("missing-module", "pyloss"),
    "soeaver__caffe-model/deploy_rfcn_voc_resnet18-priv-merge.prototxt": ("missing-module", "rpn.proposal_layer"),
    "rbgirshick__py-faster-rcnn/VGG16_faster_rcnn_end2end_test.prototxt": ("missing-module", "rpn.proposal_layer"),
    "rbgirshick__py-faster-rcnn/ZF_faster_rcnn_alt_opt_rpn_test.pt": ("missing-module", "rpn.proposal_layer"),
    "chuanqi305__MobileNet-SSD/MobileNetSSD_deploy_template.prototxt": ("wrong-type", "is a template"),
}
# OpenCV reads these, but has neither FaceBoxes' priors, nor Caffe's order of an LSTM's weights, nor HED's Crop.
NOT_FOR_OPENCV = (
    "sfzhang15__FaceBoxes/deploy.prototxt",
    "LisaAnne__lisa-caffe-public/deploy_lstm.prototxt",
    "s9xie__hed/deploy.prototxt",
)
# Past either of these, a net is only compiled, unless the run is a full one.
MOST_PRODUCTS, MOST_WEIGHTS = 5e9, 3e7
NOISE = np.random.default_rng(0).normal(size=10007).astype(np.float32)


@pytest.fixture
def full(request):
    return request.config.getoption("--full-corpus")


def open_net(path, shapes=None):
    return nets.open_net(read_net(path), NetState(), Options(), shapes=shapes, seed=0)


def input_shapes(net):
    pairs = zip(net.graph.layers, net.info.top_shapes, strict=True)
    return {
        top: shape for layer, tops in pairs if not layer.bottoms for top, shape in zip(layer.tops, tops, strict=True)
    }


def with_batch_of_1(path, net):
    """A recurrent net's batch is tied to its number of steps."""
    shapes = input_shapes(net)
    if any(layer.type == "LSTM" for layer in net.graph.layers) or all(shape[0] == 1 for shape in shapes.values()):
        return net
    return open_net(path, {name: (1, *shape[1:]) for name, shape in shapes.items()})


def is_large(net):
    products = sum(
        math.prod(uses[0].shape) * math.prod(tops[0]) / tops[0][1]
        for uses, tops in zip(net.info.uses, net.info.top_shapes, strict=True)
        if uses and len(uses[0].shape) > 1
    )
    return products > MOST_PRODUCTS or sum(math.prod(param.shape) for param in net.info.params) > MOST_WEIGHTS


def make_up_numbers(net):
    """Gives the net weights that keep its blobs in range, faster than its fillers would. Returns a feed."""
    for param in net.info.params:
        noise = np.resize(NOISE, param.shape)
        if param.owner.type in ("BatchNorm", "BN", "Scale", "Normalize"):
            net.weights.assign(param, 0.75 + 0.1 * np.tanh(noise))
        else:
            net.weights.assign(param, noise / np.float32(math.prod(param.shape[1:]) or 1) ** 0.5)
    feed = {name: np.resize(NOISE[::-1], shape) for name, shape in input_shapes(net).items()}
    return feed | {name: np.float32([[0, 20, 30, 190, 140]]) for name in feed if name == "rois"}


def as_opencv_can_run(path):
    """OpenCV ignores LRN's k, and fails if the last input is one that no layer reads."""
    net = read_net(path).message
    read = {name for layer in net.layer for name in layer.bottom}
    for layer in net.layer:
        if layer.type == "LRN":
            layer.lrn_param.ClearField("k")
        if layer.type == "Input" and layer.top[-1] not in read:
            del layer.top[-1], layer.input_param.shape[-1]
    return to_text(net)


def test_enough_nets_run_and_all_that_caffe_or_opencv_takes(corpus):
    nets = rows(is_deploy_net)
    assert len([row for row in nets if row["file"] not in REFUSED]) >= 75
    assert [row for row in nets if row["file"] in REFUSED and "ok" in (row["caffe_1_0"], row["opencv_4"])] == []


@for_each_row(lambda row: is_deploy_net(row) and row["file"] not in REFUSED)
def test_net_runs(row, corpus, full):
    net = open_net(corpus / row["file"])
    net = net if full else with_batch_of_1(corpus / row["file"], net)
    if is_large(net) and not full:
        assert all(graph.nodes for graph in net.graphs(Mode.FORWARD))
        return
    detections = [layer.tops[0] for layer in net.graph.layers if layer_types.get(layer.type).resizes]
    outputs = net.forward(make_up_numbers(net)).blobs
    assert outputs
    for name, array in outputs.items():
        assert np.isfinite(array).all(), name
        assert array.shape == ((1, 1, array.shape[2], 7) if name in detections else net.info.blob_shapes[name])


@for_each_row(lambda row: is_deploy_net(row) and row["opencv_4"] == "ok" and row["file"] not in NOT_FOR_OPENCV)
def test_net_with_made_up_weights_matches_opencv(row, corpus, full, cv2, tmp_path):
    if not full:
        pytest.skip("give --full-corpus")
    path, weights = tmp_path / "net.prototxt", tmp_path / "made_up.caffemodel"
    path.write_text(as_opencv_can_run(corpus / row["file"]))
    net = with_batch_of_1(path, open_net(path))
    feed = make_up_numbers(net)
    save_weights(net, weights)
    nets = [dnn.readNetFromCaffe(str(path), str(weights)) for dnn in (caffec.dnn, cv2.dnn)]
    weights.unlink()
    # What a softmax or a detector gets shows small differences better than what it gives.
    layers = [nets[0].getLayer(name) for name in nets[0].getLayerNames()]
    ends = {name for layer in layers if layer.type in ("Softmax", "DetectionOutput") for name in layer.bottoms}
    names = [layer.name for layer in layers if ends.intersection(layer.tops[:1])] or nets[
        0
    ].getUnconnectedOutLayersNames()
    for each in nets:
        for name, array in feed.items():
            each.setInput(array, name)
    for name, ours, theirs in zip(names, *(each.forward(names) for each in nets), strict=True):
        assert relative_error(ours, theirs) < 1e-3, name


@pytest.mark.parametrize("file", REFUSED)
def test_refusal_says_why(file, corpus):
    code, words = REFUSED[file]
    with pytest.raises(caffec.Diagnostic) as caught:
        open_net(corpus / file)
    assert caught.value.code == code and words in str(caught.value) and caught.value.span


def test_every_net_and_solver_that_caffe_parses_parses(corpus):
    for row in rows(lambda row: row["kind"] in ("net", "solver") and row["caffe_1_0"] == "parses"):
        message = read_net_or_solver(corpus / row["file"]).message
        assert message.DESCRIPTOR.name == f"{row['kind'].title()}Parameter", row["file"]
