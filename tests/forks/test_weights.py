"""Weights as forks store them, and layers that need none."""

import numpy as np
import pytest

import caffe
import caffec
from tests.forks.nets import caffemodel, input_layer, layer, open_net, prototxt

X = np.random.default_rng(0).normal(2, 3, (4, 2, 3, 3)).astype(np.float32)
MEAN, VARIANCE, SCALE, BIAS = np.float32([[1, -2], [4, 9], [3, 0.5], [-1, 7]]).reshape(4, 1, 2, 1, 1)
PLAIN = (X - MEAN) / np.sqrt(VARIANCE + 1e-5)
SCALED = PLAIN * SCALE + BIAS
INPUT = input_layer("x", *X.shape)
SCALE_BIAS = "batch_norm_param { scale_bias: true }"
OLD_STYLE = "param { lr_mult: 1 } param { lr_mult: 1 } batch_norm_param { scale_filler { value: 1 } }"
NEW_ORDER = [MEAN.ravel(), VARIANCE.ravel(), [0], SCALE.ravel(), BIAS.ravel()]
OLD_ORDER = [SCALE, BIAS, MEAN, VARIANCE, [0]]


def by_load(net, weights):
    return caffec.load(net, weights=weights).run({"x": X})["y"]


def by_dnn(net, weights):
    model = caffec.dnn.readNetFromCaffe(net, weights)
    model.setInput(X)
    return model.forward()


STORED = {
    "no_count": ("BatchNorm", "", NEW_ORDER[:3], PLAIN),
    "bvlc_sums": ("BatchNorm", "", [5 * MEAN.ravel(), 5 * VARIANCE.ravel(), [5]], PLAIN),
    "never_trained": ("BatchNorm", "", [[0, 0], [0, 0], [0]], X / np.sqrt(1e-5)),
    "scale_and_bias": ("BatchNorm", SCALE_BIAS, NEW_ORDER, SCALED),
    "old_file": ("BatchNorm", SCALE_BIAS, OLD_ORDER, SCALED),
    "old_net": ("BatchNorm", OLD_STYLE, NEW_ORDER, SCALED),
    "old_net_and_file": ("BatchNorm", OLD_STYLE, OLD_ORDER, SCALED),
    "tsn": ("BN", "bn_param { frozen: true }", [each[..., 0, 0] for each in (SCALE, BIAS, MEAN, VARIANCE)], SCALED),
}


@pytest.mark.parametrize("run", [by_load, by_dnn])
@pytest.mark.parametrize("name", STORED)
def test_stored_statistics(name, run):
    kind, fields, arrays, expected = STORED[name]
    y = run(prototxt(INPUT + layer("y", kind, "x", fields)), caffemodel(y=arrays))
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5)


def test_five_blobs_for_a_plain_batch_norm_say_what_the_net_lacks():
    with pytest.raises(caffec.Diagnostic, match="scale_bias: true"):
        open_net(INPUT + layer("y", "BatchNorm", "x"), weights=caffemodel(y=OLD_ORDER))


def test_nvcaffe_starts_its_averages_from_the_first_batch():
    fields = "batch_norm_param { scale_bias: true moving_average_fraction: 0.75 }"
    net = open_net(INPUT + layer("y", "BatchNorm", "x", fields), caffe.TRAIN)
    net.forward(x=X)
    net.forward(x=3 * X)
    np.testing.assert_allclose(net.params["y"][0].data, 1.5 * X.mean((0, 2, 3)), rtol=1e-5)
    np.testing.assert_allclose(net.params["y"][1].data, 3 * X.var((0, 2, 3), ddof=1), rtol=1e-5)


def upsampler(filler, fields):
    settings = f"num_output: 2 group: 2 kernel_size: 2 stride: 2 weight_filler {{ {filler} }}"
    up = layer("y", "Deconvolution", "s", f"{fields} convolution_param {{ {settings} }}")
    return prototxt(INPUT + layer("s", "Scale", "x") + up), caffemodel(s=[[1, 1]])


@pytest.mark.parametrize("run", [by_load, by_dnn])
@pytest.mark.parametrize(
    ("filler", "fields", "gain"),
    [
        ('type: "bilinear"', "", 0.25),
        ('type: "bilinear"', "param { lr_mult: 0 }", 0.25),
        ("value: 2", "param { lr_mult: 0 }", 2),
    ],
)
def test_fixed_filler_needs_no_stored_weights(filler, fields, gain, run):
    np.testing.assert_allclose(run(*upsampler(filler, fields)), gain * X.repeat(2, 2).repeat(2, 3), rtol=1e-6)


@pytest.mark.parametrize(
    ("filler", "fields"),
    [
        ('type: "bilinear"', "param { lr_mult: 1 }"),
        ('type: "xavier"', "param { lr_mult: 0 }"),
        ("", "param { lr_mult: 0 }"),
        ("value: 2", ""),
    ],
)
def test_any_other_filler_does(filler, fields):
    with pytest.raises(caffec.Diagnostic, match='no weights for "y"'):
        by_load(*upsampler(filler, fields))
