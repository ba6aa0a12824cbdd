"""Give a trained net a new last layer, and watch it learn."""

import numpy as np
from common import convnet, show, trained_convnet, write

import caffe

_, weights = trained_convnet()
write("train.prototxt", convnet(batch=8, classes=3, last="fc_new", train=True))
SETTINGS = """net: "train.prototxt" base_lr: 0.02 momentum: 0.9 weight_decay: 0.01 lr_policy: "step" gamma: 0.5
    stepsize: 4 max_iter: 14 test_iter: 2 test_interval: 5 test_initialization: false snapshot_prefix: "tuned" """

for extra in ['type: "SGD"', 'type: "Adam" delta: 0.01', 'type: "Nesterov" iter_size: 2 clip_gradients: 1']:
    random = np.random.RandomState(4)
    solver = caffe.get_solver(write("solver.prototxt", SETTINGS + extra))
    net, test_net = solver.net, solver.test_nets[0]
    net.copy_from(weights)
    net.params["fc_new"][0].data[...] = 0.3 * random.randn(3, 8)
    for each in (net, test_net):
        each.blobs["data"].data[...] = random.randn(8, 3, 12, 12)
        each.blobs["label"].data[...] = random.randint(3, size=8)
    show("not shared yet", test_net.params["fc_new"][0].data)
    for _ in range(3):
        solver.step(1)
        show(f"loss {solver.iter}", net.blobs["loss"].data)
    net.params["conv2"][0].data[0] = 0
    net.blobs["data"].data[0] *= 2
    show("activations before the update", net.blobs["fc1"].data)
    show("their gradient", net.blobs["conv2"].diff)
    show("the update", net.params["conv1"][0].diff)
    solver.step(4)
    for name in ("loss", "accuracy", "sum"):
        show("test " + name, test_net.blobs[name].data)
    update, gradient = net.params["fc1"][0].diff, net.blobs["pool1"].diff
    solver.step(2)
    show("a view of the update", update)
    show("a view of a gradient", gradient)
    del update, gradient
    solver.snapshot()
    solver.step(1)
    solver.restore("tuned_iter_9.solverstate")
    solver.solve()
    print("stopped at", solver.iter)
    for name, blobs in net.params.items():
        show(name, blobs[0].data)
