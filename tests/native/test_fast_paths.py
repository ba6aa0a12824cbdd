"""Fast paths give the plain path's answer: where Winograd's algorithm may run, and sums that must not drift."""

import dataclasses

import numpy as np
import pytest

import caffec
from caffec.api.nets import open_net
from caffec.backends.cpu.native import elementwise, host, strips
from caffec.backends.cpu.native.codegen import jit
from caffec.backends.cpu.native.launch import Binder
from caffec.backends.cpu.native.sparse_tiles import bind_sparse_tiles
from caffec.grammar import parse_text
from caffec.ir.net import NetState
from caffec.ir.opset import AccumulatingMap, Broadcast
from caffec.ir.options import Options
from caffec.ir.target import INSTRUCTION_SETS
from caffec.ir.unit import Mode
from tests.native import guarded  # noqa: F401 (registers the backend)
from tests.native.nets import convolution, make_net, results

IMAGE = 'force_backward: true input: "x" input_shape { dim: [1, 32, 32, 32] }'
XAVIER = 'weight_filler { type: "xavier" }'


def layer(top, kind, bottoms, settings=""):
    ends = " ".join(f'bottom: "{name}"' for name in bottoms.split())
    return f'\nlayer {{ name: "{top}" type: "{kind}" {ends} top: "{top}" {settings} }}'


def square(top, bottom, settings="", kind="Convolution", param=""):
    return layer(top, kind, bottom, f"{param} convolution_param {{ num_output: 32 kernel_size: 3 pad: 1 {settings} }}")


FEATURES = square("f", "x")
SHARED = 'param { name: "w" }'
TRANSFORMED = {
    "no filler": FEATURES + square("y", "f"),
    "a random filler": FEATURES + layer("r", "ReLU", "f") + square("y", "r", XAVIER),
    "deconvolution": FEATURES + square("y", "f", kind="Deconvolution"),
    "after a hand-set filter on features": FEATURES + square("h", "f", "weight_filler { value: 1 }") + square("y", "h"),
    "cropped to the input": FEATURES + layer("c", "Crop", "f x") + square("y", "c"),
}
DIRECT = {
    "the input": square("y", "x"),
    "the input, scaled": layer("s", "Scale", "x") + layer("r", "ReLU", "s") + square("y", "r"),
    "the input, beside features": FEATURES + layer("c", "Concat", "f x") + square("y", "c"),
    "the input, through a hand-set filter": square("h", "x", "weight_filler { value: 1 }") + square("y", "h"),
    "a constant filler": FEATURES + square("y", "f", "weight_filler { value: 1 }"),
    "a bilinear filler": FEATURES + square("y", "f", 'weight_filler { type: "bilinear" }', "Deconvolution"),
    "a shared hand-set filter": FEATURES
    + square("h", "f", "weight_filler { value: 1 }", param=SHARED)
    + square("y", "h", param=SHARED),
    "engine CAFFE": FEATURES + square("y", "f", "engine: CAFFE"),
}


def image_net(layers, phase):
    return open_net(parse_text(IMAGE + layers, "NetParameter"), NetState(phase), Options(), seed=0)


@pytest.mark.parametrize("name", [*TRANSFORMED, *DIRECT])
def test_winograd_is_for_learned_filters_on_inner_activations(name):
    net = image_net((TRANSFORMED | DIRECT)[name] + layer("loss", "Reduction", "y", "loss_weight: 1"), "TRAIN")
    nodes = [node for node in net.graphs(Mode.GRADIENTS)[0].nodes if node.role.layer and node.role.layer.name == "y"]
    used = {node.op.name for node in nodes if node.op.name.startswith("winograd")}
    assert used == ({"winograd_filters", "winograd_conv", "winograd_weight_grad"} if name in TRANSFORMED else set())


def test_a_range_of_layers_gives_the_bits_of_the_whole_net():
    net = image_net(square("f", "x", XAVIER) + square("y", "f", XAVIER), "TEST")
    whole = net.forward({"x": np.random.default_rng(0).standard_normal((1, 32, 32, 32))}, observe=["f", "y"]).blobs
    last = len(net.all_layers) - 1
    np.testing.assert_array_equal(net.forward({"f": whole["f"]}, range(last, last + 1)).blobs["y"], whole["y"])


def test_enable_winograd():
    net = caffec.dnn.readNetFromCaffe((IMAGE + FEATURES + square("y", "f")).encode())
    for name in ("f", "y"):
        net.getLayer(name).blobs = [np.ones((32, 32, 3, 3), np.float32), np.zeros(32, np.float32)]
    x = np.zeros((1, 32, 32, 32), np.float32)
    x[0, 0, 15, 15] = np.nan
    net.setInput(x)
    reached = []
    for enabled in (True, False, True):
        net.enableWinograd(enabled)
        reached.append(np.isnan(net.forward()[0, 0]).sum())
    assert reached[0] == reached[2] > reached[1] == 5 * 5


def sparse_product(spoil=None):
    """Of the same pixels, among others that are dense and among others that are mostly zero."""
    shape, random = (2, 300, 12, 12), np.random.default_rng(0)
    net = make_net([convolution("num_output: 200 kernel_size: 1")], shape, "TEST", threads=1)
    if spoil:
        weights = net.weights.data(net.info.params[0]).copy()
        weights[150, 70] = spoil
        net.weights.assign(net.info.params[0], weights)
    dense = random.standard_normal(shape)
    sparse = dense * (random.random(shape) < 0.2)
    sparse[:, 70] = 0
    dense[1, :, 5, 5] = sparse[1, :, 5, 5]
    return [net.forward({"x": x}).blobs["y"] for x in (dense, sparse)]


def test_skipping_zeros_changes_no_bit():
    dense, sparse = sparse_product()
    np.testing.assert_array_equal(dense[1, :, 5, 5], sparse[1, :, 5, 5])


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_skipping_needs_more_zeros_where_loads_are_slow(name, monkeypatch):
    limits = []
    for flags in set(), {"sse4a"}:
        monkeypatch.setattr(host, "_flags", lambda flags=flags: flags)
        target = dataclasses.replace(INSTRUCTION_SETS[name], **host._tuning() | {"l1_bytes": 48 << 10})
        limits.append(
            bind_sparse_tiles(Binder(target, "float32", 1), 2 * target.lanes("float32"), 512, 512).max_density
        )
    intel, amd = np.divide(limits, 256)
    assert 0.3 < intel < {"avx2": 0.6, "avx512": 0.45}[name] and amd > 0.6


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_a_zero_is_not_skipped_beside_a_weight_that_is_not_finite(weight):
    _, y = sparse_product(weight)
    assert np.isnan(y[:, 150]).all() and np.isfinite(np.delete(y, 150, 1)).all()


@pytest.mark.parametrize("outputs", [5, 64, 100])
def test_a_strip_gives_the_bits_of_tiles(outputs, monkeypatch):
    shape, layers = (2, 20, 13, 11), [convolution(f"num_output: {outputs} kernel_size: 2"), ("PReLU", "")]
    feed, generators, load = {"x": np.random.default_rng(0).standard_normal(shape)}, set(), jit.address_of
    monkeypatch.setattr(jit, "address_of", lambda code: generators.add(code.generator) or load(code))
    y = make_net(layers, shape, "TEST").forward(feed).blobs["y"]
    generators.remove(strips._strip)
    monkeypatch.setattr(strips, "_MAX_STEPS", 0)
    np.testing.assert_array_equal(make_net(layers, shape, "TEST").forward(feed).blobs["y"], y)
    assert strips._strip not in generators


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("tap", [(0, 0), (1, 2), (2, 1)])
def test_a_depthwise_weight_that_is_not_finite_reaches_the_pixels_that_it_does_in_the_reference(tap, stride):
    shape, layers = (1, 8, 7, 6), [convolution(f"num_output: 8 group: 8 kernel_size: 3 pad: 1 stride: {stride}")]
    found = []
    for net in (make_net(layers, shape), make_net(layers, shape, optimize=False)):
        weights = net.weights.data(net.info.params[0]).copy()
        weights[(3, 0, *tap)] = np.inf
        net.weights.assign(net.info.params[0], weights)
        found.append(np.concatenate([np.isfinite(each).ravel() for each in results(net, shape)[:2]]))
    np.testing.assert_array_equal(*found)


FLAT = np.float32(123.4)
# About a hundred units in the last place.
DRIFT = 1e-5


def filled_net(layers, shape, phase):
    net = make_net(layers, shape, phase, backend="guarded")
    for param in net.info.params:
        net.weights.assign(param, np.full(param.shape, len(param.shape) > 1, np.float32))
    return net


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([convolution("num_output: 4 kernel_size: 1")], (8, 3, 256, 256)),
        ([convolution("num_output: 4 group: 4 kernel_size: 1")], (16, 4, 256, 256)),
        (
            [convolution("num_output: 16 kernel_size: 1"), convolution("num_output: 16 kernel_size: 3")],
            (1, 1, 600, 600),
        ),
        ([("InnerProduct", "inner_product_param { num_output: 2 }")], (300_000, 3)),
    ],
    ids=["direct", "depthwise", "winograd", "inner product"],
)
def test_gradients_of_a_flat_image_do_not_drift(layers, shape):
    net = filled_net(layers, shape, "TRAIN")
    y = net.forward({"x": np.full(shape, FLAT)}, record=True).blobs["y"]
    net.backward({"y": np.full(y.shape, 0.1)})
    weights, bias = (net.weights.gradient(param).read() for param in net.info.params[-2:])
    total = 0.1 * y.size / y.shape[1]
    np.testing.assert_allclose(bias, total, rtol=DRIFT)
    np.testing.assert_allclose(weights, total * FLAT, rtol=DRIFT)


@pytest.mark.parametrize(
    ("layers", "shape", "terms"),
    [
        ([("InnerProduct", "inner_product_param { num_output: 2 bias_term: false }")], (1, 300_000), 300_000),
        ([("InnerProduct", "inner_product_param { num_output: 2 bias_term: false }")], (3, 300_000), 300_000),
        ([("Reduction", "")], (10_000_000,), 10_000_000),
        ([("Pooling", "pooling_param { pool: AVE global_pooling: true }")], (1, 2, 2000, 2000), 1),
        ([("Pooling", "pooling_param { pool: AVE kernel_size: 300 stride: 300 }")], (1, 2, 300, 600), 1),
    ],
    ids=["one row", "three rows", "reduction", "global pooling", "large window"],
)
def test_sums_of_a_flat_image_do_not_drift(layers, shape, terms):
    y = filled_net(layers, shape, "TEST").forward({"x": np.full(shape, FLAT)}).blobs["y"]
    np.testing.assert_allclose(y, float(FLAT) * terms, rtol=DRIFT)


@pytest.mark.parametrize("shape", [(500_000, 3), (20_000, 3, 5, 5), (8, 3, 300, 300)])
def test_batch_norm_finds_the_mean_of_a_flat_image(shape):
    net = make_net([("BatchNorm", "")], shape, backend="guarded")
    net.forward({"x": np.full(shape, FLAT)})
    np.testing.assert_allclose(net.weights.data(net.info.params[0]).read(), FLAT, rtol=1e-6)


def test_stored_statistics_take_a_large_mean_off_exactly():
    net = make_net([("BatchNorm", ""), ("Scale", "scale_param { bias_term: true }")], (1, 1, 1, 3), "TEST")
    for param, value in zip(net.info.params, [1e6, 0.37, 1, 1.7, 0.3], strict=True):
        net.weights.assign(param, np.full(param.shape, value, np.float32))
    offsets = np.array([-1, 0, 0.5]).reshape(1, 1, 1, 3)
    y = net.forward({"x": 1e6 + offsets}).blobs["y"]
    np.testing.assert_allclose(y, offsets / np.sqrt(0.37 + 1e-5) * 1.7 + 0.3, rtol=1e-6)


@pytest.mark.parametrize("settings", ["num_output: 40 kernel_size: 1", "num_output: 24 group: 24 kernel_size: 3"])
@pytest.mark.parametrize("mean", [0, 300])
def test_statistics_taken_in_the_epilogue_lose_nothing_to_a_large_mean(settings, mean):
    shape, layers = (3, 24, 23, 19), [convolution(settings), ("BatchNorm", "")]
    x = np.random.default_rng(0).standard_normal(shape)
    fast, exact = make_net(layers, shape), make_net(layers, shape, optimize=False, dtype="float64")
    assert any(node.pattern.endswith(AccumulatingMap.name) for node in fast.graphs(Mode.FORWARD)[0].nodes)
    variances = []
    for net in (fast, exact):
        bias = net.info.params[1]
        net.weights.assign(bias, np.full(bias.shape, mean))
        net.forward({"x": x})
        variances.append(net.weights.data(net.info.params[3]).copy())
    np.testing.assert_allclose(*variances, rtol=2e-5)


@pytest.mark.parametrize("settings", ["num_output: 40 kernel_size: 1", "num_output: 24 group: 24 kernel_size: 3"])
def test_a_gradient_recomputes_the_mask_of_a_normalised_relu(settings):
    block = [("BatchNorm", ""), ("Scale", "scale_param { bias_term: true }"), ("ReLU", "")]
    last = [convolution(settings), ("Reduction", "reduction_param { operation: SUMSQ } loss_weight: 1")]
    shape, layers = (3, 5, 17, 19), [convolution("num_output: 24 kernel_size: 1 bias_term: false"), *block, *last]
    fast, exact = make_net(layers, shape), make_net(layers, shape, optimize=False, dtype="float64")
    nodes = [node for node in fast.graphs(Mode.GRADIENTS)[0].nodes if node.pattern.endswith(AccumulatingMap.name)]
    (image,) = [x for x in nodes[-1].epilogue_inputs if not x.made_by(Broadcast)]
    assert image.producer is nodes[0]
    gradients = []
    for net in (fast, exact):
        net.accumulate_gradients({"x": np.random.default_rng(0).standard_normal(shape)})
        gradients.append(
            np.concatenate([net.weights.gradient(x).copy().ravel() for x in net.info.params if x.learnable])
        )
    np.testing.assert_allclose(*gradients, atol=2e-5 * np.abs(gradients[1]).max())


@pytest.mark.parametrize("channels", [32, 21])
def test_results_that_are_stored_past_the_cache(channels, monkeypatch):
    monkeypatch.setattr(elementwise, "_MIN_STREAMED_BYTES", 0)
    layers = [convolution(f"num_output: {channels} kernel_size: 1"), ("BatchNorm", ""), ("ReLU", "")]
    net, plain = (make_net(layers, (2, 8, 9, 9), optimize=optimize) for optimize in (True, False))
    for got, want in zip(results(net, (2, 8, 9, 9))[:3], results(plain, (2, 8, 9, 9)), strict=False):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())
