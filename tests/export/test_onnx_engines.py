"""Whole nets and awkward sizes in OpenCV 4, and within TensorRT's limits. tests/conformance has each layer."""

import itertools

import numpy as np
import pytest

from caffec.export.comparison import declared_inputs
from caffec.export.onnx import check_export, convert, export_onnx
from caffec.export.onnx.check import Session
from tests.conformance.trial import source_layer
from tests.export.engines import OpenCVSession, beyond_tensorrt
from tests.export.nets import conv, layer, normalised, trained
from tests.reference.closeness import assert_close

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


def pool(name, bottom, settings, tops=None):
    return layer(name, "Pooling", bottom, tops, f"pooling_param {{ {settings} }}")


def dense(name, bottom, count):
    return layer(name, "InnerProduct", bottom, None, f"inner_product_param {{ num_output: {count} }}")


def assert_right_everywhere(net, cv2, batches=(1, 3)):
    export = export_onnx(net)
    model, generator = export.model(), np.random.default_rng(0)
    assert not beyond_tensorrt(model)
    sessions = Session(model), OpenCVSession(cv2, model)
    for batch in batches:
        shapes = export.batch.shapes(declared_inputs(net), batch)
        feed = {name: generator.random(shape, np.float32) for name, shape in shapes.items()}
        # Few distinct values, for ties.
        feed["data"] = np.floor(feed["data"] * 8) - 4
        expected = net.forward(feed).blobs
        for session in sessions:
            assert_close(session.run(feed), expected, f"{type(session).__name__} at batch {batch}")


NETS = {
    "inception": [
        conv("a", "data", "pad: 1"),
        pool("b", "data", "pool: AVE kernel_size: 3 pad: 1"),
        layer("both", "Concat", "a b"),
        pool("small", "both", "pool: AVE kernel_size: 3 stride: 2 pad: 1"),
        dense("fc", "small", 5),
    ],
    "squeeze_and_excite": [
        conv("a", "data"),
        pool("mean", "a", "pool: AVE global_pooling: true"),
        dense("gate", "mean", 4),
        layer("y", "Scale", "a gate", None, "scale_param { axis: 0 }"),
    ],
    "segnet": [
        pool("down", "data", "kernel_size: 2 stride: 2", "down mask"),
        conv("a", "down", "pad: 1"),
        normalised("a"),
        layer("up", "Upsample", "a mask", None, "upsample_param { scale: 2 }"),
        conv("y", "up"),
    ],
    "fcn": [
        conv("a", "data", "pad: 4"),
        pool("down", "a", "kernel_size: 2 stride: 2"),
        conv("up", "down", "stride: 2 dilation: 2", "Deconvolution"),
        layer("y", "Crop", "up data", None, "crop_param { offset: 3 }"),
    ],
    "ssd_heads": [
        layer("unit", "Normalize", "data", None, "norm_param { across_spatial: false channel_shared: false }"),
        conv("a", "unit"),
        layer("last", "Permute", "a", None, "permute_param { order: [0, 2, 3, 1] }"),
        layer("loc", "Flatten", "last"),
        layer("priors", "PriorBox", "a data", None, "prior_box_param { min_size: 3 }"),
    ],
    "with_labels": [
        source_layer("label", (2,)),
        pool("down", "data", "kernel_size: 3 stride: 2"),
        dense("fc", "down", 5),
        layer("loss", "SoftmaxWithLoss", "fc label"),
        layer("accuracy", "Accuracy", "fc label"),
    ],
    "batch_statistics": [layer("y", "BatchNorm", "data", None, "batch_norm_param { use_global_stats: false }")],
}


@pytest.mark.parametrize("free", [True, False], ids=["free_batch", "fixed_batch"])
@pytest.mark.parametrize("name", NETS)
def test_net(name, free, cv2, monkeypatch):
    if not free:
        monkeypatch.setattr(convert, "candidate_axes", lambda declared: [])
    assert_right_everywhere(trained(*NETS[name], shape=(2, 4, 8, 6)), cv2)


@pytest.mark.parametrize("method", ["AVE", "MAX"])
@pytest.mark.parametrize("size", [(5, 8), (2, 3)], ids=str)
def test_every_small_pooling_window(method, size, cv2):
    layers = []
    for kernel, stride, pad, rounding in itertools.product((1, 2, 3, 4), (1, 2, 3), (0, 1, 2), ("CEIL", "FLOOR")):
        if pad < kernel <= min(size) + 2 * pad:
            name = f"pool{len(layers)}"
            settings = f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad} round_mode: {rounding}"
            layers.append(pool(name, "data", settings, f"{name} {name}_mask" if method == "MAX" else None))
    assert_right_everywhere(trained(*layers, shape=(2, 2, *size)), cv2, batches=[3])


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (5, 8)], ids=str)
def test_depthwise_borders(size, cv2):
    layers = [
        conv(f"conv{stride}{pad}{dilation}", "data", f"group: 4 stride: {stride} pad: {pad} dilation: {dilation}")
        for stride, pad, dilation in itertools.product((1, 2), (1, 2), (1, 2))
        if min(size) + 2 * pad > 2 * dilation
    ]
    assert_right_everywhere(trained(*layers, shape=(2, 4, *size)), cv2)


def test_opencv_refuses_a_size_that_it_would_take_for_a_batch_of_one(cv2):
    bank = layer("bank", "Parameter", "", None, "parameter_param { shape { dim: [40, 4, 7, 7] } }")
    net = trained(bank, layer("cut", "Crop", "bank data", None, "crop_param { axis: 0 }"))
    model, feed = export_onnx(net).model(), {"data": np.ones((3, 4, 7, 7), np.float32)}
    assert_close(Session(model).run(feed), net.forward(feed).blobs, "ONNX Runtime")
    with pytest.raises(cv2.error):
        OpenCVSession(cv2, model).run(feed)


@pytest.mark.parametrize("k", [3839, 3840, 7700])
def test_a_long_ranking(k):
    net = trained(layer("best", "ArgMax", "data", None, f"argmax_param {{ top_k: {k} axis: 1 }}"), shape=(2, 7700))
    model = export_onnx(net).model()
    assert not beyond_tensorrt(model)
    scores = np.random.default_rng(0).integers(0, 50, (2, 7700)).astype(np.float32)
    scores[:, :4000] = -np.inf
    np.testing.assert_array_equal(
        Session(model).run({"data": scores})["best"], net.forward({"data": scores}).blobs["best"]
    )


def test_detection_among_many_candidates():
    settings = "num_classes: 2 keep_top_k: 3900 nms_param { nms_threshold: 0.9 top_k: 4000 }"
    net = trained(
        layer("loc", "Flatten", "data"),
        layer("halves", "Slice", "loc", "conf rest"),
        layer("unused", "Silence", "rest", ""),
        layer("priors", "PriorBox", "data data", None, "prior_box_param { min_size: 3 }"),
        layer("out", "DetectionOutput", "loc conf priors", None, f"detection_output_param {{ {settings} }}"),
        shape=(1, 4, 64, 64),
    )
    export = export_onnx(net)
    assert not beyond_tensorrt(export.model())
    assert check_export(net, export) < 1e-5
