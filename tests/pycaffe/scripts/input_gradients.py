"""Climb the gradient of a middle layer, as deep dream does, and draw saliency maps."""

import numpy as np
from common import show, trained_convnet, write
from google.protobuf import text_format

import caffe

model, weights = trained_convnet()
random = np.random.RandomState(5)
net = caffe.Net(model, weights, caffe.TEST)
net.forward(data=random.randn(2, 3, 12, 12))
show("without force_backward", net.backward(prob=np.eye(2, 5))["data"])

message = caffe.io.caffe_pb2.NetParameter()
with open(model) as file:
    text_format.Merge(file.read(), message)
message.force_backward = True
net = caffe.Net(write("forced.prototxt", message), weights, caffe.TEST)

source, target = net.blobs["data"], net.blobs["conv2"]
for size in (8, 15):
    source.reshape(1, 3, size, size)
    source.data[0] = random.randn(3, size, size)
    for _ in range(3):
        net.forward(end="conv2")
        target.diff[:] = target.data
        net.backward(start="conv2")
        source.data[:] += 0.1 * source.diff[0] / np.abs(source.diff).mean()
        show("dream", source.data)
show("gradients add up", net.params["conv1"][0].diff)

net = caffe.Net("forced.prototxt", weights, caffe.TEST)
net.forward(data=random.randn(2, 3, 12, 12))
show("saliency", net.backward(prob=np.eye(2, 5))["data"])
for name in ("conv1", "pool1", "sum", "fc1", "fc2"):
    show(name, net.blobs[name].diff)
net.clear_param_diffs()
net.backward(end="fc1")
net.blobs["flat"].diff[...] = np.maximum(net.blobs["flat"].diff, 0)
show("guided", net.backward(start="flat")["data"])
show("cleared first", net.params["fc1"][0].diff)
outputs, diffs = net.forward_backward_all(data=random.randn(3, 3, 12, 12), prob=random.rand(3, 5))
show("all outputs", outputs["prob"])
show("all diffs", diffs["data"])
