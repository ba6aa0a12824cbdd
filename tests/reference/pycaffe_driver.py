"""Runs experiments in real Caffe. It is started by `experiments.py`, in Caffe's own Python, which may be 3.8."""

import json
import os
import sys
import traceback
from pathlib import Path

import numpy as np

import caffe


def put(target, array, what):
    if target.shape != array.shape:
        raise ValueError(f"{what} has shape {target.shape} in Caffe, but was given shape {array.shape}")
    target[...] = array


def run(folder):
    settings = json.loads((folder / "settings.json").read_text())
    given = {"inputs": {}, "params": {}, "diffs": {}}
    for key, array in np.load(folder / "given.npz").items():
        kind, name = key.split(":", 1)
        given[kind][name] = array
    net = caffe.Net(str(folder / "net.prototxt"), getattr(caffe, settings["phase"]))
    params = {f"{layer}/{index}": blob for layer, blobs in net.params.items() for index, blob in enumerate(blobs)}
    for name, array in given["params"].items():
        put(params[name].data, array, name)
    for _ in range(settings["passes"]):
        for name, array in given["inputs"].items():
            put(net.blobs[name].data, array, name)
        loss = net._forward(0, len(net.layers) - 1)

    # Copied now, because some layers use their tops as scratch space on the way back.
    results = {f"blobs:{name}": net.blobs[name].data.copy() for name in settings["observe"] or net.outputs}
    results.update({f"params:{name}": blob.data for name, blob in params.items()})
    if settings["backward"]:
        for name, array in given["diffs"].items():
            put(net.blobs[name].diff, array, name)
        net._backward(len(net.layers) - 1, 0)
        results.update({f"diffs:{name}": net.blobs[name].diff for name in [*given["inputs"], *settings["observe"]]})
        results.update({f"gradients:{name}": blob.diff for name, blob in params.items()})
    np.savez(folder / "results.npz", loss=loss, **results)


def run_apart(folder):
    """Caffe aborts on bad input, so each experiment gets a process and a log of its own."""
    if os.fork():
        os.wait()
        return
    with open(folder / "log.txt", "w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    try:
        run(folder)
    except Exception:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).iterdir()):
        (run_apart if sys.argv[2] == "apart" else run)(path)
