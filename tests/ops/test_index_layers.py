"""The layers that are built on indices: past the integers that float32 holds, and in what they compile to."""

import numpy as np
import pytest

import caffe
from caffec.backends.cpu.native import native
from caffec.backends.cpu.reference import reference
from caffec.export.onnx import export_onnx
from caffec.export.onnx.check import Session
from caffec.ir.options import Options
from caffec.ir.unit import Mode
from tests.compiler.nets import build, given, layer
from tests.training.samples import FIXED, make_solver

# float32 rounds this to its neighbour.
ODD = 2**24 + 1


@pytest.fixture
def load(tmp_path):
    def load_net(text):
        (tmp_path / "net.prototxt").write_text("force_backward: true\n" + text)
        return caffe.Net(str(tmp_path / "net.prototxt"), caffe.TEST)

    return load_net


@pytest.mark.parametrize("top_k", [1, 2])
def test_argmax_finds_its_values(load, top_k):
    fields = f"argmax_param {{ out_max_val: true top_k: {top_k} }}"
    net = load(given("x", 1, ODD + 3) + layer("y", "ArgMax", "x", fields=fields))
    net.blobs["x"].data[0, [ODD, ODD + 2]] = 5, 4
    assert net.forward()["y"][0, 1].tolist() == [5, 4][:top_k]


def test_exported_argmax_finds_its_value():
    pytest.importorskip("onnxruntime")
    net = build(given("x", 1, ODD + 1) + layer("y", "ArgMax", "x", fields="argmax_param { out_max_val: true }"))
    x = np.zeros((1, ODD + 1), np.float32)
    x[0, ODD] = 5
    assert Session(export_onnx(net).model()).run({"x": x})["y"][0, 1] == 5


@pytest.mark.parametrize("window", ["global_pooling: true", "kernel_size: 8 stride: 8"])
def test_max_pooling_gives_its_gradient_to_the_right_pixel(load, window):
    net = load(given("x", 1, 1, 4104, 4096) + layer("y", "Pooling", "x", fields=f"pooling_param {{ {window} }}"))
    net.blobs["x"].data.flat[ODD] = 3
    y = net.forward()["y"]
    assert np.flatnonzero(net.backward(y=y)["x"]).tolist() == [ODD]


def test_im2col_reads_the_right_pixel(load):
    fields = "convolution_param { kernel_size: 2 stride: 64 }"
    net = load(given("x", 1, 1, 4104, 4096) + layer("y", "Im2col", "x", fields=fields))
    net.blobs["x"].data.flat[ODD] = 3
    y = net.forward()["y"]
    assert np.argwhere(y).tolist() == [[0, 1, 64, 0]]
    assert np.flatnonzero(net.backward(y=y)["x"]).tolist() == [ODD]


def test_the_last_item_is_in_range(load):
    net = load(given("x", ODD) + given("at", 1) + layer("y", "BatchReindex", "x at"))
    net.blobs["x"].data[-1], net.blobs["at"].data[0] = 3, ODD - 1
    assert net.forward()["y"].tolist() == [3]
    net.blobs["at"].data[0] = ODD + 1
    with pytest.raises(RuntimeError, match="outside the range"):
        net.forward()


def test_global_max_pooling_compiles_twice_for_all_sizes(monkeypatch):
    fields = "pooling_param { global_pooling: true } loss_weight: 1"
    text = given("x", 2, 3, 5, 6) + layer("scaled", "Scale", "x") + layer("y", "Pooling", "scaled", fields=fields)
    net, compiled = build(text, "TRAIN"), []
    compile_unit = type(net.programs.compiler).compile
    monkeypatch.setattr(
        type(net.programs.compiler), "compile", lambda *args: compiled.append(args) or compile_unit(*args)
    )
    for size in range(7, 13):
        net.accumulate_gradients({"x": np.ones((2, 3, size, 30 - size))})
    assert len(compiled) == 2


def test_a_step_stores_no_gradient_of_an_embed_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = layer("y", "Embed", "words", fields="embed_param { input_dim: 5000 num_output: 64 } loss_weight: 1")
    solver = make_solver(f"{FIXED} momentum: 0.9", given("words", 8) + table, options=Options())
    (graph,) = solver.net.graphs(Mode.STEP)
    assert graph.arena_size < 5000 * 64


def test_the_native_engine_takes_every_op_of_the_reference():
    assert set(reference.kernels) <= {*native.kernels, *native.lowerings}
