"""What a solver does with frozen params, and what recurrent state does when the number of streams changes."""

import numpy as np
from common import randomize, show, write

import caffe
from caffe import layers as L
from caffe.proto import caffe_pb2

random = np.random.RandomState(1)


def sequences(frozen=(), force=""):
    n = caffe.NetSpec()
    n.x, n.cont, n.y = L.Input(shape=[{"dim": [2, 3, 4]}, {"dim": [2, 3]}, {"dim": [2, 3, 2]}], ntop=3)

    def specs(name, count):
        return [{"lr_mult": 0 if name in frozen else 1}] * count

    n.embed = L.InnerProduct(n.x, num_output=4, axis=2, param=specs("embed", 2))
    n.lstm = L.LSTM(n.embed, n.cont, recurrent_param={"num_output": 3}, param=specs("lstm", 3))
    n.out = L.InnerProduct(n.lstm, num_output=2, axis=2, param=specs("out", 2))
    n.loss = L.EuclideanLoss(n.out, n.y)
    return write("net.prototxt", force + str(n.to_proto()))


def train(title, fields, **settings):
    sequences(**settings)
    solver = caffe.get_solver(
        write("solver.prototxt", f'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" snapshot_prefix: "s" {fields}')
    )
    net = solver.net
    randomize(net, 2)
    net.blobs["x"].data[...], net.blobs["y"].data[...] = random.randn(2, 3, 4), random.randn(2, 3, 2)
    solver.step(2)
    solver.snapshot()
    print(title)
    for name, blobs in net.params.items():
        show(name, blobs[0].data)
        show(name + " diff", blobs[0].diff)
    with open("s_iter_2.solverstate", "rb") as file:
        for blob in caffe_pb2.SolverState.FromString(file.read()).history:
            show("history", list(blob.data))


train("clipping counts a frozen LSTM", "clip_gradients: 0.1", frozen=["lstm"])
train("but no other frozen layer", "clip_gradients: 0.1", frozen=["out"])
train("decay feeds a frozen param's history", 'type: "Adam" momentum: 0.9 weight_decay: 0.1', frozen=["out", "lstm"])
train("unless the rate is in it", "momentum: 0.9 weight_decay: 0.1", frozen=["out"])

net = caffe.Net(sequences(), caffe.TEST)
randomize(net, 4)
for streams in (3, 3, 2, 1, 2, 3):
    for name in ("x", "cont", "y"):
        net.blobs[name].reshape(2, streams, *list(net.blobs[name].shape)[2:])
    net.blobs["x"].data[...], net.blobs["cont"].data[...] = random.randn(2, streams, 4), 1
    net.forward()
    show(f"{streams} streams", net.blobs["lstm"].data)
