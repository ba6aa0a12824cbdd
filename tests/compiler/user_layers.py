"""Python layers as users write them."""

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
