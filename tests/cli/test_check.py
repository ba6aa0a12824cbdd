"""`caffec check` names the layer whose kernel is broken, and no other."""

import dataclasses
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffec.backends.cpu.native.engine import native
from caffec.backends.cuda.kernels import formulas
from caffec.cli.main import main
from caffec.ir import opset
from tests.compiler.nets import conv, dense, given, layer
from tests.cuda.conftest import host_gpu, kernels_compile

__all__ = ["host_gpu", "kernels_compile"]

NET = [
    given("x", 2, 3, 8, 8),
    given("label", 2),
    conv("conv", "x"),
    layer("norm", "BatchNorm", "conv", "conv"),
    layer("relu", "ReLU", "conv", "conv"),
    layer("lrn", "LRN", "conv", fields="lrn_param { local_size: 3 alpha: 0.5 }"),
    layer("squash", "TanH", "lrn"),
    layer("drop", "Dropout", "squash", "squash"),
    dense("ip", "squash"),
    layer("loss", "SoftmaxWithLoss", "ip label"),
    layer("accuracy", "Accuracy", "ip label"),
]


@dataclasses.dataclass
class Report:
    status: int
    out: str
    err: str

    @property
    def failed(self):
        return [line.split("  ")[0] for line in self.out.splitlines() if line.endswith("OUT OF BOUNDS")]

    def row(self, name):
        """The error and the bound."""
        return tuple(map(float, re.search(rf"^{re.escape(name)} .*?(\S+e\S+) +(\S+e\S+)", self.out, re.M).groups()))


@pytest.fixture
def check(capsys):
    def run(layers, *flags, net="net.prototxt", **inputs):
        Path("net.prototxt").write_text("\n".join(layers))
        np.savez("inputs.npz", **inputs)
        capsys.readouterr()
        return Report(main(["check", net, *flags, *["--input=inputs.npz"] * bool(inputs)]), *capsys.readouterr())

    return run


def break_kernels(monkeypatch, op_type, change):
    """Have the native kernels that include an op run `change(node)`."""
    for name in [name for name in native.kernels if op_type.name in name.split("+")]:
        kernel = native.kernels.get(name)
        broken = dataclasses.replace(kernel, bind=lambda node, *rest, bind=kernel.bind: bind(change(node), *rest))
        monkeypatch.setitem(native.kernels._entries, name, broken)


def with_wrong_alpha(node):
    return dataclasses.replace(node, op=dataclasses.replace(node.op, alpha=node.op.alpha * 1.02))


@pytest.mark.parametrize("flags", ["", "--phase TRAIN", "--phase TRAIN --dtype float64", "-O0 --shape x=2,3,5,5"])
def test_a_sound_net_passes(check, flags):
    report = check(NET, *flags.split())
    assert (report.status, report.failed) == (0, [])
    error, bound = report.row("conv")
    assert 0 < error < bound < (1e-12 if "float64" in flags else 1e-3)
    assert ("gradient of param" in report.out) == ("TRAIN" in flags)
    assert check(NET, *flags.split()).out == report.out


def test_a_broken_kernel_is_named_and_the_layers_after_it_are_not(check, monkeypatch):
    break_kernels(monkeypatch, opset.LRN, with_wrong_alpha)
    report = check(NET)
    assert (report.status, report.failed) == (1, ["lrn", "(whole net)"])
    assert 'error[out-of-bounds]: layer "lrn" is the first' in report.err
    assert "local_size: 3" in report.err


def test_a_broken_gradient_shows_only_in_training(check, monkeypatch):
    break_kernels(monkeypatch, opset.LRNGrad, with_wrong_alpha)
    assert check(NET).status == 0
    report = check(NET, "--phase=TRAIN")
    assert (report.status, report.failed) == (1, ["lrn", "(whole net)"])
    assert 'its gradient of bottom "conv"' in report.err


def test_a_kernel_that_is_broken_only_when_fused_is_named(check, monkeypatch):
    def with_wrong_slope(node):
        if not node.epilogue or "add" not in node.epilogue.primitives:
            return node
        constants = tuple(0.3 if number == 0.25 else number for number in node.epilogue.constants)
        wrong = node.tail[-1]._replace(op=opset.Map(dataclasses.replace(node.epilogue, constants=constants)))
        return dataclasses.replace(node, tail=(*node.tail[:-1], wrong))

    break_kernels(monkeypatch, opset.Map, with_wrong_slope)
    leaky = layer("leaky", "ReLU", "a", "a", "relu_param { negative_slope: 0.25 }")
    layers = [given("x", 2, 3, 8, 8), conv("a", "x"), leaky, conv("b", "a"), layer("best", "ArgMax", "b")]
    report = check(layers)
    assert (report.status, report.failed) == (1, ["(whole net)"])
    assert 'layer "leaky" is the first out of bounds in the whole net, though not alone' in report.err


def test_on_a_gpu(check, host_gpu):
    assert check(NET, "--backend=cuda", "--phase=TRAIN").status == 0
    rounding = check(NET, "--gpu=0", "--precision=tf32")
    assert rounding.status == 0
    assert rounding.row("conv")[1] > 10 * rounding.row("squash")[1]

    halved = check(NET, "--backend=cuda", "--precision=bf16", "--phase=TRAIN")
    assert halved.status == 0 and halved.row("conv")[1] > 4 * rounding.row("conv")[1]

    host_gpu.setitem(formulas._PRIMITIVES, "tanh", "(T)1.002 * tanh{f}({0})")
    report = check(NET, "--backend=cuda")
    assert (report.status, report.failed[0]) == (1, "squash")
    assert {*report.failed} <= {"squash", "(whole net)"}
    assert check(NET).status == 0


_NOISE = np.random.default_rng(0).normal(size=(2, 3, 8, 8))
_NO_DATA = np.where(_NOISE > 2, np.nan, np.where(_NOISE < -2, np.inf, _NOISE))
_POOL = "pooling_param {{ pool: {} kernel_size: 3 stride: 2 }}"
AWKWARD = {
    "ties": (np.round(_NOISE), [layer("a", "Pooling", "x", "a mask", _POOL.format("MAX")), layer("b", "ArgMax", "a")]),
    "near_ties": (
        1 + _NOISE * 1e-7,
        [layer("a", "Sigmoid", "x"), layer("b", "ArgMax", "a", fields="argmax_param { axis: 1 }")],
    ),
    "cancellation": (1e4 + _NOISE * 1e-2, [layer("a", "MVN", "x"), layer("b", "BatchNorm", "x")]),
    "zero_gradient": (
        _NOISE,
        [conv("a", "x"), layer("b", "BatchNorm", "a"), layer("c", "TanH", "b", fields="loss_weight: 1")],
    ),
    "random": (
        abs(_NOISE),
        [layer("a", "Pooling", "x", fields=_POOL.format("STOCHASTIC")), layer("b", "Dropout", "a")],
    ),
    "no_data": (
        _NO_DATA,
        [conv("a", "x", 16), conv("b", "a", 16), layer("c", "Pooling", "b", fields=_POOL.format("MAX"))],
    ),
    "makes_nan": (_NOISE, [layer("a", "Log", "x"), conv("b", "a")]),
    "overflow": (_NOISE * 100, [layer("a", "Exp", "x")]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_numbers_raise_no_false_alarm(check, name):
    x, layers = AWKWARD[name]
    report = check(["force_backward: true", given("x", *x.shape), *layers], "--phase=TRAIN", x=x)
    assert report.status == 0, report.out + report.err


def test_cancellation_widens_only_its_own_bound(check):
    x, layers = AWKWARD["cancellation"]
    report = check([given("x", *x.shape), *layers, layer("c", "TanH", "a")], x=x)
    assert report.row("a")[0] > 10 * report.row("c")[1]


def test_random_inputs_are_valid_indices(check):
    layers = [
        *(given("x", 2, 3, 8, 8), given("rois", 6, 5), given("words", 6), given("label", 3, 2)),
        layer(
            "pool", "ROIPooling", "x rois", fields="roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.06 }"
        ),
        layer("embed", "Embed", "words", fields="embed_param { input_dim: 5 num_output: 4 }"),
        layer("flat", "Reshape", "label", fields="reshape_param { shape { dim: 6 } }"),
        dense("ip", "pool", 7),
        *(layer(f"{scores}_loss", "SoftmaxWithLoss", f"{scores} flat") for scores in ("embed", "ip")),
    ]
    report = check(layers, "--phase=TRAIN")
    assert report.status == 0, report.err


def test_host_layers_run_once_and_no_file_is_written(check, monkeypatch):
    calls = []

    class Noisy(caffe.Layer):
        def setup(self, bottom, top):
            calls.append(f"setup {self.param_str}")

        def reshape(self, bottom, top):
            top[0].reshape(2, 3)

        def forward(self, bottom, top):
            calls.append(f"forward {self.param_str}")
            top[0].data[...] = np.random.default_rng().normal(size=(2, 3))

        def backward(self, top, propagate_down, bottom):
            calls.append(f"backward {self.param_str}")
            bottom[0].diff[...] = np.random.default_rng().normal(size=(2, 3))

    monkeypatch.setitem(sys.modules, "noisy", types.SimpleNamespace(Noisy=Noisy))
    python = 'python_param {{ module: "noisy" layer: "Noisy" param_str: "{}" }}'
    layers = [
        layer("x", "Python", fields=python.format("source")),
        layer(
            "target", "DummyData", fields='dummy_data_param { shape { dim: [2, 3] } data_filler { type: "gaussian" } }'
        ),
        dense("a", "x"),
        layer("b", "Python", "a", fields=python.format("middle")),
        dense("c", "b"),
        layer("save", "HDF5Output", "c target", "", 'hdf5_output_param { file_name: "kept.h5" }'),
        layer("loss", "EuclideanLoss", "c target"),
    ]
    Path("kept.h5").write_text("precious")
    report = check(layers, "--phase=TRAIN")
    assert report.status == 0, report.err
    assert calls == ["setup source", "setup middle", "forward source", "forward middle", "backward middle"]
    assert Path("kept.h5").read_text() == "precious"


def test_a_plan(check, monkeypatch):
    Path("net.prototxt").write_text("\n".join(NET))
    assert main(["compile", "net.prototxt", "--dtype=float64"]) == 0
    assert "in float64" in check([], net="net.plan").out
    assert "error[usage]" in check([], "--stage=a", net="net.plan").err
    break_kernels(monkeypatch, opset.LRN, with_wrong_alpha)
    assert check([], "--dtype=float32", net="net.plan").failed[0] == "lrn"


@pytest.mark.parametrize(
    ("flags", "inputs", "code"),
    [
        ("", {"y": np.ones(2)}, "unknown-input"),
        ("", {"label": np.array([0, 3])}, "index-out-of-range"),
        ("--backend=cpu --gpu=0", {}, "usage"),
        ("--backend=tpu", {}, "unknown-backend"),
        ("--weights=none.caffemodel", {}, "missing-file"),
    ],
)
def test_bad_input(check, flags, inputs, code):
    report = check(NET, *flags.split(), **inputs)
    assert report.status == 1
    assert f"error[{code}]" in report.err
