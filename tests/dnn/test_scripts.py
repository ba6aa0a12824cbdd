"""Custom layers, the model classes and the patch of `cv2.dnn`, held to OpenCV 4."""

import subprocess
import sys

import numpy as np
import pytest

import caffec
from tests.dnn.test_net import files, numbers
from tests.reference.closeness import assert_close

__all__ = ["files"]

CROPPING = """
input: "data" input_shape { dim: [1, 3, 6, 6] }
layer { name: "small" type: "Pooling" bottom: "data" top: "small" pooling_param { pool: MAX kernel_size: 3 } }
layer { name: "cut" type: "TYPE" bottom: "data" bottom: "small" top: "cut"
    crop_param { axis: 2 offset: 0 offset: 0 } pooling_param { pool: AVE global_pooling: true } PRIVATE }
layer { name: "sum" type: "Eltwise" bottom: "cut" bottom: "small" top: "sum" }
"""
DETECTOR = """
input: "data" input_shape { dim: [1, 3, 4, 6] }
layer { name: "loc" type: "Convolution" bottom: "data" top: "loc" convolution_param { num_output: 4 kernel_size: 1 } }
layer { name: "conf" type: "Convolution" bottom: "data" top: "conf" convolution_param { num_output: 3 kernel_size: 1 } }
layer { name: "l" type: "Flatten" bottom: "loc" top: "l" } layer { name: "c" type: "Flatten" bottom: "conf" top: "c" }
layer { name: "priors" type: "PriorBox" bottom: "loc" bottom: "data" top: "priors"
    prior_box_param { min_size: 2 clip: false variance: 0.1 } }
layer { name: "out" type: "DetectionOutput" bottom: "l" bottom: "c" bottom: "priors" top: "out" detection_output_param {
    num_classes: 3 share_location: true background_label_id: 0 nms_param { nms_threshold: 0.4 top_k: 50 }
    code_type: CENTER_SIZE keep_top_k: 30 confidence_threshold: 0.1 } }
"""
FRAME = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)


class MiddleCrop:
    def __init__(self, params, blobs):
        # OpenCV adds fields of its own where it meets an unknown one.
        MiddleCrop.seen = {name: value for name, value in params.items() if value}, list(blobs)

    def getMemoryShapes(self, inputs):
        self.size = inputs[1][2:]
        return [[*inputs[0][:2], *self.size]]

    def forward(self, inputs):
        return [inputs[0][:, :, 1 : 1 + self.size[0], 1 : 1 + self.size[1]]]


@pytest.mark.parametrize(("kind", "private"), [("Crop", ""), ("Mine", "mine_param { depth: 2 }")])
def test_a_registered_layer_replaces_or_adds_a_type(cv2, kind, private, tmp_path):
    path = tmp_path / "net.prototxt"
    path.write_text(CROPPING.replace("TYPE", kind).replace("PRIVATE", private))
    results = []
    for dnn, register, unregister in [
        (caffec.dnn, caffec.dnn.registerLayer, caffec.dnn.unregisterLayer),
        (cv2.dnn, cv2.dnn_registerLayer, cv2.dnn_unregisterLayer),
    ]:
        net = dnn.readNetFromCaffe(str(path))
        register(kind, MiddleCrop)
        outputs = {}
        for size in (6, 8):
            net.setInput(numbers(2, 3, size, size))
            outputs[str(size)] = net.forward()
        unregister(kind)
        results.append((outputs, MiddleCrop.seen, net.getLayer(net.getLayerId("cut")).type))
    assert_close(results[0][0], results[1][0], kind)
    assert results[0][1:] == results[1][1:]


def test_a_registered_layer_gets_its_weights_and_a_wrong_answer_is_named(files):
    class Dense:
        def __init__(self, params, blobs):
            self.weights, self.outputs = blobs[0], params["num_output"]

        def getMemoryShapes(self, inputs):
            return [[inputs[0][0], self.outputs]]

        def forward(self, inputs):
            return [inputs[0][:, :, 0, 0] @ self.weights.T + numbers(5)]

    caffec.dnn.registerLayer("InnerProduct", Dense)
    nets = [caffec.dnn.readNetFromCaffe(*files) for _ in range(2)]
    outputs = []
    for net in nets:
        net.setInput(numbers(2, 3, 6, 6))
        outputs.append({"prob": net.forward()})
        caffec.dnn.unregisterLayer("InnerProduct")
    assert_close(*outputs, "dense")
    nets[0].getLayer("fc").blobs = [np.ones((5, 2, 3))]
    with pytest.raises(caffec.Diagnostic, match='layer "fc" gave the shape'):
        nets[0].forward()


@pytest.mark.parametrize(
    "script",
    [
        lambda model: None,
        lambda model: model.setInputParams(0.01, (9, 6), (100, 20, 3), swapRB=True, crop=True),
        lambda model: model.setInputSize(7, 9).setInputMean(50).setInputScale((0.01, 0.02, 0.03)),
        lambda model: model.setEnableSoftmaxPostProcessing(True).setInputScale(0.01),
    ],
)
def test_classification_model(cv2, files, script):
    models = [dnn.ClassificationModel(*map(str, files)) for dnn in (caffec.dnn, cv2.dnn)]
    for model in models:
        script(model)
        model.setOutputNames(["prob"])
    assert models[0].classify(FRAME) == pytest.approx(models[1].classify(FRAME), rel=1e-4)
    assert_close(*({"prob": model.predict(FRAME)[0]} for model in models), "model")


@pytest.mark.parametrize("threshold", [0.3, 100])
def test_detection_model(cv2, tmp_path, threshold):
    (tmp_path / "net.prototxt").write_text(DETECTOR)
    found = []
    for dnn in (caffec.dnn, cv2.dnn):
        net = dnn.readNetFromCaffe(str(tmp_path / "net.prototxt"))
        for name, outputs in (("loc", 4), ("conf", 3)):
            net.getLayer(net.getLayerId(name)).blobs = [numbers(outputs, 3, 1, 1), numbers(1, outputs)]
        model = dnn.DetectionModel(net)
        model.setInputParams(1 / 128, (6, 4), (128, 128, 128))
        found.append(model.detect(FRAME, confThreshold=threshold))
    assert bool(len(found[1][0])) == (threshold < 1)
    for ours, theirs in zip(*found, strict=True):
        assert type(ours) is type(theirs) and np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)


SCRIPT = """
import sys, cv2, numpy, caffec
text, weights = sys.argv[1:]
buffers = [numpy.fromfile(name, numpy.uint8) for name in (weights, text)]
dnn = cv2.dnn
for net in (dnn.readNetFromCaffe(text, weights), dnn.readNet(weights, text), dnn.readNet("caffe", *buffers)):
    assert isinstance(net, caffec.dnn.Net) and net.getParam("maps").size
assert isinstance(cv2.dnn_DetectionModel(weights, text), caffec.dnn.DetectionModel)
assert isinstance(cv2.dnn.ClassificationModel(net), caffec.dnn.ClassificationModel)
cv2.dnn_registerLayer("Mine", object)
assert caffec.dnn.custom.is_registered("Mine")
try:
    cv2.dnn.readNet("missing.onnx")
except cv2.error:
    print("OpenCV's own")
"""


def test_cv2_reads_caffes_files_through_caffec_and_others_itself(files, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "caffec.dnn", tmp_path / "script.py", *files]
    assert subprocess.check_output(command, text=True) == "OpenCV's own\n"
