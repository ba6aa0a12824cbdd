"""Generated kernels on seeded odd shapes: right on every instruction set, and never outside their buffers."""

import dataclasses
import random

import numpy as np
import pytest

from caffec.backends.cpu.device import CpuDevice
from caffec.backends.cpu.native import packing
from caffec.backends.cpu.native.host import host_target, supported
from caffec.diagnostics import Diagnostic
from caffec.ir.unit import Mode
from tests.native import guarded  # noqa: F401 (registers the backend)
from tests.native.nets import FILLERS, assert_matches_reference, convolution, make_net


def any_convolution(draw):
    axes, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 2, 3])
    per_axis = {"kernel_size": (1, 4), "stride": (1, 3), "pad": (0, 2), "dilation": (1, 2)}
    settings = " ".join(f"{name}: {[draw.randint(*bounds) for _ in range(axes)]}" for name, bounds in per_axis.items())
    outputs, channels = (groups * draw.choice([1, 3, 8, 17, 35, 70]) for _ in range(2))
    kind = draw.choice(["Convolution", "Convolution", "Deconvolution"])
    shape = (draw.randint(1, 3), channels, *(draw.randint(2, 24 // axes) for _ in range(axes)))
    return [convolution(f"num_output: {outputs} group: {groups} {settings}", kind)], shape


def pointwise_convolution(draw):
    settings = f"num_output: {draw.choice([5, 40, 130])} kernel_size: 1 stride: {draw.randint(1, 3)}"
    return [convolution(settings)], (
        draw.randint(1, 3),
        draw.choice([9, 200]),
        draw.randint(1, 30),
        draw.randint(1, 30),
    )


def wide_pointwise_convolution(draw):
    """With narrow vectors, its weight gradient packs both operands."""
    settings = f"num_output: {draw.choice([208, 300])} kernel_size: 1 stride: {draw.choice([1, 1, 2])}"
    before = convolution(f"num_output: {draw.choice([128, 272])} kernel_size: 1")
    return [before, convolution(settings)], (draw.randint(1, 3), 3, draw.randint(1, 20), draw.randint(1, 20))


def dense_square_convolution(draw):
    """The kind that Winograd's algorithm takes, which is never the first."""
    kernel, groups = draw.choice([3, 3, 5, 7]), draw.choice([1, 1, 2])
    outputs, channels = (groups * draw.choice([16, 33, 80]) for _ in range(2))
    settings = f"num_output: {outputs} group: {groups} kernel_size: {kernel} pad: {draw.randint(0, kernel)}"
    before = convolution(f"num_output: {channels} kernel_size: 1")
    return [before, convolution(settings)], (draw.randint(1, 3), 5, draw.randint(7, 40), draw.randint(7, 40))


def depthwise_convolution(draw):
    """Or one with groups of a few channels."""
    groups, (inputs, outputs) = draw.choice([3, 16, 70]), draw.choice([(1, 1), (1, 1), (1, 1), (1, 2), (3, 1), (4, 4)])
    settings = f"kernel_size: {[draw.choice([1, 2, 3, 3, 5]) for _ in 'hw']} pad: {draw.randint(0, 3)}"
    settings += f" stride: {[draw.choice([1, 1, 2, 3]) for _ in 'hw']}"
    layer = convolution(
        f"num_output: {groups * outputs} group: {groups} dilation: {draw.randint(1, 2)} {settings}",
        draw.choice(["Convolution", "Convolution", "Deconvolution"]),
    )
    return [layer], (draw.randint(1, 3), groups * inputs, draw.randint(3, 30), draw.randint(3, 30))


def few_outputs(draw):
    window = f"kernel_size: {draw.randint(2, 4)} stride: {draw.randint(1, 2)} pad: {draw.randint(0, 2)}"
    settings = f"num_output: {draw.choice([1, 2])} dilation: {draw.randint(1, 2)} {window}"
    layer = convolution(settings, draw.choice(["Convolution", "Deconvolution"]))
    return [layer], (draw.randint(1, 3), draw.choice([16, 37]), draw.randint(2, 20), draw.randint(2, 20))


def convolution_of_zeros(draw):
    """Most of its input is zero."""
    window = f"kernel_size: {draw.choice([1, 1, 2])} stride: {draw.randint(1, 2)} pad: {draw.randint(0, 1)}"
    channels, kind = draw.choice([40, 64, 192, 300]), draw.choice(["Convolution", "Convolution", "Deconvolution"])
    before = convolution(f"num_output: {channels} kernel_size: 1")
    layers = [before, ("Power", "power_param { shift: -1 }"), ("ReLU", "")]
    shape = (draw.randint(1, 2), 3, draw.randint(3, 20), draw.randint(3, 20))
    return [*layers, convolution(f"num_output: {draw.choice([64, 200])} {window}", kind)], shape


def shuffle(draw):
    groups, members = draw.choice([(2, 58), (3, 3), (3, 40), (20, 12)])
    shape = (draw.randint(1, 3), groups * members, draw.randint(1, 20), draw.randint(1, 20))
    return [("ShuffleChannel", f"shuffle_channel_param {{ group: {groups} }}")], shape


def inner_product(draw):
    settings = f"num_output: {draw.choice([1, 10, 67, 300])} transpose: {draw.choice(['true', 'false'])} {FILLERS}"
    return [("InnerProduct", f"inner_product_param {{ {settings} }}")], (draw.randint(1, 70), draw.randint(1, 900))


def one_sparse_row_by_large_weights(draw):
    settings = f"inner_product_param {{ num_output: {draw.choice([700, 2100, 3333])} {FILLERS} }}"
    return [("ReLU", ""), ("InnerProduct", settings)], (1, draw.randint(760, 800))


def pooling(draw):
    kernel = draw.randint(1, 4)
    settings = f"kernel_size: {kernel} stride: {draw.randint(1, 3)} pad: {draw.randrange(kernel)}"
    layer = "Pooling", f"pooling_param {{ pool: {draw.choice(['MAX', 'AVE'])} {settings} }}"
    return [layer], (draw.randint(1, 3), draw.choice([3, 70]), draw.randint(4, 25), draw.randint(4, 25))


def global_pooling_or_patches(draw):
    window = f"kernel_size: {draw.randint(1, 4)} stride: {draw.randint(1, 3)} pad: {draw.randint(0, 2)}"
    layer = draw.choice(
        [("Pooling", "pooling_param { global_pooling: true }"), ("Im2col", f"convolution_param {{ {window} }}")]
    )
    return [layer], (draw.randint(1, 3), draw.choice([3, 70]), draw.randint(4, 25), draw.randint(4, 25))


def normalisation(draw):
    shape = (draw.randint(2, 5), draw.choice([3, 70]), draw.randint(2, 45), draw.randint(2, 45))
    layer = draw.choice(
        [
            ("BatchNorm", ""),
            ("Softmax", f"softmax_param {{ axis: {draw.randrange(4)} }}"),
            ("LRN", f"lrn_param {{ local_size: {draw.choice([3, 5])} }}"),
            ("Dropout", ""),
        ]
    )
    # A convolution first leaves the blob channels-last.
    before = convolution(f"num_output: {shape[1]} kernel_size: 1 bias_term: false")
    return [before, layer][draw.randint(0, 1) :], shape


FAMILIES = [
    any_convolution,
    pointwise_convolution,
    wide_pointwise_convolution,
    dense_square_convolution,
    depthwise_convolution,
    few_outputs,
    convolution_of_zeros,
    shuffle,
    inner_product,
    one_sparse_row_by_large_weights,
    pooling,
    global_pooling_or_patches,
    normalisation,
]
WIDEST, *NARROWER = supported()


def check(family, count, **options):
    draw, checked = random.Random(f"{family.__name__}{options}"), 0
    while checked < count:
        layers, shape = family(draw)
        phase, threads = draw.choice(["TRAIN", "TEST"]), draw.randint(1, 3)
        try:
            assert_matches_reference(layers, shape, phase, backend="guarded", threads=threads, **options)
            checked += 1
        except Diagnostic as error:
            if error.code != "empty-output":
                raise


@pytest.mark.parametrize("family", FAMILIES)
def test_widest_instruction_set(family):
    check(family, 25)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("instruction_set", NARROWER)
def test_narrower_instruction_sets(family, instruction_set):
    check(family, 6, instruction_set=instruction_set)


@pytest.mark.parametrize("family", FAMILIES)
def test_float64(family):
    check(family, 4, dtype="float64")


@pytest.fixture
def tiny_caches(monkeypatch):
    """Everything is prefetched, and packed weights are stored past the caches."""
    target = dataclasses.replace(host_target(), l2_bytes=256)
    monkeypatch.setattr(CpuDevice, "_target", target)
    monkeypatch.setattr(packing, "_MIN_STREAMED_BYTES", 0)


@pytest.mark.parametrize("family", [pointwise_convolution, dense_square_convolution, depthwise_convolution])
def test_images_that_are_too_large_for_the_caches(family, tiny_caches):
    check(family, 25)


@pytest.mark.parametrize("instruction_set", [WIDEST, *NARROWER])
@pytest.mark.parametrize(("between", "after"), [([], []), ([("PReLU", "")], [("ReLU", "")])], ids=["bare", "epilogues"])
def test_a_separable_convolution_is_one_kernel(between, after, instruction_set):
    draw, bias = random.Random(instruction_set), f"bias_term: {str(bool(between)).lower()}"
    for channels in 5, 70:
        window = f"kernel_size: 3 pad: 1 stride: {draw.randint(1, 2)}"
        first = convolution(f"num_output: {channels} group: {channels} {window} {bias}")
        layers = [first, *between, convolution(f"num_output: 70 kernel_size: 1 {bias}"), *after]
        shape = (draw.randint(1, 2), channels, draw.randint(33, 60), draw.randint(33, 60))
        net = make_net(layers, shape, "TEST", backend="guarded", threads=3, instruction_set=instruction_set)
        reference = make_net(layers, shape, "TEST", optimize=False, dtype="float64")
        feed = {"x": np.random.default_rng(0).standard_normal(shape)}
        np.testing.assert_allclose(net.forward(feed).blobs["y"], reference.forward(feed).blobs["y"], atol=1e-5)
        (region,) = [node for node in net.graphs(Mode.FORWARD)[0].nodes if "conv" in node.pattern]
        assert region.op.name == "depthwise"


@pytest.mark.parametrize("index", [-1, 7, 1e9, 3e38, -np.inf, np.nan])
def test_a_wild_index_is_reported_and_never_followed(index):
    embed = "Embed", f"embed_param {{ input_dim: 7 num_output: 21 {FILLERS} }}"
    net = make_net([embed], (3,), backend="guarded")
    table, bias = (net.weights.data(param).read() for param in net.info.params)
    np.testing.assert_array_equal(net.forward({"x": [6, 0, 2.9]}).blobs["y"], table[[6, 0, 2]] + bias)
    with pytest.raises(Diagnostic, match="index-out-of-range"):
        net.forward({"x": [6, index, 2]})
