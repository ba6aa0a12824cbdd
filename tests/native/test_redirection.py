"""Kernels read large inputs, and write large outputs, where the caller has them."""

import numpy as np
import pytest

from tests.compiler.nets import build, given, layer, normal

SHAPE = 2, 3, 80, 80
# In the arena, the first result would take over the input's memory.
NET = given("x", *SHAPE) + layer("relu", "ReLU", "x") + layer("both", "Concat", "relu relu")


def expected(x):
    return np.tile(np.maximum(x, 0), (1, 2, 1, 1))


def misaligned(x):
    array = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    array[...] = x
    return array


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, misaligned, read_only, lambda x: x[..., ::-1]])
def test_each_run_has_its_own_arrays(form):
    net, inputs = build(NET), [form(normal(*SHAPE, seed=seed)) for seed in range(3)]
    before = [x.copy() for x in inputs]
    results = [net.forward({"x": x}).blobs["both"] for x in inputs]
    for x, original, result in zip(inputs, before, results, strict=True):
        np.testing.assert_array_equal(x, original)
        np.testing.assert_array_equal(result, expected(original))


def test_the_arena_is_not_touched():
    net, x = build(given("x", *SHAPE) + layer("relu", "ReLU", "x")), normal(*SHAPE)
    np.testing.assert_array_equal(net.forward({"x": x}).blobs["relu"], np.maximum(x, 0))
    assert not net.executor._arena.bytes.any()


@pytest.mark.parametrize("shared", ["x", "relu"])
def test_blobs_that_share_a_storage_are_copied(shared):
    text = given("x", *SHAPE) + layer("relu", "ReLU", "x") + layer("split", "Split", shared, "a b")
    x = normal(*SHAPE)
    blobs = build(text).forward({"x": x}, observe=["a", "b", "relu"]).blobs
    for name in "ab":
        np.testing.assert_array_equal(blobs[name], x if shared == "x" else np.maximum(x, 0))
    assert not np.shares_memory(blobs["a"], blobs["b"])


def test_timing_kernel_by_kernel_uses_the_same_arrays():
    net = build(NET)
    net.forward({"x": normal(*SHAPE)})
    net.executor.timings, x = {}, normal(*SHAPE, seed=1)
    np.testing.assert_array_equal(net.forward({"x": x}).blobs["both"], expected(x))
