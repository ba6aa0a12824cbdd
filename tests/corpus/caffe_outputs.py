"""Runs trained models in real Caffe's own Python. Each folder given holds a net, its weights and its inputs."""

import sys
from pathlib import Path

import numpy as np

import caffe

for folder in map(Path, sys.argv[1:]):
    net = caffe.Net(str(folder / "net.prototxt"), str(next(folder.glob("weights.*"))), caffe.TEST)
    feed = dict(np.load(folder / "inputs.npz"))
    if net.layers[0].type == "MemoryData":
        net.set_input_arrays(*feed.values())
        feed = {}
    np.savez(folder / "outputs.npz", **net.forward(**feed))
