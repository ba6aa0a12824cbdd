"""Train with a data layer, a learning layer and a loss that are all written in Python."""

from common import randomize, show, write

import caffe
from caffe import layers as L

n = caffe.NetSpec()
n.x, n.y = L.Python(module="own_layers", layer="Points", param_str='{"seed": 6}', ntop=2)
n.hidden = L.InnerProduct(n.x, num_output=5)
n.tanh = L.TanH(n.hidden)
n.gain = L.Python(n.tanh, module="own_layers", layer="Gain")
n.middle = L.InnerProduct(n.gain, num_output=4)
n.guess = L.InnerProduct(n.middle, num_output=2)
n.loss = L.Python(n.guess, n.y, module="own_layers", layer="SquaredError", loss_weight=2)
write("net.prototxt", n.to_proto())
write("solver.prototxt", 'net: "net.prototxt" base_lr: 0.05 momentum: 0.5 lr_policy: "fixed"')

solver = caffe.SGDSolver("solver.prototxt")
net = solver.net
randomize(net, 7)
print(list(net.blob_loss_weights.items()))
for steps in (1, 1, 10, 20):
    solver.step(steps)
    show("loss", net.blobs["loss"].data)
    show("gain", net.params["gain"][0].data)
    show("its update", net.params["gain"][0].diff)
for name, blob in net.blobs.items():
    show(name, blob.data)
    show(name + " diff", blob.diff)
net.params["gain"][0].data[...] = 3
show("on the same batch", net.forward(start="hidden")["loss"])
print(net.layers[0].batches, "batches", net.layers[3].calls, "calls", net.layers[3].type)

events = []
solver.add_callback(lambda: events.append("start"), lambda: show("raw gradient", net.params["guess"][0].diff))
net.before_forward(events.append)
net.after_backward(lambda index: events.append(-index))
solver.step(1)
print(events)
show("loss with callbacks", net.blobs["loss"].data)
