"""Recipes for a case's bottoms and params. They draw from NumPy's legacy generator, whose stream is frozen."""

import dataclasses
import math
import zlib
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Data:
    shape: tuple[int, ...]
    # (RandomState, shape) -> numbers. It also gets other shapes, when the net is reshaped.
    draw: Callable
    # False for labels, indices and flags: their gradient is not looked at.
    differentiable: bool = True

    def array(self, seed: str, shape=None):
        """Rounded to float32, so that float64 engines start from the numbers that Caffe did."""
        shape = self.shape if shape is None else shape
        random = np.random.RandomState(zlib.crc32(seed.encode()))
        return np.array(self.draw(random, shape), np.float32).reshape(shape)


def normal(*shape, mean=0.0, scale=1.0):
    return Data(shape, lambda random, shape: random.normal(mean, scale, shape))


def uniform(*shape, low=0.0, high=1.0):
    return Data(shape, lambda random, shape: random.uniform(low, high, shape))


def positive(*shape):
    return uniform(*shape, low=0.5, high=2.0)


def distinct(*shape):
    """Evenly spread over (-2, 2) and shuffled, so that no two tie and none is 0."""

    def draw(random, shape):
        count = math.prod(shape)
        return (random.permutation(count) + 0.25) * 4 / count - 2

    return Data(shape, draw)


def labels(*shape, classes):
    """Whole numbers from 0 to `classes - 1`."""
    return fixed(Data(shape, lambda random, shape: random.randint(0, classes, shape)))


def literal(numbers, *shape):
    """These numbers, in their own shape or repeated to fill `shape`."""
    return Data(shape or np.shape(numbers), lambda random, shape: np.resize(numbers, shape))


def fixed(data):
    """The same, but not differentiable."""
    return dataclasses.replace(data, differentiable=False)
