"""Gather, Scatter, ArgMax and TopK on seeded odd shapes and strides, against plain Python."""

import numpy as np
import pytest

from caffec.diagnostics import InternalError
from caffec.ir import ops, opset
from caffec.ir.window import Window

SPECIAL = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, -np.nan, 1e-40, -1e-40]
# Short and long lines, few and many of them, along each axis.
SHAPES = [(1, 1, 1), (2, 19, 300), (3, 5, 7), (150, 3, 11), (1, 2, 700), (270, 1, 2)]
both_reals = pytest.mark.parametrize("real", ["float32", "float64"])


def with_reals(shapes):
    return [*((shape, "float32") for shape in shapes), (shapes[1], "float64")]


def ranked(line, last):
    """The indices of a line, from its largest element down."""
    keys = [(x != x, x if x == x else 0, index if last else -index) for index, x in enumerate(line.tolist())]
    return [abs(index) for *_, index in sorted(keys, reverse=True)]


def strided(x):
    """The array that `unstrided` makes `x` of."""
    return np.repeat(x.transpose(2, 0, 1), 2, axis=2)


def unstrided(x):
    return ops.transpose(ops.narrow(x, 2, 1, x.shape[2] // 2, 2), (1, 2, 0))


@pytest.mark.parametrize(("shape", "real"), with_reals(SHAPES), ids=str)
def test_ranking_with_ties_and_nan(run, shape, real):
    draw = np.random.default_rng(shape)
    x = np.where(draw.random(shape) < 0.1, draw.choice(SPECIAL, shape), np.round(draw.normal(0, 9, shape))).astype(real)
    x[:, :1, :1] = x[:1, :, :1] = x[:1, :1, :] = -np.inf
    rankings, wanted = [], []
    for axis, length in enumerate(shape):
        first, last = (np.apply_along_axis(ranked, axis, x, last) for last in (False, True))
        counts = sorted({min(k, length) for k in (1, 2, 5, 70)})
        rankings += [opset.ArgMax(axis, False), opset.ArgMax(axis, True), *(opset.TopK(axis, k) for k in counts)]
        wanted += [first.take([0], axis), *(last.take(range(k), axis) for k in [1, *counts])]
    results = run(
        lambda a, b: [ops.emit(op, x) for x in (a, unstrided(b)) for op in rankings], [x, strided(x)], real=real
    )
    for op, result, indices in zip(rankings * 2, results, wanted * 2, strict=True):
        np.testing.assert_array_equal(result, indices.astype(np.int32), str(op), strict=True)


@pytest.mark.parametrize("integer", ["int32", "int64"])
@pytest.mark.parametrize(("shape", "real"), with_reals(SHAPES[:3]), ids=str)
def test_gather_and_scatter_clamp_their_indices(run, shape, real, integer):
    draw, limits = np.random.default_rng(shape), np.iinfo(integer)
    x = draw.integers(-99, 99, shape).astype(real)
    indices = draw.choice([limits.min, limits.max, limits.max // 2 + 1, *range(-2, 20)], shape).astype(integer)

    def build(x, indices, other_x, other_indices):
        results = []
        for axis in range(3):
            line = ops.narrow(ops.narrow(indices, (axis + 1) % 3, 0, 1), (axis + 2) % 3, 0, 1)
            repeated = ops.broadcast(ops.reshape(line, (shape[axis],)), shape, [axis])
            for values, at in (x, indices), (unstrided(other_x), unstrided(other_indices)), (x, repeated):
                results += [
                    ops.gather(values, at, axis),
                    ops.gather(indices, at, axis),
                    ops.scatter(values, at, axis, 9),
                ]
        return results

    results = iter(run(build, [x, indices, strided(x), strided(indices)], real=real))
    for axis in range(3):
        line = indices[tuple(slice(None if each == axis else 1) for each in range(3))]
        for at in indices, indices, np.broadcast_to(line, shape):
            for source in x, indices:
                np.testing.assert_array_equal(
                    next(results), np.take_along_axis(source, at.clip(0, shape[axis] - 1), axis)
                )
            sums = [(x * (at.clip(0, 8) == place)).sum(axis) for place in range(9)]
            np.testing.assert_array_equal(next(results), np.stack(sums, axis), strict=True)


@both_reals
@pytest.mark.parametrize(("count", "rows", "columns"), [(1, 1, 1), (40, 7, 21), (300, 5000, 33)])
def test_rows_scattered_into_an_update(run, count, rows, columns, real):
    draw = np.random.default_rng(count)
    values, table = (draw.integers(-99, 99, (n, columns)).astype(real) for n in (count, rows))
    indices = draw.integers(-3, rows + 3, count).astype(np.int32)

    def build(values, indices, table):
        return [table - 2 * ops.scatter(values, ops.broadcast(indices, values.shape, [0]), 0, rows)]

    (result,) = run(build, [values, indices, table], real=real)
    np.subtract.at(table, indices.clip(0, rows - 1), 2 * values)
    np.testing.assert_array_equal(result, table)


@both_reals
def test_plugins_may_give_and_get_indices_as_floats(run, real):
    x, window = np.array([[[[3, 9, 4, 1, 7, 8]]]], real), Window((1, 3), (1, 3), (0, 0), (1, 1))
    wild = np.array([[[[np.nan, np.inf, -np.inf, 1e20, 2.9, -0.9]]]], real)

    def build(x, wild):
        maxima, places = ops.max_pool(x, window, (1, 2))
        top = ops.top_k(x, 3, 2)
        return [
            ops.gather(x, wild, 3),
            top,
            ops.gather(x, top - 1, 3),
            places,
            ops.max_pool_grad(maxima, places + 0, window, (1, 6)),
        ]

    wanted = [3, 8, 3, 8, 4, 3], [1, 5], [3, 7], [1, 5], [0, 9, 0, 0, 0, 8]
    for result, numbers in zip(run(build, [x, wild], real=real), wanted, strict=True):
        np.testing.assert_array_equal(result, np.array([[[numbers]]], real), strict=True)


@pytest.mark.parametrize(
    ("op", "shapes", "dtypes"),
    [
        (opset.Gather(-1), [(2, 3), (2, 3)], ["float32", "int32"]),
        (opset.Gather(1), [(2, 3), (2,)], ["float32", "int32"]),
        (opset.Gather(1), [(2, 3), (2, 3)], ["float32", "int8"]),
        (opset.Scatter(2, 4), [(2, 3), (2, 3)], ["float32", "int32"]),
        (opset.Scatter(1, 4), [(2, 3), (2, 3)], ["int8", "int32"]),
        (opset.TopK(1, 4), [(2, 3)], ["float32"]),
        (opset.ArgMax(-1, True), [(2, 3)], ["float32"]),
        (opset.ArgMax(0, True), [(2, 3)], ["float16"]),
        (opset.Cast("uint32"), [(2,)], ["float32"]),
        (opset.MaxPool(Window((2, 2), (0, 1), (0, 0), (1, 1)), (1, 1)), [(1, 1, 2, 2)], ["float32"]),
        (opset.MaxPoolGrad(Window((1, 1), (1, 1), (0, 0), (1, 1)), (1, 1)), [(1, 1, 1, 1)] * 2, ["float32"] * 2),
    ],
)
def test_an_op_refuses_operands_that_its_kernels_would_misread(op, shapes, dtypes):
    with pytest.raises(InternalError, match="does not fit"):
        op.infer(shapes), op.infer_types(dtypes)
