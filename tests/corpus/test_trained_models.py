"""Every trained model gives, for a photograph, what Caffe or OpenCV gives."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffec
from caffec.proto import to_text
from caffec.runtime.opening import read_net
from tests.corpus.manifest import for_each_row, is_deploy_net, rows
from tests.corpus.test_deploy_nets import input_shapes, open_net
from tests.reference.closeness import assert_close, relative_error

FACES = "kpzhang93__MTCNN_face_detection_alignment/test1.jpg"


def is_trained(row):
    return row["kind"] == "net" and row["weights"] != "-"


def runs_in_caffe(row):
    return is_trained(row) and row["caffe_1_0"] in ("ok", "parses")


def photograph(corpus, shape):
    """Faces, and a mirror image for every second item, from 0 to 1."""
    batch, channels, height, width = shape
    image = Image.open(corpus / FACES).convert("L" if channels == 1 else "RGB").resize((width, height))
    planes = np.atleast_3d(np.float32(image)).transpose(2, 0, 1) / 255
    return np.stack([planes[..., :: (-1) ** index] for index in range(batch)])


def feed_for(corpus, path):
    net = open_net(path)
    # MemoryData declares its labels with one axis, and then gives them with four.
    padding = (1, 1, 1) if net.graph.layers[0].type == "MemoryData" else ()
    return {
        name: photograph(corpus, shape) if len(shape) == 4 else np.zeros(shape + padding, np.float32)
        for name, shape in input_shapes(net).items()
    }


def without_data_sets(path):
    """The trained nets that read a database are all for CIFAR-10."""
    net = read_net(path).message
    for layer in net.layer:
        if layer.type == "Data":
            layer.type = "Input"
            layer.ClearField("data_param")
            layer.ClearField("transform_param")
            layer.input_param.shape.add(dim=[2, 3, 32, 32])
            layer.input_param.shape.add(dim=[2])
    return to_text(net)


@pytest.fixture(scope="module")
def caffe_runs(corpus, real_caffe, tmp_path_factory):
    """For each net, a folder with its inputs and Caffe's outputs."""
    folders = {}
    for row in rows(runs_in_caffe):
        folder = folders[row["file"]] = tmp_path_factory.mktemp("model")
        path, weights = corpus / row["file"], corpus / row["weights"]
        (folder / "net.prototxt").write_text(path.read_text() if is_deploy_net(row) else without_data_sets(path))
        (folder / f"weights{weights.suffix}").symlink_to(weights)
        np.savez(folder / "inputs.npz", **feed_for(corpus, folder / "net.prototxt"))
    command = [real_caffe / "bin" / "python", "-I", Path(__file__).with_name("caffe_outputs.py"), *folders.values()]
    subprocess.run(command, env=os.environ | {"GLOG_minloglevel": "2"}, check=True)
    return folders


@for_each_row(runs_in_caffe)
def test_model_matches_caffe(row, corpus, caffe_runs):
    folder = caffe_runs[row["file"]]
    model = caffec.load(folder / "net.prototxt", weights=corpus / row["weights"])
    outputs, expected = model.run(dict(np.load(folder / "inputs.npz"))), dict(np.load(folder / "outputs.npz"))
    assert outputs.keys() == expected.keys()
    assert_close(outputs, expected, row["file"])


@for_each_row(lambda row: is_trained(row) and row["opencv_4"] == "ok")
def test_model_matches_opencv(row, corpus, cv2):
    files = [str(corpus / row[column]) for column in ("file", "weights")]
    (image,) = feed_for(corpus, files[0]).values()
    nets = [dnn.readNetFromCaffe(*files) for dnn in (caffec.dnn, cv2.dnn)]
    detects = "DetectionOutput" in nets[0].getLayerTypes()
    if detects:
        # The one trained SSD in the corpus finds QR codes.
        code = np.kron(cv2.QRCodeEncoder.create().encode("caffec"), np.ones((6, 6))) / 255
        image[0, 0, 40 : 40 + len(code), 100 : 100 + len(code)] = code
    names = nets[1].getUnconnectedOutLayersNames()
    assert nets[0].getLayerNames() == nets[1].getLayerNames()
    assert nets[0].getUnconnectedOutLayersNames() == names
    for net in nets:
        net.setInput(image)
    for name, ours, theirs in zip(names, *(net.forward(names) for net in nets), strict=True):
        assert relative_error(ours, theirs) < 1e-3, name
        assert not detects or theirs[0, 0, 0, 2] > 0.9


def test_upscaler_that_neither_runs_enlarges_a_photograph(corpus):
    """CropCenter and Axpy at work: the result is the middle of the input, twice as large."""
    stem = f"{corpus}/lltcggie__waifu2x-caffe/upresnet10_scale2.0x"
    image = photograph(corpus, (1, 3, 90, 90))
    (enlarged,) = caffec.load(f"{stem}.prototxt", weights=f"{stem}.caffemodel").run({"input": image}).values()
    shrunk = enlarged.reshape(1, 3, 64, 2, 64, 2).mean((3, 5))
    errors = {margin: abs(shrunk - image[..., margin : margin + 64, 13:77]).mean() for margin in (12, 13, 14)}
    assert errors[13] < 0.02 and errors[13] < min(errors[12], errors[14]) / 2
