"""Python layers for the scripts."""

import json

import numpy as np

import caffe


class Points(caffe.Layer):
    """Batches of changing size, from a noisy plane."""

    def setup(self, bottom, top):
        self.random = np.random.RandomState(json.loads(self.param_str)["seed"] + self.phase)
        self.batches = 0

    def reshape(self, bottom, top):
        top[0].reshape(4 + self.batches % 3, 3)
        top[1].reshape(4 + self.batches % 3, 2)

    def forward(self, bottom, top):
        self.batches += 1
        top[0].data[...] = self.random.randn(*top[0].shape)
        top[1].data[...] = top[0].data[:, :2] - top[0].data[:, 2:]

    def backward(self, top, propagate_down, bottom):
        pass


class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[0] = 0.5
        self.calls = 0

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.calls += 1
        top[0].data[...] = self.blobs[0].data * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += np.sum(top[0].diff * bottom[0].data)
        bottom[0].diff[...] = self.blobs[0].data * top[0].diff


class SquaredError(caffe.Layer):
    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        self.error = bottom[0].data - bottom[1].data
        top[0].data[...] = np.sum(self.error**2) / bottom[0].num / 2

    def backward(self, top, propagate_down, bottom):
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.error / bottom[0].num


class Hook(caffe.Layer):
    """Subtracts a half, after whatever the script has put in `actions`."""

    actions = {}  # noqa: RUF012

    def setup(self, bottom, top):
        self.calls = 0
        if self.param_str:
            self.blobs.add_blob(2)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.act("forward", bottom, top)
        top[0].data[...] = bottom[0].data - 0.5

    def backward(self, top, propagate_down, bottom):
        self.act("backward", bottom, top)
        bottom[0].diff[...] = top[0].diff

    def act(self, name, bottom, top):
        self.calls += 1
        if name in self.actions:
            self.actions[name](self, bottom, top)
