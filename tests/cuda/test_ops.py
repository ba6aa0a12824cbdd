"""Each op against the reference engine, at the sizes and strides that small conformance cases never reach."""

import numpy as np
import pytest

from caffec.backends.cuda.kernels import convolution
from caffec.ir import ops, opset
from caffec.ir.formula import PRIMITIVES
from caffec.ir.options import Options
from caffec.ir.scan import scan
from caffec.ir.window import Window
from tests.cuda.harness import normal, run_ops
from tests.reference.closeness import assert_close

pytestmark = pytest.mark.usefixtures("any_gpu")

SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan])


def check(build, *arrays, dtype="float32", engine=None, exact=False, precision="exact"):
    actual = run_ops(build, arrays, Options("cuda", dtype, precision=precision), engine)
    expected = run_ops(build, arrays, Options(dtype=dtype, optimize=False))
    assert_close(dict(enumerate(actual)), expected, "against the reference engine")
    for got, wanted in zip(actual, expected, strict=True) if exact else ():
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_primitives_on_special_numbers(dtype):
    def build(*values):
        return [values[0].graph.apply(name, *values[:count]) for name, count in PRIMITIVES.items()]

    check(build, *np.meshgrid(SPECIAL, SPECIAL, SPECIAL[:3]), dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(3, 5, 8, 12), (3, 5, 7, 9), (1, 2, 1, 4)])
def test_maps_over_views(shape, dtype):
    def build(x, gain):
        width = shape[3] // 2
        return [
            ops.maximum(x * ops.broadcast(gain, shape, [1]), 0),
            ops.transpose(x, (3, 1, 0, 2)) + 1,
            # One starts off a vector's boundary, and one skips.
            ops.narrow(x, 3, 1, width) * 2,
            ops.narrow(x, 3, 0, width, 2) * 3,
            ops.concat([-x, abs(x)], 1),
        ]

    check(build, normal(*shape), normal(shape[1]), dtype=dtype, exact=True)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((70001,), (0,)),
        ((9, 3, 64, 64), (0, 2, 3)),
        ((30, 5, 7, 7), (0, 2, 3)),
        ((3000, 37), (0,)),
        ((3000, 3, 8), (0,)),
        ((300, 1000), (1,)),
        ((4, 21, 50), (1,)),
        ((600, 3), (1,)),
        ((5, 1), (1,)),
    ],
)
def test_reductions(shape, axes):
    def build(x, y):
        backward = list(range(len(shape)))[::-1]
        turned = ops.sum(ops.transpose(x, backward), [backward.index(axis) for axis in axes])
        return [ops.sum(x, axes), ops.sum(x * y, axes), ops.max(x - 9, axes), turned]

    # Whole numbers add up exactly in any order.
    check(build, np.round(normal(*shape) * 2), np.round(normal(1, *shape)[0]), exact=True)


def test_maximum_passes_on_nan():
    x = normal(3, 5000)
    x[0, 4321], x[1] = np.nan, -np.inf
    check(lambda x: [ops.max(x, [1])], x, exact=True)


def test_empty_tensors():
    window = Window((3, 3), (1, 1), (0, 0), (1, 1))

    def build(rows, images):
        weight_grad = ops.conv_weight_grad(images, ops.narrow(ops.narrow(images, 2, 0, 2), 3, 0, 2), window)
        return [rows + 1, ops.sum(rows, [0]), ops.matmul(ops.transpose(rows), rows), weight_grad]

    results = run_ops(build, [normal(0, 3), normal(0, 2, 4, 4)], Options("cuda"), "cudnn")
    assert [result.shape for result in results] == [(0, 3), (3,), (3, 3), (2, 2, 3, 3)]
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_and_scatter(axis):
    indices = normal(6, 7, 8) * 4
    indices.flat[:4] = np.nan, np.inf, -np.inf, 1e20
    x = np.round(normal(1, 6, 7, 8)[0] * 9)
    check(lambda x, at: [ops.gather(x, at, axis), ops.scatter(x, at, axis, 5)], x, indices, exact=True)


@pytest.mark.parametrize(("axis", "k"), [(1, 1), (1, 5), (1, 40), (0, 3)])
def test_top_k_with_ties_and_nan(axis, k):
    check(lambda x: [ops.top_k(x, axis, k)], np.random.default_rng(0).choice(SPECIAL, (9, 40)), exact=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_random_numbers_are_the_reference_bits(dtype):
    key = np.uint32([0xFFFFFFF0, 7])
    check(lambda key: [ops.emit(opset.Uniform((3, 700), 0xDEADBEEF), key)], key, dtype=dtype, exact=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("m", "k", "n"), [(5, 7, 3), (1, 7, 3), (5, 1, 3), (5, 7, 1), (1, 1, 1)])
def test_products_of_views(m, k, n, dtype):
    def build(a, b, a_turned, b_turned, wide):
        lefts = [a, ops.transpose(a_turned), ops.narrow(wide, 1, 1, k), ops.full_like(a, 2)]
        return [ops.matmul(left, right) for left in lefts for right in (b, ops.transpose(b_turned))]

    check(build, normal(m, k), normal(k, n), normal(k, m), normal(n, k), normal(m, k + 2), dtype=dtype)


@pytest.mark.parametrize(
    ("window", "size"),
    [
        (Window((3, 2), (2, 1), (1, 0), (1, 1)), (5, 6)),
        (Window((2, 2), (4, 4), (0, 0), (1, 1)), (3, 3)),
        (Window((8, 7), (1, 1), (0, 0), (1, 1)), (1, 1)),
    ],
)
def test_pooling(window, size):
    def build(x, dy):
        maxima, places = ops.max_pool(x, window, size)
        gradients = [ops.max_pool_grad(dy, places, window, (8, 7)), ops.ave_pool_grad(dy, window, (8, 7))]
        return [maxima, places, ops.ave_pool(x, window, size), *gradients]

    x = np.round(normal(2, 3, 8, 7))
    x[0, 0, 1, 1] = np.nan
    check(build, x, normal(2, 3, *size))


# Channels, outputs, groups, the image's size, and the window.
CONVOLUTIONS = {
    "grouped": (4, 6, 2, (7, 8), Window((3, 2), (2, 1), (1, 2), (1, 1))),
    "dilated": (3, 2, 1, (9, 8), Window((3, 2), (2, 3), (2, 0), (2, 3))),
    "dilated_by_phases": (4, 6, 2, (9, 8), Window((3, 2), (1, 1), (3, 1), (2, 3))),
    "dilated_on_one_axis": (2, 3, 1, (11,), Window((3,), (1,), (4,), (4,))),
    "pointwise": (4, 6, 2, (3, 5), Window((1, 1), (1, 1), (0, 0), (1, 1))),
    "depthwise": (3, 6, 3, (7, 6), Window((3, 3), (2, 1), (1, 2), (1, 2))),
    "overhanging": (2, 3, 1, (2, 5), Window((3, 3), (2, 2), (0, 0), (1, 1))),
    "no_axes": (4, 3, 1, (), Window((), (), (), ())),
    "depthwise_without_axes": (3, 3, 3, (), Window((), (), (), ())),
    "one_axis": (2, 3, 1, (9,), Window((4,), (2,), (1,), (1,))),
    "three_axes": (2, 2, 1, (4, 5, 3), Window((2, 3, 1), (1, 2, 1), (0, 1, 1), (1, 1, 1))),
    "four_axes": (2, 2, 1, (3, 3, 4, 2), Window((2, 1, 2, 2), (1, 2, 1, 1), (0, 0, 1, 0), (1, 1, 1, 1))),
}


def check_convolution(name, first_image=0, **settings):
    channels, outputs, groups, size, window = CONVOLUTIONS[name]

    def build(x, w, dy):
        x = ops.narrow(x, 0, first_image, 3)
        gradients = [ops.conv_data_grad(dy, w, window, groups, size), ops.conv_weight_grad(x, dy, window, groups)]
        return [ops.conv(x, w, window, groups), *gradients]

    w, dy = normal(outputs, channels // groups, *window.kernel), normal(3, outputs, *window.convolved(size))
    arrays = [normal(4, channels, *size), w, dy]
    # Tensor cores lose nothing of small whole numbers.
    check(build, *([np.round(x * 2) for x in arrays] if "precision" in settings else arrays), **settings)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("engine", ["cudnn", "caffe"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, engine, dtype):
    check_convolution(name, engine=engine, dtype=dtype)


@pytest.mark.parametrize(("name", "engine"), [("dilated_by_phases", "caffe"), ("dilated", "cudnn_nhwc")])
def test_channels_last_convolution(name, engine):
    check_convolution(name, engine=engine, precision="tf32", exact=True)


def test_depthwise_convolution_reads_channels_last_halves_where_they_lie():
    window, made = Window((3, 2), (1, 2), (1, 0), (1, 1)), []

    def build(*arrays, dtype="bfloat16"):
        x, w, dy = (ops.transpose(ops.cast(each, dtype), (0, 3, 1, 2)) for each in arrays)
        gradients = [ops.conv_data_grad(dy, w, window, 8, x.shape[2:]), ops.conv_weight_grad(x, dy, window, 8)]
        made.append(results := [ops.conv(x, w, window, 8), *gradients])
        return [ops.cast(ops.cast(each, "bfloat16"), "float32") for each in results]

    # Enough pixels for the weights' gradient to be summed in parts, which must not be rounded.
    arrays = [np.round(normal(*shape) * 4) / 4 for shape in ((4, 24, 24, 8), (8, 3, 2, 1), (4, 24, 12, 8))]
    expected = run_ops(lambda *values: build(*values, dtype="float32"), arrays, Options(optimize=False))
    for actual, wanted in zip(run_ops(build, arrays, Options("cuda"), "caffe"), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)
    assert {value.layout.order for value in made[-1]} == {(0, 2, 3, 1)}


def test_convolution_of_a_misaligned_slice():
    check_convolution("one_axis", first_image=1, engine="cudnn")


@pytest.mark.parametrize("room", [1, 9000])
def test_convolution_in_chunks(room, monkeypatch):
    monkeypatch.setattr(convolution, "_COLUMN_BYTES", room)
    check_convolution("grouped", engine="caffe")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("streams", "size"), [(1, 1), (3, 7), (5, 8)])
def test_scan(streams, size, reverse):
    def body(blocks, states, rows):
        return [ops.tanh(blocks[0] + rows[0]), states[0], states[2] + blocks[1] * rows[1]], [blocks[2], states[1]]

    def build(weights, state, x, gain):
        sequences = [x, ops.broadcast(gain, x.shape, [0, 1])]
        final, given = scan(body, ops.transpose(weights), [state, -state, state * 2], sequences, reverse)
        return [*final, ops.concat(given, 2)]

    check(build, normal(3 * size, 2 * size) / 4, normal(1, streams, size), normal(4, streams, size), normal(4, streams))
