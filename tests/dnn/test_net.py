"""The calls that scripts make on a net, each made on ours and on OpenCV's."""

import subprocess
import sys

import numpy as np
import pytest

import caffec
from caffec.formats.weights import LayerWeights, write_weights
from caffec.grammar import parse_text
from tests.reference.closeness import assert_close

NET = """
input: "data" input_shape { dim: 1 dim: 3 dim: 6 dim: 6 }
layer { name: "conv" type: "Convolution" bottom: "data" top: "maps" convolution_param { num_output: 4 kernel_size: 3 } }
layer { name: "relu" type: "ReLU" bottom: "maps" top: "maps" }
layer { name: "halves" type: "Slice" bottom: "maps" top: "left" top: "right" }
layer { name: "row" type: "Reshape" bottom: "right" top: "row" reshape_param { shape { dim: -1 } } }
layer { name: "pool" type: "Pooling" bottom: "left" top: "pool" pooling_param { pool: MAX global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "scores" inner_product_param { num_output: 5 } }
layer { name: "prob" type: "Softmax" bottom: "scores" top: "prob" }
"""
# As in the colourisation script, the last two layers are not in the caffemodel.
COLOURS = """
layer { name: "sharpen" type: "Scale" bottom: "data" top: "sharp" scale_param { bias_term: false } }
layer { name: "ab" type: "Convolution" bottom: "sharp" top: "ab" convolution_param { num_output: 2 kernel_size: 1 } }
"""


def numbers(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.fixture
def files(tmp_path):
    arrays = {"conv": [numbers(4, 3, 3, 3), numbers(4)], "fc": [numbers(5, 2), numbers(5)]}
    layers = parse_text(NET, "NetParameter").message.layer
    paths = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
    paths[0].write_text(NET)
    write_weights(paths[1], "net", [LayerWeights(layer, arrays.get(layer.name, [])) for layer in layers])
    return paths


def fed(net):
    net.setInput(numbers(2, 3, 6, 6))
    return net


def with_param(net):
    net.setParam("maps", 0, 2 * net.getParam("maps", 0))
    return fed(net).forward()


def with_mean(net, mean):
    net.setInput(np.uint8(abs(numbers(1, 3, 7, 8)) * 50), "data", scalefactor=0.02, mean=mean)
    return net.forward("maps")


SCRIPTS = {
    "names": lambda net: [net.getLayerNames(), net.getLayerTypes(), net.getLayersCount("ReLU"), net.empty()],
    "ids": lambda net: [net.getLayerId(name) for name in ("maps", "prob", "nothing")],
    "ends": lambda net: [net.getUnconnectedOutLayers(), net.getUnconnectedOutLayersNames()],
    "layers": lambda net: [(net.getLayer(i).name, net.getLayer(i).type, net.getLayer(i).blobs) for i in range(8)],
    "last_layer": lambda net: fed(net).forward(),
    "before_and_after_in_place": lambda net: [fed(net).forward("maps"), net.forward("relu")],
    "list": lambda net: fed(net).forward(net.getUnconnectedOutLayersNames()),
    "every_output": lambda net: fed(net).forwardAndRetrieve(["halves", "pool"]),
    "mean_of_each_channel": lambda net: with_mean(net, (10, 20, 30)),
    "mean_of_one_number": lambda net: with_mean(net, 10),
    "set_param": with_param,
    "shapes": lambda net: net.getLayersShapes((2, 3, 6, 6)),
    "memory": lambda net: net.getMemoryConsumption((2, 3, 6, 6)),
}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, np.ndarray):
        assert ours.dtype == theirs.dtype
        assert_close({"array": ours}, {"array": theirs}, "against OpenCV")
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_gives_what_it_does_with_opencv(script, files, cv2):
    assert_same(*(SCRIPTS[script](dnn.readNetFromCaffe(*map(str, files))) for dnn in (caffec.dnn, cv2.dnn)))


def test_weights_assigned_after_reading(files, cv2):
    files[0].write_text(NET + COLOURS)

    def script(net):
        net.getLayer(net.getLayerId("ab")).blobs = [numbers(2, 3, 1, 1)]
        net.getLayer(net.getLayerId("sharpen")).blobs = [np.full([1, 3], 2.606, dtype="float32")]
        return fed(net).forward()

    assert_same(*(script(dnn.readNetFromCaffe(*map(str, files))) for dnn in (caffec.dnn, cv2.dnn)))


def test_half_precision_weights(files, cv2):
    halves = files[1].with_name("halves.caffemodel")
    cv2.dnn.shrinkCaffeModel(str(files[1]), str(halves))
    assert halves.stat().st_size < files[1].stat().st_size
    assert_same(*(fed(dnn.readNetFromCaffe(str(files[0]), str(halves))).forward() for dnn in (caffec.dnn, cv2.dnn)))


def test_silenced_layer_is_the_output(files):
    files[0].write_text(NET + 'layer { name: "end" type: "Silence" bottom: "prob" }')
    net = fed(caffec.dnn.readNetFromCaffe(*files))
    assert net.getUnconnectedOutLayersNames() == ("row", "prob") and net.forward().shape == (2, 5)


def test_weights_assigned_after_a_pass_count(files):
    net = fed(caffec.dnn.readNetFromCaffe(*files))
    before = net.forward("fc")
    net.getLayer("fc").blobs = [3 * blob for blob in net.getLayer("fc").blobs]
    np.testing.assert_allclose(net.forward("fc"), 3 * before, rtol=1e-5)


def test_buffers_and_either_order_read_the_same_net(files):
    text, model = (path.read_bytes() for path in files)
    nets = [
        caffec.dnn.readNetFromCaffe(b"\xef\xbb\xbf" + text, np.frombuffer(model, np.uint8)),
        caffec.dnn.readNetFromCaffe(bufferProto=bytearray(text), bufferModel=model),
        caffec.dnn.readNetFromCaffe(text.replace(b"input_shape { dim: 1 dim: 3 dim: 6 dim: 6 }", b""), model),
        caffec.dnn.readNet(*files),
        caffec.dnn.readNet(*files[::-1]),
    ]
    for net in nets:
        np.testing.assert_array_equal(fed(net).forward(), fed(caffec.dnn.readNetFromCaffe(*files)).forward())


def test_blob_names_and_the_files_layer_names_work_too(files):
    net = fed(caffec.dnn.readNetFromCaffe(*files))
    assert_same(net.forward(["scores", "conv"]), net.forward(["fc", "maps"]))
    assert_same(net.forward("right"), net.forwardAndRetrieve(["halves"])[0][1])


def test_profile_and_flops(files):
    net = fed(caffec.dnn.readNetFromCaffe(*files))
    assert net.getPerfProfile()[0] == 0
    net.forward()
    ticks, by_layer = net.getPerfProfile()
    assert ticks > 0 and by_layer.shape == (len(net.getLayerNames()),) and by_layer[0] > 0
    products = 2 * 4 * 16 * 27
    assert products < net.getFLOPS((1, 3, 6, 6)) < 1.1 * products


def test_cuda_target_gives_the_same_numbers_with_or_without_a_gpu(files):
    net = fed(caffec.dnn.readNetFromCaffe(*files))
    expected = net.forward()
    net.setPreferableBackend(caffec.dnn.DNN_BACKEND_CUDA)
    net.setPreferableTarget(caffec.dnn.DNN_TARGET_CUDA)
    assert_same(net.forward(), expected)


@pytest.mark.parametrize(
    ("mistake", "code"),
    [
        (lambda net, files: net.forward(), "missing-input"),
        (lambda net, files: net.setInput(numbers(1), "image"), "unknown-input"),
        (lambda net, files: net.setInput(None), "bad-input"),
        (lambda net, files: fed(net).forward("probs"), "unknown-layer"),
        (lambda net, files: net.getParam("relu"), "unknown-param"),
        (lambda net, files: (net.setInput(numbers(1, 1, 6, 6)), net.forward()), "weights-mismatch"),
        (lambda net, files: fed(caffec.dnn.readNetFromCaffe(files[0])).forward(), "weights-mismatch"),
        (lambda net, files: caffec.dnn.readNetFromCaffe(files[0], files[1].read_bytes()[:-9]), "truncated-file"),
    ],
)
def test_mistake_is_named_and_leaves_the_net_usable(mistake, code, files):
    net = caffec.dnn.readNetFromCaffe(*files)
    with pytest.raises(caffec.Diagnostic) as caught:
        mistake(net, files)
    assert caught.value.code == code
    assert fed(net).forward().shape == (2, 5)


def test_dnn_is_imported_on_first_use():
    script = "import caffec, sys; assert 'caffec.dnn' not in sys.modules; caffec.dnn.readNetFromCaffe"
    subprocess.run([sys.executable, "-c", script], check=True)
