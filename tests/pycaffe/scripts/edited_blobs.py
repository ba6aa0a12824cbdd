"""Change a blob between the forward and the backward pass, for each kind of layer."""

import numpy as np
from common import randomize, show, write

import caffe
from caffe import layers as L


class Cube(caffe.Layer):
    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data ** 3

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * (bottom[0].data + top[0].data)


class Doubler(Cube):
    def forward(self, bottom, top):
        bottom[0].data[...] *= 2
        top[0].data[...] = bottom[0].data + 1


def overwrite_a_bottom():
    n = caffe.NetSpec()
    n.x = L.Input(shape={"dim": [2, 3]})
    n.a = L.TanH(n.x)
    n.before = L.Exp(n.a)
    n.b = L.Python(n.a, module="edited_blobs", layer="Doubler")
    n.after = L.Exp(n.a)
    net = caffe.Net(write("net.prototxt", n.to_proto()), caffe.TEST)
    net.forward(x=np.eye(2, 3))
    for name in ("a", "before", "b", "after"):
        show(f"overwritten, {name}", net.blobs[name].data)


LAYERS = {
    "conv": lambda n: L.Convolution(n.a, kernel_size=2, num_output=2),
    "deconv": lambda n: L.Deconvolution(n.a, convolution_param={"kernel_size": 2, "num_output": 2}),
    "dense": lambda n: L.InnerProduct(n.a, num_output=2),
    "relu": lambda n: L.ReLU(n.a),
    "relu in place": lambda n: L.ReLU(n.a, in_place=True, negative_slope=0.1),
    "prelu": lambda n: L.PReLU(n.a),
    "prelu in place": lambda n: L.PReLU(n.a, in_place=True),
    "elu": lambda n: L.ELU(n.a),
    "elu in place": lambda n: L.ELU(n.a, in_place=True),
    "sigmoid": lambda n: L.Sigmoid(n.a),
    "tanh in place": lambda n: L.TanH(n.a, in_place=True),
    "exp": lambda n: L.Exp(n.a),
    "abs": lambda n: L.AbsVal(n.a),
    "bnll": lambda n: L.BNLL(n.a),
    "log": lambda n: L.Log(n.a, shift=9),
    "square": lambda n: L.Power(n.a, power=2),
    "softmax": lambda n: L.Softmax(n.a),
    "scale": lambda n: L.Scale(n.a),
    "norm": lambda n: L.BatchNorm(n.a, use_global_stats=False),
    "mvn": lambda n: L.MVN(n.a),
    "pool": lambda n: L.Pooling(n.a, kernel_size=2),
    "product": lambda n: L.Eltwise(n.a, n.x, operation=0),
    "max": lambda n: L.Eltwise(n.a, n.x, operation=2),
    "squares": lambda n: L.Reduction(n.a, operation=3, axis=1),
    "distance": lambda n: L.EuclideanLoss(n.a, n.x),
    "softmax loss": lambda n: L.SoftmaxWithLoss(n.a, n.label),
    "python": lambda n: L.Python(n.a, module="edited_blobs", layer="Cube"),
}


def try_edits(title, layer):
    n = caffe.NetSpec()
    n.x, n.label = L.Input(shape=[{"dim": [2, 3, 3, 3]}, {"dim": [2, 1, 3, 3]}], ntop=2)
    n.a = L.Bias(n.x)
    n.b = layer(n)
    net = caffe.Net(write("net.prototxt", f"force_backward: true\n{n.to_proto()}"), caffe.TEST)
    randomize(net, 0)
    random = np.random.RandomState(1)
    top = net.blobs[net.top_names["b"][0]]
    for edit in ("bottom", "top", "partial pass", "none"):
        net.blobs["x"].data[...] = random.randn(2, 3, 3, 3)
        net.forward()
        if edit == "partial pass":
            net.blobs["x"].data[...] = random.randn(2, 3, 3, 3)
            net.forward(end="a")
        elif edit != "none":
            blob = top if edit == "top" else net.blobs["a"]
            blob.data[...] = random.randn(*blob.shape)
            net.blobs["label"].data[...] = random.randint(3, size=(2, 1, 3, 3))
        top.diff[...] = random.randn(*top.shape)
        net.clear_param_diffs()
        net.backward()
        diffs = [net.blobs["x"].diff, *(blob.diff for blob in net.layer_dict["b"].blobs)]
        show(f"{title}, {edit}", np.concatenate([diff.ravel() for diff in diffs]))


if __name__ != "edited_blobs":
    overwrite_a_bottom()
    for item in LAYERS.items():
        try_edits(*item)
