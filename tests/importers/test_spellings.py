"""What each operator becomes, and that ONNX Runtime, caffec and real Caffe agree on it."""

import numpy as np
import pytest

from caffec.layers import layer_types as registered
from tests.importers.models import (
    Trial,
    assert_right_in_caffe,
    assert_same,
    imported,
    layer_types,
    model,
    run_files,
    run_onnx,
    sample,
    weights,
)
from tests.importers.random_models import random_model


def resize(settings, scales=(1, 1, 2, 2)):
    return model(f"y = Resize<{settings}>(x, , s)", s=np.float32(scales))


def pool(kind, settings, shape=(2, 4, 8, 8)):
    return model(f"y = {kind}Pool<{settings}>(x)", shape)


def shuffle(before, order, after, shape=(2, 4, 6, 8)):
    return model(f"a = Reshape(x, r) b = Transpose<perm={order}>(a) y = Reshape(b, s)", shape, r=before, s=after)


SQUEEZE = "a = GlobalAveragePool(x) b = Conv(a, w) c = Sigmoid(b) y = Mul(c, x)"
CHANNELS_LAST = "a = Transpose<perm=[0,2,3,1]>(x) {} y = Transpose<perm=[0,3,1,2]>(b)"
VIEW = "s = Shape(x) n = Gather(s, zero) t = Concat<axis=0>(n, rest) a = Reshape(x, t) b = MatMul(a, w) y = Add(b, c)"
BRANCH = "y = If(c) <then_branch = t () => (a) { a = Relu(x) }, else_branch = e () => (b) { b = Sin(x) }>"
STATISTICS = {"g": weights(4), "b": weights(4) + 1, "m": weights(4) * 2, "v": weights(4) ** 2 + 1}
POWERS = "Power ReLU Power ReLU Power"

# The model; its layers in BVLC's; and in all that there are, if that differs.
MODELS = {
    "nearest": (resize('mode="nearest"'), "Deconvolution", "Upsample"),
    "bilinear": (resize('mode="linear"'), "Deconvolution Scale"),
    "aligned": (
        resize('mode="linear", coordinate_transformation_mode="align_corners"'),
        "Reshape Convolution Reshape InnerProduct",
        "Interp",
    ),
    "halved": (resize('mode="linear"', (1, 1, 1, 0.5)), "Convolution"),
    "relu6": (model("y = Clip(x, a, b)", a=0, b=6), "ReLU Power Power Eltwise Power", "ReLU6"),
    "hard_sigmoid": (model("y = HardSigmoid(x)"), POWERS, "HardSigmoid"),
    "hard_swish": (model("y = HardSwish(x)"), f"{POWERS} Eltwise", "HardSwish"),
    "silu": (model("a = Sigmoid(x) y = Mul(x, a)"), "Sigmoid Eltwise", "Swish"),
    "mish": (model("y = Mish(x)"), "BNLL TanH Eltwise", "Mish"),
    "squeeze_and_excite": (model(SQUEEZE, w=weights(4, 4, 1, 1)), "Pooling Convolution Sigmoid Flatten Scale"),
    "same_padding": (
        model('y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)', w=weights(5, 4, 3, 3)),
        "Convolution Convolution",
    ),
    "pad_then_conv": (
        model("a = Pad(x, p) y = Conv(a, w)", p=[0, 0, 1, 2, 0, 0, 1, 2], w=weights(5, 4, 3, 3)),
        "Convolution",
    ),
    "output_padding": (
        model("y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, w)", w=weights(4, 3, 3, 3)),
        "Deconvolution Pooling Crop",
    ),
    "rounds_down": (
        pool("Max", "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]"),
        "Pooling Pooling Crop",
        "Pooling",
    ),
    "nothing_to_round": (pool("Max", "kernel_shape=[2,2], strides=[2,2]"), "Pooling"),
    "padding_left_out": (pool("Average", "kernel_shape=[3,3], pads=[1,1,1,1]"), "Pooling Scale"),
    "padded_at_the_end": (pool("Max", "kernel_shape=[2,2], pads=[0,0,1,1]"), "Pooling Pooling Crop"),
    "volumes": (
        pool("Average", "kernel_shape=[2,2,2], strides=[2,2,2]", (2, 3, 4, 4, 6)),
        "Reshape Pooling Reshape Pooling Reshape",
    ),
    "channel_shuffle": (
        shuffle([0, 2, 3, 6, 8], [0, 2, 1, 3, 4], [0, 6, 6, 8], (2, 6, 6, 8)),
        "Reshape Slice Concat Reshape",
        "ShuffleChannel",
    ),
    "pixel_shuffle": (shuffle([0, 1, 2, 2, 6, 8], [0, 1, 4, 2, 5, 3], [0, 1, 12, 16]), "Deconvolution"),
    "pixel_unshuffle": (shuffle([0, 4, 3, 2, 4, 2], [0, 1, 3, 5, 2, 4], [0, 16, 3, 4]), "Convolution"),
    "strided_slice": (model("y = Slice(x, a, b, c, d)", a=[1], b=[99], c=[3], d=[2]), "Convolution"),
    "chunks": (
        model("p = Slice(x, a, b, one) q = Slice(x, b, c, one) y = Mul(p, q)", a=[0], b=[2], c=[4], one=[1]),
        "Slice Eltwise",
    ),
    "one_chunk": (model("y = Slice(x, a, b, a)", a=[1], b=[3]), "Slice Silence"),
    "l2": (model("y = LpNormalization(x)", (2, 9)), "Power InnerProduct Power Reshape Scale"),
    "batch_norm": (model("y = BatchNormalization(x, g, b, m, v)", **STATISTICS), "BatchNorm Scale"),
    "shape_arithmetic": (model(VIEW, zero=[0], rest=[-1], w=weights(224, 3), c=weights(3)), "InnerProduct"),
    "constant_branch": (model(BRANCH, c=np.array(True)), "ReLU"),
    "softmax_between_transposes": (model(CHANNELS_LAST.format("b = Softmax(a)")), "Softmax"),
    "linear_between_transposes": (
        model(CHANNELS_LAST.format("p = MatMul(a, w) q = Add(p, c) b = Relu(q)"), w=weights(4, 3), c=weights(3)),
        "Convolution ReLU",
    ),
    "output_that_is_read": (model("a = Relu(x) y = Tanh(a)", outputs="a y"), "ReLU TanH Power"),
    "output_twice": (model("a = Relu(x) y = Identity(a)", outputs="a y"), None),
    "unchosen_nan": (model("a = Log(x) c = Greater(x, z) y = Where(c, a, x)", z=0), None),
    "masked_softmax": (model("c = Less(x, z) a = Where(c, i, x) y = Softmax<axis=2>(a)", z=-3, i=-np.inf), None),
    "tied_maxima": (model("a = Relu(x) y = ArgMax<axis=1>(a)"), None),
}


@pytest.mark.parametrize("name", MODELS)
def test_in_bvlcs_layers(name):
    source, wanted = MODELS[name][:2]
    files, feed = imported(source), sample(source)
    assert_same(run_files(files, feed), run_onnx(source, feed), name)
    assert wanted in (layer_types(files), None)
    # No layer names the batch size.
    one = {"x": feed["x"][:1]}
    assert_same(run_files(files, one), {key: x[:1] for key, x in run_onnx(source, feed).items()}, name)


@pytest.mark.parametrize("name", [name for name, each in MODELS.items() if each[2:] and each[2] in registered])
def test_in_all_layers(name):
    source, _, wanted = MODELS[name]
    files, feed = imported(source, "all"), sample(source)
    assert layer_types(files) == wanted
    assert_same(run_files(files, feed), run_onnx(source, feed), name)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("channel_shuffle", "Convolution"),
        ("one_chunk", "Convolution"),
        ("batch_norm", "Convolution"),
        ("rounds_down", "Pooling,Convolution"),
        ("hard_swish", "ReLU,Scale,Eltwise"),
        ("squeeze_and_excite", "Pooling,Convolution,Sigmoid,Concat,Eltwise"),
        ("relu6", "bvlc,Clip"),
    ],
)
def test_in_a_toolchains_layers(name, layers):
    source = MODELS[name][0]
    files, feed = imported(source, layers), sample(source)
    assert set(layer_types(files).split()) == set(layers.split(",")) - {"bvlc"}
    assert_same(run_files(files, feed), run_onnx(source, feed), name)


def test_relu6_is_exact_at_any_magnitude():
    x = np.float32([[1e-30, -1e-9, 3e-9, 5.9999995, 6.0000005, 3e9, 1e38, -1e38]])
    files = imported(model("y = Clip(x, a, b)", x.shape, a=0, b=6))
    np.testing.assert_array_equal(run_files(files, {"x": x})["y"], x.clip(0, 6))


def trials(sources):
    return {name: Trial(imported(each), sample(each), run_onnx(each, sample(each))) for name, each in sources.items()}


@pytest.mark.parametrize("seed", range(40))
def test_random_chain(seed):
    [(files, feed, expected)] = trials({seed: random_model(seed, 2)}).values()
    assert_same(run_files(files, feed), expected, f"seed {seed}")


def test_real_caffe_agrees(real_caffe):
    sources = {name: each[0] for name, each in MODELS.items()}
    assert_right_in_caffe(real_caffe, trials(sources | {seed: random_model(seed, 2) for seed in range(100)}))
