"""A two-stage detector in miniature: each image has a new size, and Python layers choose a few or many regions."""

import sys

import numpy as np
from common import randomize, show, write

import caffe
from caffe import layers as L
from caffe import params as P

STRIDE, SIDE, CLASSES = 4, 3, 3


class Silent(caffe.Layer):
    def reshape(self, bottom, top):
        pass

    def backward(self, top, propagate_down, bottom):
        pass


class Pictures(Silent):
    """Noise with a few bright squares, and for each square its row, column and channel."""

    def setup(self, bottom, top):
        self.random, self.size = np.random.RandomState(0), int(self.param_str)
        top[0].reshape(1, 3, self.size, self.size)
        top[1].reshape(1, 3)

    def forward(self, bottom, top):
        height, width = self.random.randint(self.size, 2 * self.size, 2)
        image = self.random.randn(1, 3, height, width) * 0.3
        squares = self.random.randint(0, [height - 12, width - 12, CLASSES], (self.random.randint(1, 5), 3))
        for row, column, channel in squares:
            image[0, channel, row : row + 12, column : column + 12] += 1
        for index, array in enumerate((image, squares)):
            top[index].reshape(*array.shape)
            top[index].data[...] = array


class AnchorTargets(Silent):
    def setup(self, bottom, top):
        top[0].reshape(1, 1, bottom[0].height, bottom[0].width)

    def forward(self, bottom, top):
        top[0].reshape(1, 1, bottom[0].height, bottom[0].width)
        top[0].data[...] = 0
        for row, column, _ in bottom[1].data.astype(int) // STRIDE:
            top[0].data[0, 0, row : row + SIDE, column : column + SIDE] = 1


class Proposals(Silent):
    """The true squares, and as background the best cell of each band of rows."""

    def setup(self, bottom, top):
        top[0].reshape(1, 2)
        top[1].reshape(1)

    def forward(self, bottom, top):
        scores, squares = bottom[0].data[0, 1, :-SIDE, :-SIDE], bottom[1].data.astype(int)
        best = [(row, scores[row].argmax()) for row in range(0, len(scores), 4)]
        top[0].reshape(len(squares) + len(best), 2)
        top[1].reshape(len(squares) + len(best))
        top[0].data[...] = np.vstack([squares[:, :2] // STRIDE, best])
        top[1].data[...] = list(squares[:, 2] + 1) + [0] * len(best)


class Crops(caffe.Layer):
    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(bottom[1].num, bottom[0].channels, SIDE, SIDE)

    def windows(self, bottom):
        return [np.s_[0, :, row : row + SIDE, column : column + SIDE] for row, column in bottom[1].data.astype(int)]

    def forward(self, bottom, top):
        top[0].data[...] = [bottom[0].data[window] for window in self.windows(bottom)]

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 0
        for window, diff in zip(self.windows(bottom), top[0].diff):  # noqa: B905
            bottom[0].diff[window] += diff


def make_solver(size, channels):
    sys.modules["detector_layers"] = type(sys)("detector_layers")
    vars(sys.modules["detector_layers"]).update(globals())

    def python(kind, *bottoms, **fields):
        return L.Python(*bottoms, module="detector_layers", layer=kind, **fields)

    def loss(scores, labels):
        return L.SoftmaxWithLoss(scores, labels, propagate_down=[True, False])

    def block(x, outputs):
        return L.ReLU(L.Convolution(x, kernel_size=3, pad=1, num_output=outputs), in_place=True)

    n = caffe.NetSpec()
    n.image, n.squares = python("Pictures", param_str=str(size), ntop=2)
    n.pool1 = L.Pooling(block(n.image, channels), kernel_size=2, stride=2, pool=P.Pooling.MAX)
    n.pool2 = L.Pooling(block(n.pool1, 2 * channels), kernel_size=2, stride=2, pool=P.Pooling.MAX)
    n.features = block(n.pool2, 2 * channels)
    n.objectness = L.Convolution(block(n.features, 2 * channels), kernel_size=1, num_output=2)
    n.targets = python("AnchorTargets", n.objectness, n.squares)
    n.first_loss = loss(n.objectness, n.targets)
    n.regions, n.labels = python("Proposals", L.Softmax(n.objectness), n.squares, ntop=2)
    n.crops = python("Crops", n.features, n.regions)
    n.hidden = L.ReLU(L.InnerProduct(n.crops, num_output=2 * channels), in_place=True)
    n.second_loss = loss(L.InnerProduct(n.hidden, num_output=CLASSES + 1), n.labels)
    write("net.prototxt", n.to_proto())
    fields = 'net: "net.prototxt" base_lr: 0.01 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed"'
    solver = caffe.SGDSolver(write("solver.prototxt", fields))
    randomize(solver.net, 5)
    return solver


if __name__ != "detector":
    solver = make_solver(size=40, channels=8)
    for _ in range(20):
        solver.step(1)
        print("regions", solver.net.blobs["regions"].num, "in", list(solver.net.blobs["image"].shape))
        for name in solver.net.outputs:
            show(name, solver.net.blobs[name].data)
