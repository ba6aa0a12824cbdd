"""Prepare a picture, classify it, and look inside the net."""

import numpy as np
from common import show, trained_convnet

import caffe

caffe.set_mode_cpu()
model, weights = trained_convnet()
net = caffe.Net(model, weights, caffe.TEST)
random = np.random.RandomState(1)
pictures = [random.rand(*size, 3).astype(np.float32) for size in [(31, 45), (9, 7), (12, 30)]]
mean = np.array([0.9, 1.1, 1.3])

transformer = caffe.io.Transformer({"data": net.blobs["data"].data.shape})
transformer.set_transpose("data", (2, 0, 1))
transformer.set_mean("data", mean)
transformer.set_raw_scale("data", 2.5)
transformer.set_input_scale("data", 1.5)
transformer.set_channel_swap("data", (2, 1, 0))

net.blobs["data"].reshape(3, 3, 12, 12)
net.blobs["data"].data[...] = [transformer.preprocess("data", picture) for picture in pictures]
print("before the pass", list(net.blobs["prob"].shape))
output = net.forward()
print("classes", output["prob"].argmax(1).tolist(), net.inputs, net.outputs)
for name, blob in net.blobs.items():
    show(name, blob.data)
for name, layer in zip(net._layer_names, net.layers):  # noqa: B905
    print(name, layer.type, net.bottom_names[name], net.top_names[name], [blob.data.shape for blob in layer.blobs])
show("picture again", transformer.deprocess("data", net.blobs["data"].data[0]))
show("many", net.forward_all(data=random.rand(7, 3, 12, 12), blobs=["fc1"])["fc1"])
show("the first result, overwritten", output["prob"])

for channels in (1, 3, 4):
    for order in (0, 1, 3):
        show("resized", caffe.io.resize_image(random.rand(11, 20, channels).astype(np.float32), (17, 9), order))

classifier = caffe.Classifier(model, weights, image_dims=(15, 17), mean=mean, raw_scale=2.5, channel_swap=(2, 1, 0))
show("ten crops", caffe.io.oversample(pictures[:1], (12, 14)))
show("centre", classifier.predict(pictures, oversample=False))
