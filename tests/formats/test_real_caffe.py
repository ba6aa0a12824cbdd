"""Real Caffe's snapshots pass through caffec, and Caffe resumes from the copies as from its own."""

import subprocess

import numpy as np
import pytest

from caffec.formats.state import read_state, write_state
from caffec.formats.weights import LayerWeights, read_weights, write_weights
from caffec.proto import new

SOLVER = """
base_lr: 0.1 momentum: 0.9 lr_policy: "multistep" stepvalue: 1 gamma: 0.5 max_iter: 4 snapshot: 2
snapshot_prefix: "net" snapshot_format: FORMAT
net_param {
  layer { name: "in" type: "DummyData" top: "x" top: "y"
          dummy_data_param { shape { dim: [2, 3] } shape { dim: [2, 3] } data_filler { value: 1 } } }
  layer { name: "a" type: "InnerProduct" bottom: "x" top: "a" param { name: "shared" }
          inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
  layer { name: "slope" type: "PReLU" bottom: "a" top: "p" prelu_param { channel_shared: true } }
  layer { name: "b" type: "InnerProduct" bottom: "p" top: "b" param { name: "shared" }
          inner_product_param { num_output: 3 } }
  layer { name: "loss" type: "EuclideanLoss" bottom: "b" bottom: "y" top: "loss" }
}
"""


def arrays_in(path):
    return {layer.name: [blob and blob.array for blob in layer.blobs] for layer in read_weights(path)}


@pytest.mark.parametrize("hdf5", [False, True])
def test_caffe_resumes_from_rewritten_files(real_caffe, tmp_path, hdf5):
    def train(*flags):
        command = [real_caffe / "bin" / "caffe", "train", "-solver", "solver", *flags]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        final = tmp_path / f"net_iter_4.caffemodel{suffix}"
        arrays = arrays_in(final)
        final.unlink()
        return arrays

    suffix = ".h5" if hdf5 else ""
    (tmp_path / "solver").write_text(SOLVER.replace("FORMAT", "HDF5" if hdf5 else "BINARYPROTO"))
    unbroken = train()

    state = read_state(tmp_path / f"net_iter_2.solverstate{suffix}")
    assert (state.iteration, state.current_step) == (2, 1)
    assert [each.shape for each in state.history] == [(3, 3), (3,), (), (3,)]
    layers = [
        LayerWeights(new("LayerParameter", name=name), arrays, owned=[each is not None for each in arrays])
        for name, arrays in arrays_in(tmp_path / state.learned_net).items()
    ]
    state.learned_net, state.extra = f"copy.caffemodel{suffix}", {"type": "SGD", "hidden": np.ones(3)}
    write_weights(tmp_path / state.learned_net, "net", layers, hdf5)
    write_state(tmp_path / f"copy.solverstate{suffix}", state, hdf5)
    np.testing.assert_equal(train("-snapshot", f"copy.solverstate{suffix}"), unbroken)
