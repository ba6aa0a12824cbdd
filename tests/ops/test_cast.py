"""Cast between every two types, against exact arithmetic on fractions."""

import functools
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from caffec.compiler.optimisation.simplify import simplify
from caffec.compiler.passes import Job
from caffec.export.onnx import export_onnx
from caffec.export.onnx.check import Session
from caffec.ir import ops, opset
from caffec.ir.graph import Graph, Kind, Port
from caffec.ir.options import Options
from caffec.ir.types import is_lossless
from caffec.layers import Expansion, layer
from tests.compiler import nets
from tests.export.engines import OpenCVSession, beyond_tensorrt

# Bits of precision, and the greatest exponent.
FORMATS = {"float64": (53, 1023), "float32": (24, 127), "bfloat16": (8, 127), "float16": (11, 15)}
TYPES = [*FORMATS, "int8", "uint8", "int32", "int64"]


def exactly(number, dtype):
    if dtype not in FORMATS:
        return int(min(max(number, np.iinfo(dtype).min), np.iinfo(dtype).max)) if number == number else 0
    if number == 0 or not math.isfinite(number):
        return float(number)
    (precision, top), magnitude = FORMATS[dtype], abs(Fraction(number))
    exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent, 1 - top) + 1 - precision)
    rounded = round(magnitude / unit) * unit
    return math.copysign(math.inf if rounded >= 2 ** (top + 1) else rounded, number)


@functools.cache
def samples(dtype):
    """The ends of every type's range, and every type's ties with their nearest neighbours."""
    numbers = [0, 0.3, 0.5, 0.99, 1.5, 127, 127.5, 129, 255, 255.9, 2**31 - 1, 2**63 - 1, 1e300, math.inf]
    for exponent in (-140, -134, -133, -127, -126, -25, -24, -20, -15, -14, 0, 7, 8, 15, 16, 30, 31, 55, 62, 63, 127):
        ties = [1, 1.5, *(1 + Fraction(odd, 2**bits) for bits in (8, 11, 24) for odd in (1, 3, 2**bits - 1))]
        nudges = [0, *(Fraction(sign, 2**bits) for bits in (23, 30, 52, 55) for sign in (1, -1))]
        numbers += [(Fraction(tie) + nudge) * Fraction(2) ** exponent for tie in ties for nudge in nudges]
    distinct = {exactly(sign * number, dtype) for number in numbers for sign in (1, -1)}
    return sorted(distinct) + ([-0.0, math.nan] if dtype in FORMATS else [])


def stored(numbers, dtype):
    if dtype == "bfloat16":
        return (np.float32(numbers).view(np.uint32) >> 16).astype(np.uint16)
    return np.array(numbers, dtype)


@functools.cache
def expected(source, target):
    return stored([exactly(number, target) for number in samples(source)], target)


def assert_same(actual, wanted, what):
    if wanted.dtype == np.uint16:
        actual, wanted = ((each.astype(np.uint32) << 16).view(np.float32) for each in (actual, wanted))
    np.testing.assert_array_equal(actual, wanted, what, strict=True)
    np.testing.assert_array_equal(np.signbit(actual[wanted == 0]), np.signbit(wanted[wanted == 0]), what)


def casts(x):
    return [ops.emit(opset.Cast(target), x) for target in TYPES]


def test_between_all_types(run):
    arrays = [stored(samples(source), source) for source in TYPES]
    results = run(lambda *values: [y for x in values for y in casts(x)], arrays, TYPES)
    for (source, target), result in zip(itertools.product(TYPES, TYPES), results, strict=True):
        assert_same(result, expected(source, target), f"{source} to {target}")


@pytest.mark.parametrize("real", ["float32", "float64"])
@pytest.mark.parametrize(("source", "target"), [("uint8", "float64"), ("int64", "float16"), ("int32", "int32")])
def test_of_views(run, source, target, real):
    x = np.random.default_rng(0).integers(0, 200, (3, 150, 131)).astype(source)

    def build(x):
        column = ops.reshape(ops.narrow(ops.narrow(x, 0, 1, 1), 2, 5, 1), (150,))
        scalar = ops.reshape(ops.narrow(column, 0, 2, 1), ())
        views = ops.transpose(x, (2, 0, 1)), ops.narrow(x, 2, 1, 43, 3), ops.broadcast(column, (150, 37), [0]), scalar
        return [ops.emit(opset.Cast(target), view) for view in views]

    wanted = x.transpose(2, 0, 1), x[:, :, 1:130:3], np.tile(x[1, :, 5:6], 37), x[1, 2, 5]
    for result, view in zip(run(build, [x], real=real), wanted, strict=True):
        np.testing.assert_array_equal(result, np.asarray(view, target), strict=True)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(TYPES, TYPES)))
def test_only_a_lossless_round_trip_is_removed(source, target):
    keeps_all = all(exactly(number, target) == number or number != number for number in samples(source))
    assert is_lossless(source, target) == keeps_all
    graph = Graph("float32")
    x = graph.input(Port(Kind.BLOB, "x"), (3,), source)
    graph.outputs[Port(Kind.BLOB, "y")] = ops.emit(opset.Cast(source), ops.emit(opset.Cast(target), x))
    simplify.run(graph, Job(None, None, None, Options(), None))
    assert len(graph.nodes) == (0 if keeps_all else 2)


@layer("CastsToAllTypes", tops=len(TYPES))
def casts_to_all_types(site, x):
    return Expansion([ops.cast(y, x.dtype) for y in casts(x)])


@pytest.mark.parametrize("engine", ["onnxruntime", "opencv"])
def test_in_onnx(engine, request):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    # OpenCV flushes subnormal numbers to zero.
    numbers = [each for each in samples("float32") if engine != "opencv" or not 0 < abs(each) < 2**-126]
    x = np.float32([numbers])
    net = nets.build(nets.given("x", *x.shape) + nets.layer("y", "CastsToAllTypes", "x", " ".join(TYPES)))
    model = export_onnx(net).model()
    assert not beyond_tensorrt(model)
    session = Session(model) if engine == "onnxruntime" else OpenCVSession(request.getfixturevalue("cv2"), model)
    results = session.run({"x": x})
    for target in TYPES:
        wanted = np.float32([[exactly(number, target) for number in numbers]])
        np.testing.assert_array_equal(results[target], wanted, target)
