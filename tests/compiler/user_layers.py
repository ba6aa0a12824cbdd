"""Python layers as users write them."""

from collections import Counter
from typing import ClassVar

import numpy as np


class Gain:
    """Multiplies by a learned number for each channel."""

    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels)
        self.blobs[0].data[...] = float(self.param_str)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        self.x = bottom[0].data.copy()
        top[0].data[...] = self.x * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * self.x).sum(0)
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class SquaredError:
    def __init__(self, param):
        self.name = param.name

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        self.error = bottom[0].data - bottom[1].data
        top[0].data[...] = np.sum(self.error**2) / bottom[0].num / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff[0] * self.error / bottom[0].num


class Growing:
    """Gives a row more on each pass, and counts the passes in its blob."""

    def setup(self, bottom, top):
        self.blobs.add_blob()
        top[0].reshape(1, 2)

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        self.blobs[0].data[...] += 1
        top[0].reshape(int(self.blobs[0].data), 2)
        top[0].data[...] = self.phase


class Failing(Growing):
    def forward(self, bottom, top):
        raise KeyError("the user's own")


class Unfinished:
    pass


class Through:
    """Passes its bottom on, and counts its calls. `trouble` may name a method that is to fail at a given call."""

    calls: ClassVar[Counter] = Counter()
    trouble: ClassVar[dict] = {}

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        self._count("forward")
        top[0].data[...] = bottom[0].data

    def backward(self, top, propagate_down, bottom):
        self._count("backward")
        bottom[0].diff[...] = top[0].diff

    def _count(self, method):
        self.calls[method] += 1
        if error := self.trouble.get((method, self.calls[method])):
            raise error


class Noise:
    """A data layer that cannot go back: each batch is new."""

    def setup(self, bottom, top):
        self.random = np.random.default_rng(0)
        top[0].reshape(4, 5)

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        top[0].data[...] = self.random.normal(size=(4, 5))


class Positive:
    """Keeps the rows in which the second bottom starts with a positive number. Only `forward` tells how many."""

    def setup(self, bottom, top):
        for index in range(2):
            top[index].reshape(*bottom[index].data.shape)

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        self.rows = bottom[1].data[:, 0] > 0
        for index in range(2):
            top[index].reshape(int(self.rows.sum()), bottom[index].channels)
            top[index].data[...] = bottom[index].data[self.rows]

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 0
        bottom[0].diff[self.rows] = top[0].diff


class Scratching(Through):
    """From its second pass on, it uses its bottom as scratch space going backward."""

    def backward(self, top, propagate_down, bottom):
        super().backward(top, propagate_down, bottom)
        if self.calls["backward"] > 1:
            bottom[0].data[...] = 0.5
