"""Shared by the scripts, which run unchanged under real Caffe's Python 3.8."""

import numpy as np

import caffe
from caffe import layers as L
from caffe import params as P


def write(path, text):
    with open(path, "w") as file:
        file.write(str(text))
    return path


def show(title, array):
    """The shape, and sums that change if any element does or moves."""
    flat = np.asarray(array, np.float64).reshape(-1)
    wave = np.cos(np.arange(flat.size))
    print(title, list(np.shape(array)), f"{np.abs(flat).sum():.6g} {np.abs(flat).dot(1 + wave):.6g} {flat.sum():.6g}")


def randomize(net, seed):
    """The two programs' fillers draw different numbers."""
    random = np.random.RandomState(seed)
    for name, blobs in net.params.items():
        for blob in blobs:
            numbers = random.randn(*blob.data.shape) / np.sqrt(blob.count / blob.num if len(blob.shape) > 1 else 9)
            blob.data[...] = 0.5 + abs(numbers) if name.startswith("norm") else numbers


def convnet(batch=2, classes=5, last="fc2", train=False):
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [batch, 3, 12, 12]})
    if train:
        n.label = L.Input(shape={"dim": [batch]})
    n.conv1 = L.Convolution(n.data, kernel_size=3, num_output=6, pad=1, bias_term=False)
    n.norm1 = L.BatchNorm(n.conv1, in_place=True)
    n.scale1 = L.Scale(n.norm1, bias_term=True, in_place=True)
    n.relu1 = L.ReLU(n.scale1, in_place=True)
    n.pool1 = L.Pooling(n.relu1, kernel_size=2, stride=2, pool=P.Pooling.MAX)
    n.conv2 = L.Convolution(n.pool1, kernel_size=3, num_output=6, pad=1)
    n.sum = L.Eltwise(n.conv2, n.pool1)
    n.flat = L.Flatten(n.sum)
    n.fc1 = L.InnerProduct(n.flat, num_output=8)
    n.relu2 = L.ReLU(n.fc1, in_place=True, negative_slope=0.1)
    n[last] = L.InnerProduct(n.relu2, num_output=classes)
    if train:
        n.loss = L.SoftmaxWithLoss(n[last], n.label)
        n.accuracy = L.Accuracy(n[last], n.label, include={"phase": caffe.TEST})
    else:
        n.prob = L.Softmax(n[last])
    return n.to_proto()


def trained_convnet():
    net = caffe.Net(write("deploy.prototxt", convnet()), caffe.TEST)
    randomize(net, 0)
    net.save("trained.caffemodel")
    return "deploy.prototxt", "trained.caffemodel"
