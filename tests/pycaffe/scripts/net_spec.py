"""Write nets in Python, and feed one from memory."""

import numpy as np
from common import randomize, show, write

import caffe
from caffe import layers as L
from caffe import params as P
from caffe.coord_map import crop
from caffe.proto import caffe_pb2

n = caffe.NetSpec()
n.data, n.label = L.MemoryData(batch_size=2, channels=1, height=8, width=8, ntop=2)
rates = [{"lr_mult": 1, "decay_mult": 1}, {"lr_mult": 2}]
n.conv = L.Convolution(n.data, kernel_size=3, pad=4, num_output=3, param=rates, weight_filler={"type": "xavier"})
pooled = L.Pooling(L.ReLU(n.conv, in_place=True), pool=P.Pooling.AVE, kernel_size=2, stride=2)
n["up/2"] = L.Deconvolution(pooled, convolution_param={"kernel_size": 4, "stride": 2, "num_output": 1})
n.cropped = crop(n["up/2"], n.data)
n.product = L.Eltwise(n.cropped, n.data, operation=P.Eltwise.PROD)
n.quiet = L.Silence(n.label, ntop=0)
print(n.to_proto())
print(caffe.to_proto(L.Softmax(L.DummyData(shape=[{"dim": [1, 2]}], include={"phase": caffe_pb2.TEST}))))

net = caffe.Net(write("net.prototxt", n.to_proto()), caffe.TEST)
randomize(net, 8)
images = np.random.RandomState(9).randn(4, 1, 8, 8).astype(np.float32)
net.set_input_arrays(images, np.arange(4, dtype=np.float32))
for _ in range(3):
    show("product", net.forward()["product"])
    show("label", net.blobs["label"].data)

print(caffe_pb2.Phase.Name(caffe.TRAIN), caffe_pb2.SolverParameter.GPU)
blob = caffe.io.array_to_blobproto(images[0], -images[0])
show("diff", caffe.io.blobproto_to_array(caffe_pb2.BlobProto.FromString(blob.SerializeToString()), return_diff=True))
for array in (images[1], np.arange(6, dtype=np.uint8).reshape(1, 2, 3)):
    datum = caffe.io.array_to_datum(array, 7)
    print(datum.label, caffe.io.datum_to_array(datum).dtype)
    show("datum", caffe.io.datum_to_array(datum))
