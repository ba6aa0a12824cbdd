"""ONNX with a free height and width."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import caffec
from caffec.cli.main import main
from caffec.export.onnx import windows
from caffec.export.onnx.check import Session
from tests.export.engines import OpenCVSession, beyond_tensorrt
from tests.export.nets import conv, export, layer, normalised, trained
from tests.reference.closeness import assert_close

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


def pool(name, bottom, settings):
    return layer(name, "Pooling", bottom, None, f"pooling_param {{ {settings} }}")


UP = "convolution_param { num_output: 4 kernel_size: 4 stride: 2 }"
PLAIN = {
    "pnet": [
        conv("a", "data"),
        layer("p", "PReLU", "a", "a"),
        pool("b", "a", "kernel_size: 2 stride: 2"),
        conv("c", "b"),
        layer("y", "Softmax", "c"),
    ],
    "pools": [
        pool(f"p{number}", "data", f"pool: {method} kernel_size: {kernel} stride: 2 pad: {pad} round_mode: {mode}")
        for number, (method, (kernel, pad), mode) in enumerate(
            itertools.product(["MAX", "AVE"], [(3, 0), (3, 1), (2, 1)], ["CEIL", "FLOOR"])
        )
    ],
    "residual": [
        conv("a", "data", "pad: 1"),
        normalised("a"),
        layer("b", "Eltwise", "a data"),
        layer("c", "Upsample", "b", None, "upsample_param { scale: 2 }"),
        conv("d", "c", "stride: 2", "Deconvolution"),
        pool("y", "d", "pool: AVE global_pooling: true"),
    ],
}
OTHERS = {
    "fcn": [
        pool("a", "data", "kernel_size: 2 stride: 2"),
        layer("b", "Deconvolution", "a", None, UP),
        layer("y", "Crop", "b data", None, "crop_param { offset: 1 }"),
    ],
    # Whether this pooling drops its last window depends on the size.
    "zoom": [
        pool("a", "data", "kernel_size: 2 stride: 2 pad: 1"),
        layer("y", "Interp", "a", None, "interp_param { zoom_factor: 3 }"),
    ],
    # At the declared size this layer only copies.
    "to_one_size": [layer("y", "Interp", "data", None, "interp_param { height: 12 width: 12 }")],
    "classifier": [
        layer("a", "ShuffleChannel", "data", None, "shuffle_channel_param { group: 2 }"),
        layer("b", "MVN", "a"),
        pool("c", "b", "global_pooling: true"),
        layer("y", "InnerProduct", "c", None, "inner_product_param { num_output: 3 }"),
    ],
}
SHAPES = [(2, 4, 12, 12), (1, 4, 13, 18), (3, 4, 20, 11)]


def exported(layers, *flags):
    net = trained(*layers, shape=SHAPES[0])
    assert export("net.onnx", *flags) == 0
    model = onnx.load("net.onnx")
    return net, model, [dim.dim_param or dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]


def assert_right(net, session, shapes=SHAPES):
    for shape in shapes:
        feed = {"data": np.random.default_rng(0).normal(size=shape).astype(np.float32)}
        assert_close(session.run(feed), net.forward(feed).blobs, f"at {shape}")


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_net_is_free_in_every_engine(name, cv2):
    net, model, sizes = exported(PLAIN[name])
    assert sizes == ["batch", 4, "height", "width"] and not beyond_tensorrt(model)
    assert_right(net, Session(model))
    assert_right(net, OpenCVSession(cv2, model))


@pytest.mark.parametrize("name", OTHERS)
def test_another_is_free_on_request(name):
    assert exported(OTHERS[name])[2] == ["batch", 4, 12, 12]
    net, model, sizes = exported(OTHERS[name], "--free-size")
    assert sizes == ["batch", 4, "height", "width"] and not beyond_tensorrt(model)
    assert_right(net, Session(model))


def test_a_net_that_takes_only_even_sizes():
    layers = [pool("a", "data", "kernel_size: 4 stride: 2"), OTHERS["fcn"][1], layer("y", "Concat", "b data")]
    net, model, _ = exported(layers, "--free-size")
    assert_right(net, Session(model), [(1, 4, 6, 22)])


@pytest.mark.parametrize(("flag", "sizes"), [("--shape=data=1,4,9,9", [9, 9]), ("--nofree-size", [12, 12])])
def test_they_can_be_fixed(flag, sizes):
    assert exported(PLAIN["pnet"], flag)[2][2:] == sizes


@pytest.mark.parametrize(
    "last",
    [
        layer("y", "InnerProduct", "data", None, "inner_product_param { num_output: 3 }"),
        layer("y", "SPP", "data", None, "spp_param { pyramid_height: 2 }"),
        pool("y", "data", "kernel_size: 1 stride: 2"),
    ],
)
def test_a_net_for_one_size_says_so(last, capsys):
    trained(last)
    assert export("net.onnx", "--free-size") == 1
    assert 'no free height and width: layer "y"' in capsys.readouterr().err
    assert not Path("net.onnx").exists()


def test_the_check_tries_odd_sizes(monkeypatch, capsys):
    trained(*PLAIN["pnet"], shape=SHAPES[0])
    monkeypatch.setattr(windows, "_free_pads_after", lambda op, site: op.window.pad)
    assert export("net.onnx", "--free-size") == 1
    assert "error[export-mismatch]" in capsys.readouterr().err


def test_an_import_takes_the_declared_size():
    exported(PLAIN["pnet"])
    assert main(["import", "net.onnx", "-o", "back.prototxt"]) == 0
    assert caffec.load("back.prototxt", weights="back.caffemodel").inputs == {"data": SHAPES[0]}
