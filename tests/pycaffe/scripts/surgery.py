"""Edit filters in place, and turn a classifier into a fully convolutional net."""

import numpy as np
from common import randomize, show, write

import caffe
from caffe import layers as L


def design(convolutional):
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [1, 1, 8, 8]})
    n.conv = L.Convolution(n.data, kernel_size=3, num_output=4)
    n.relu = L.ReLU(n.conv, in_place=True)
    n.pool = L.Pooling(n.relu, kernel_size=2, stride=2)
    if convolutional:
        n.score_conv = L.Convolution(n.pool, kernel_size=3, num_output=3)
    else:
        n.score = L.InnerProduct(n.pool, num_output=3)
    return write("net.prototxt", n.to_proto())


random = np.random.RandomState(2)
net = caffe.Net(design(False), caffe.TEST)
randomize(net, 3)
picture, filters, response = net.blobs["data"].data, net.params["conv"][0].data, net.blobs["conv"].data
picture[...] = random.randn(8, 8)
net.forward()
show("response", response)
filters[0] = np.outer([1, 2, 1], [-1, 0, 1])
net.params["conv"][1].data[0] = 1
show("pool, from the old filters", net.blobs["pool"].data)
net.forward(end="conv")
show("edges, not yet rectified", response)
show("score", net.forward(start="relu")["score"])
net.save("dense.caffemodel")

full = caffe.Net(design(True), caffe.TEST, weights="dense.caffemodel")
full.params["score_conv"][0].data.flat = net.params["score"][0].data.flat
full.params["score_conv"][1].data[...] = net.params["score"][1].data
show("the same score", full.forward(data=picture)["score_conv"])
for size in [(20, 14), (9, 11), (25, 25)]:
    full.blobs["data"].reshape(1, 1, *size)
    full.reshape()
    print([tuple(blob.shape) for blob in full.blobs.values()])
    show("map", full.forward(data=random.randn(1, 1, *size))["score_conv"])

other = caffe.Net(design(False), caffe.TEST)
other.share_with(net)
show("shared", other.forward(data=picture)["score"])
filters *= -2
show("shared and edited", other.forward()["score"])
net.copy_from("dense.caffemodel")
show("restored", filters)
show("pool, from the edited filters", other.blobs["pool"].data)
