"""Folding BatchNorm and Scale, for tools that read Caffe files."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import caffec
from caffec.compiler.rewrites.affine import Filters
from caffec.compiler.rewrites.spelling import Vocabulary
from caffec.runtime.opening import read_net
from tests.export.nets import conv, export, layer, normalised, trained
from tests.reference.closeness import assert_close

SHARED = 'param { name: "w" } param { name: "b" }'
LINEAR = "inner_product_param {{ num_output: 4 {} }}"

# The layers, and the names of those that remain.
NETS = {
    "in_place": ([conv("a", "data", "bias_term: false"), normalised("a"), layer("r", "ReLU", "a", "a")], "a r"),
    "new_tops": ([conv("a", "data", "group: 2"), normalised("a", "b"), layer("c", "Bias", "b")], "a"),
    "deconvolution": ([conv("a", "data", "group: 2 stride: 2", "Deconvolution"), normalised("a")], "a"),
    "inner_product": ([layer("a", "InnerProduct", "data", None, LINEAR.format("")), normalised("a")], "a"),
    "transposed": ([layer("a", "InnerProduct", "data", None, LINEAR.format("transpose: true")), normalised("a")], "a"),
    "shared_weights": ([conv("a", "data", more=SHARED), normalised("a"), conv("b", "a", more=SHARED)], "a b"),
    "fan_out": ([conv("a", "data"), normalised("a", "b"), layer("c", "Eltwise", "a b")], "a b_bn b_scale c"),
    "fan_out_after": ([conv("a", "data"), normalised("a", "b"), layer("c", "Eltwise", "b b")], "a c"),
    "other_axis": (
        [layer("a", "InnerProduct", "data", None, LINEAR.format("axis: 2")), normalised("a")],
        "a a_bn a_scale",
    ),
    "scale_of_rows": ([conv("a", "data"), layer("s", "Scale", "a", None, "scale_param { axis: 2 }")], "a s"),
    "scalar_scale": ([conv("a", "data"), layer("s", "Scale", "a", None, "scale_param { num_axes: 0 }")], "a"),
    "batch_statistics": (
        [conv("a", "data"), layer("n", "BatchNorm", "a", None, "batch_norm_param { use_global_stats: false }")],
        "a n",
    ),
    "after_relu": ([conv("a", "data"), layer("r", "ReLU", "a", "a"), normalised("a")], "a r a_bn a_scale"),
    "for_training": (
        [conv("a", "data"), layer("d", "TanH", "a", "a", "include { phase: TRAIN }"), normalised("a")],
        "a",
    ),
}

UP = "convolution_param { num_output: 4 kernel_size: 3 pad: 5 }"
# Real Caffe runs these rightly only once they are exported.
FORK_NETS = {
    "nvcaffe": ([conv("a", "data"), layer("n", "BatchNorm", "a", "a", "batch_norm_param { scale_bias: true }")], "a"),
    "segnet": ([conv("a", "data"), layer("n", "BN", "a", "a", "bn_param { bn_mode: INFERENCE }")], "a"),
    "pspnet": ([conv("a", "data"), layer("n", "BN", "a", None, "bn_param { frozen: true }")], "a"),
    "aligned_crop": ([layer("a", "Convolution", "data", None, UP), layer("c", "Crop", "a data")], "a c"),
    "align_field": (
        [layer("a", "Convolution", "data", None, UP), layer("c", "Crop", "a data", None, "crop_param { align: true }")],
        "a c",
    ),
}
NETS |= FORK_NETS
FEED = {"data": np.random.default_rng(1).normal(size=(2, 4, 7, 7)).astype(np.float32)}

IN_CAFFE = """
import sys, caffe, numpy
for name in sys.argv[1:]:
    net = caffe.Net(name + ".prototxt", caffe.TEST, weights=name + ".caffemodel")
    numpy.savez(name, **net.forward(data=numpy.load("data.npy")))
"""


@pytest.mark.parametrize("name", NETS)
def test_folding(name):
    layers, remaining = NETS[name]
    net = trained(*layers)
    assert export("out.prototxt") == 0
    assert [each.name for each in read_net("out.prototxt").message.layer] == ["data", *remaining.split()]
    results, expected = caffec.load("out.prototxt", weights="out.caffemodel").run(FEED), net.forward(FEED).blobs
    assert results.keys() == expected.keys()
    assert_close(results, expected, name)


def test_a_bn_that_stays_shows_its_fork():
    """Only the one that is folded away does so in the source."""
    layers = [*FORK_NETS["pspnet"][0], layer("r", "ReLU", "n"), layer("m", "BN", "r")]
    expected = trained(*layers).forward(FEED).blobs
    assert export("out.prototxt") == 0
    assert [each.name for each in read_net("out.prototxt").message.layer] == ["data", "a", "r", "m"]
    assert_close(caffec.load("out.prototxt", weights="out.caffemodel").run(FEED), expected, "BN")


def test_an_aligned_crop_is_given_its_offsets():
    trained(*FORK_NETS["aligned_crop"][0])
    assert export("out.prototxt") == 0
    assert read_net("out.prototxt").message.layer[-1].crop_param.offset == [4, 4]


def test_real_caffe_runs_the_folded_files(real_caffe):
    expected = {}
    for name, (layers, _) in NETS.items():
        expected[name] = trained(*layers).forward(FEED).blobs
        assert export(f"{name}.caffemodel") == 0
    np.save("data.npy", FEED["data"])
    subprocess.run([real_caffe / "bin/python", "-I", "-c", IN_CAFFE, *NETS], check=True, capture_output=True)
    for name, blobs in expected.items():
        assert_close(blobs, np.load(f"{name}.npz"), name)


@pytest.mark.parametrize("output", ["net.prototxt", "./net.caffemodel", "link.prototxt"])
def test_the_inputs_are_never_overwritten(output, capsys):
    trained(*NETS["in_place"][0])
    Path("link.caffemodel").symlink_to("net.caffemodel")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert export(output) == 1
    assert "would overwrite" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("end", ["", layer("loss", "EuclideanLoss", "a a", "")])
def test_a_mismatch_writes_nothing(monkeypatch, capsys, end):
    trained(*NETS["in_place"][0], end)
    monkeypatch.setattr(Filters, "scaled", lambda self, weights, factors: weights)
    assert export("out.prototxt") == 1
    assert "error[export-mismatch]" in capsys.readouterr().err
    assert not list(Path().glob("out.*"))


FORKS = [
    conv("a", "data", "pad: 1", "ConvolutionDepthwise"),
    normalised("a"),
    layer("cap", "ReLU6", "a", "a"),
    layer("leak", "ReLU", "a", "a", "relu_param { negative_slope: 0.1 }"),
    layer("gate", "Swish", "a", "a"),
    layer("mixed", "ShuffleChannel", "a", None, "shuffle_channel_param { group: 2 }"),
    layer("small", "Pooling", "mixed", None, "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }"),
    layer("same", "Pooling", "small", None, "pooling_param { kernel_size: 1 round_mode: FLOOR }"),
    layer("up", "Upsample", "same", None, "upsample_param { scale: 2 }"),
    layer("up6", "ReLU6", "up", "up"),
]


def test_bvlcs_layers_alone(real_caffe):
    expected = trained(*FORKS).forward(FEED).blobs
    assert export("out.prototxt", "--layers", "bvlc") == 0
    np.save("data.npy", FEED["data"])
    subprocess.run([real_caffe / "bin/python", "-I", "-c", IN_CAFFE, "out"], check=True, capture_output=True)
    assert list(np.load("out.npz")) == ["up"]
    assert_close(expected, np.load("out.npz"), "out")


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ([], {"ConvolutionDepthwise", "ReLU6", "ShuffleChannel", "Swish", "Upsample"}),
        (["--layers=bvlc,ReLU6"], {"ReLU6"}),
    ],
)
def test_the_layers_that_are_allowed_stay(flags, kept):
    expected = trained(*FORKS).forward(FEED).blobs
    assert export("out.prototxt", *flags) == 0
    types = {each.name: each.type for each in read_net("out.prototxt").message.layer}
    assert set(types.values()) - Vocabulary.of(["bvlc"]).types == kept
    assert (types["leak"], types["same"]) == ("ReLU", "Pooling") and "a_bn" not in types
    assert_close(caffec.load("out.prototxt", weights="out.caffemodel").run(FEED), expected, "out")


def test_a_spelling_that_only_reshapes_shares_no_storage():
    view = layer("view", "Permute", "data", None, "permute_param { order: [0, 1, 3, 2] }")
    net = trained(view, layer("r", "ReLU", "view", "view"), layer("t", "TanH", "data"), shape=(2, 4, 7, 1))
    assert export("out.prototxt", "--layers", "bvlc") == 0
    feed = {"data": FEED["data"][..., :1]}
    assert_close(caffec.load("out.prototxt", weights="out.caffemodel").run(feed), net.forward(feed).blobs, "out")


def test_layers_that_cannot_be_spelt_are_refused_at_once(capsys):
    trained(
        conv("a", "data"),
        layer("last", "Permute", "a", None, "permute_param { order: [0, 2, 3, 1] }"),
        layer("cap", "ReLU6", "last", "last"),
        layer("b", "Pooling", "data", "b mask", "pooling_param { kernel_size: 2 stride: 2 }"),
        layer("up", "Upsample", "b mask"),
    )
    assert export("out.prototxt", "--layers", "bvlc") == 1
    error = capsys.readouterr().err
    assert (
        "2 layers cannot be spelt in the layers allowed: Permute, Upsample" in error and "--outputs a,b,mask" in error
    )
    assert not list(Path().glob("out.*"))
