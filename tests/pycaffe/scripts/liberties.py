"""Python layers that take every liberty that Caffe leaves them, in nets that train."""

from common import randomize, show, write
from own_layers import Hook

import caffe
from caffe import layers as L


def train(title, actions, place="middle", fields="", steps=(3, 1), hold=None):
    """`actions` are called by the layer "hook", with the net, before it goes forward or backward."""
    n = caffe.NetSpec()
    n.x, n.y = L.Input(shape=[{"dim": [4, 3]}, {"dim": [4, 2]}], ntop=2)
    n.first = L.InnerProduct(n.x, num_output=5)
    n.norm = L.BatchNorm(n.first)
    n.squashed = L.Sigmoid(n.norm)
    n.beside = L.InnerProduct(n.squashed, num_output=2)
    sizes = {"module": "own_layers", "layer": "Hook", "param_str": "weights" if "weights" in title else ""}
    n.hook = L.Python(n.x if place == "input" else n.squashed, **sizes)
    n.leaky = L.ReLU(n.hook, in_place=True, negative_slope=0.2)
    n.last = L.InnerProduct(n.leaky, num_output=2)
    n.both = L.Eltwise(n.last, n.beside)
    n.loss = L.EuclideanLoss(n.both, n.y)
    write("net.prototxt", n.to_proto())
    write("solver.prototxt", f'net: "net.prototxt" base_lr: 0.1 momentum: 0.5 lr_policy: "fixed" {fields}')
    solver = caffe.SGDSolver("solver.prototxt")
    net = solver.net
    randomize(net, 3)
    net.blobs["x"].data[...] = [[1, -2, 0.5], [0, 1, -1], [2, 0.3, 1], [-1, -1, 2]]
    net.blobs["y"].data[...] = [[1, 0], [0, 1], [1, 1], [-1, 0]]
    print(title)
    held = net.blobs[hold].data if hold else None
    Hook.actions = {
        name: lambda *blobs, action=action: action(net if held is None else held, *blobs)
        for name, action in actions.items()
    }
    for count in steps:
        solver.step(count)
        show("loss", net.blobs["loss"].data)
    for name, blobs in net.params.items():
        show(name, blobs[0].data)
    show("x", net.blobs["x"].data)
    show("squashed", net.blobs["squashed"].data)
    print(net.layers[list(net._layer_names).index("hook")].calls, "calls")
    Hook.actions = {}


def scale(array, factor):
    array *= factor


def put(array, value):
    array[...] = value


train("nothing", {})
train("an earlier blob", {"forward": lambda net, *_: show("first", net.blobs["first"].data)})
train("a later blob", {"forward": lambda net, *_: show("last", net.blobs["last"].data)})
train("a view that it holds", {"forward": lambda first, *_: show("first", first)}, hold="first")
train("a diff", {"backward": lambda net, *_: show("last", net.blobs["last"].diff)})
train("a gradient", {"backward": lambda net, *_: show("last", net.params["last"][0].diff)})
train("edits a gradient", {"backward": lambda net, *_: scale(net.params["last"][0].diff, -0.5)})
train(
    "edits a gradient, twice", {"backward": lambda net, *_: scale(net.params["last"][0].diff, 3)}, fields="iter_size: 2"
)
train("edits a later param", {"forward": lambda net, *_: scale(net.params["last"][0].data, 0.9)})
train("edits the target", {"forward": lambda net, *_: scale(net.blobs["y"].data, 0.8)})
train("edits its bottom", {"forward": lambda net, layer, bottom, top: scale(bottom[0].data, 0.7)})
train("edits its bottom late", {"backward": lambda net, layer, bottom, top: scale(bottom[0].data, 0.7)})
train(
    "edits its bottom late, and looks",
    {"backward": lambda net, layer, bottom, top: (scale(bottom[0].data, 0.7), show("first", net.blobs["first"].data))},
)
train("edits the input", {"forward": lambda net, layer, bottom, top: scale(bottom[0].data, 0.7)}, place="input")
train("reads its top", {"backward": lambda net, layer, bottom, top: show("top", top[0].data)})
train("sets its weights' diff", {"backward": lambda net, layer, *_: put(layer.blobs[0].diff, 2)}, fields="iter_size: 2")
train("sets its weights' diff early", {"forward": lambda net, layer, *_: put(layer.blobs[0].diff, 2)})
train("edits its weights", {"forward": lambda net, layer, *_: scale(layer.blobs[0].data, 2)})
