"""Run by real Caffe's Python: one pass of each net in a folder, from N.prototxt and N.npz to N.result.npz."""

import sys
from pathlib import Path

import caffe
import numpy as np

for path in sorted(Path(sys.argv[1]).glob("*.prototxt")):
    print(path.stem, flush=True)
    given = dict(np.load(path.with_suffix(".npz")))
    net = caffe.Net(str(path), getattr(caffe, str(given.pop("phase"))))
    blobs = {f"blob {name}": blob for name, blob in net.blobs.items()}
    params = {f"param {name}/{index}": blob for name, each in net.params.items() for index, blob in enumerate(each)}
    holders = {**blobs, **params}
    for name, numbers in given.items():
        holders[name].data[...] = numbers
    net.forward()
    results = {name: blob.data.copy() for name, blob in holders.items()}
    net.backward()
    results.update({f"gradient of {name}": blob.diff for name, blob in holders.items()})
    np.savez(path.with_suffix(".result.npz"), **results)
