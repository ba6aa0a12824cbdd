"""Do to a solver's nets, in a random order, all that a script can. Every read must show what it would in Caffe."""

import numpy as np
from common import convnet, randomize, show, write

import caffe

message = convnet(batch=4, train=True)
message.force_backward = True
del message.layer[-1]
message.layer[-1].propagate_down.extend([True, False])
write("net.prototxt", message)
SETTINGS = 'net: "net.prototxt" base_lr: 0.002 momentum: 0.5 lr_policy: "fixed" test_iter: 1 test_interval: 3'
BLOBS = ["data", "conv1", "pool1", "conv2", "sum", "flat", "fc1", "fc2"]
PARAMS = ["conv1", "scale1", "conv2", "fc1"]
# Where no layer's backward pass reads what a pass that starts or ends there leaves out of date.
STARTS, ENDS = ["conv2", "fc1"], ["conv1", "pool1", "fc1"]

for seed in range(6):
    random = np.random.RandomState(seed)
    solver = caffe.SGDSolver(write("solver.prototxt", SETTINGS))
    nets = [solver.net, solver.test_nets[0]]
    randomize(solver.net, seed)
    for net in nets:
        net.blobs["data"].data[...] = random.randn(4, 3, 12, 12)
    solver.step(1)
    held = []
    for _ in range(45):
        net, action = nets[random.randint(2)], random.randint(14)
        blob, param = net.blobs[random.choice(BLOBS)], net.params[random.choice(PARAMS)][0]
        if action == 0:
            net.forward()
        elif action == 1:
            net.forward(start=str(random.choice(STARTS)))
        elif action == 2:
            net.forward(end=str(random.choice(ENDS)))
        elif action == 3:
            net.forward()
            net.backward()
        elif action in (4, 5):
            solver.step(action - 3)
        elif action == 6:
            blob.data[0] *= 0.5
        elif action == 7:
            param.data[0] *= 0.9
        elif action == 8:
            held = [*held[-1:], [blob.data, blob.diff, param.data, solver.net.params["fc2"][0].diff][random.randint(4)]]
        elif action == 9 and held:
            held[0][...] *= 0.8
        elif action == 10:
            show("data", blob.data)
        elif action == 11:
            show("diff", blob.diff)
        elif action == 12:
            show("param diff", solver.net.params[random.choice(PARAMS)][0].diff)
        elif held:
            show("held", held.pop(0))
    show("statistics", solver.net.params["norm1"][0].data)
    show("weights", solver.net.params["conv1"][0].data)
