"""Small nets, solvers and data sets, written into the working folder."""

import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from caffec.api.nets import open_solver
from caffec.cli.main import main
from caffec.diagnostics import Diagnostic
from caffec.formats.weights import read_weights
from caffec.ir.options import Options
from caffec.runtime.data.datums import serialize_array
from caffec.runtime.data.writer import create_database
from caffec.runtime.training import read_settings

CAFFEC = [sys.executable, "-m", "caffec"]
PLAIN = Options(optimize=False)
FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.1 }'
FIXED = 'base_lr: 0.05 lr_policy: "fixed"'

_random = np.random.default_rng(7)
IMAGES = _random.integers(0, 256, (22, 1, 6, 6), np.uint8)
ROWS = _random.standard_normal((12, 5)).astype(np.float32)
TARGETS = _random.standard_normal((12, 3)).astype(np.float32)


def dense(name, bottom, outputs, more=""):
    return f"""layer {{ name: "{name}" type: "InnerProduct" bottom: "{bottom}" top: "{name}" {more}
        inner_product_param {{ num_output: {outputs} {FILLERS} }} }}\n"""


def data(phase, batch, transform=""):
    return f"""layer {{ name: "data" type: "Data" top: "data" top: "label" include {{ phase: {phase} }}
        transform_param {{ scale: 0.01 mean_value: 128 {transform} }}
        data_param {{ source: "db" backend: LMDB batch_size: {batch} }} }}\n"""


def rows(more=""):
    return f"""layer {{ name: "rows" type: "HDF5Data" top: "x" top: "y"
        hdf5_data_param {{ source: "rows.txt" batch_size: 4 {more} }} }}\n"""


def squared_error(bottom):
    return f'layer {{ name: "loss" type: "EuclideanLoss" bottom: "{bottom}" bottom: "y" top: "loss" }}\n'


BODY = (
    f"""layer {{ name: "conv" type: "Convolution" bottom: "data" top: "conv"
        param {{ lr_mult: 0.5 decay_mult: 3 }} param {{ lr_mult: 2 decay_mult: 0 }}
        convolution_param {{ num_output: 2 kernel_size: 3 {FILLERS} }} }}
    layer {{ name: "tanh" type: "TanH" bottom: "conv" top: "conv" }}\n"""
    + dense("frozen", "conv", 4, "param { lr_mult: 0 }")
    + dense("first", "frozen", 4, 'param { name: "tied" }')
    + dense("second", "first", 4, 'param { name: "tied" }')
)
HEAD = """layer { name: "accuracy" type: "Accuracy" bottom: "second" bottom: "label" top: "accuracy"
        include { phase: TEST } }
    layer { name: "loss" type: "SoftmaxWithLoss" bottom: "second" bottom: "label" top: "loss" loss_weight: 1.5 }\n"""

# It has multipliers, a frozen param and a shared one.
CLASSIFIER = 'name: "Small"\n' + data("TRAIN", 4) + data("TEST", 5) + BODY + HEAD
DEPLOY = 'layer { name: "in" type: "Input" top: "data" input_param { shape { dim: [1, 1, 6, 6] } } }\n' + BODY
LINEAR = rows() + dense("fit", "x", 3, "param { } param { lr_mult: 2 decay_mult: 0 }") + squared_error("fit")
# It has every kind of state that a resume must bring back: shuffling, mirroring, dropout, statistics, recurrence.
RESTLESS = (
    data("TRAIN", 4, "mirror: true crop_size: 5")
    + data("TEST", 4, "mirror: true crop_size: 5")
    + rows("shuffle: true")
    + dense("a", "data", 5)
    + """layer { name: "sum" type: "Eltwise" bottom: "a" bottom: "x" top: "sum" }
    layer { name: "norm" type: "BatchNorm" bottom: "sum" top: "sum" }
    layer { name: "drop" type: "Dropout" bottom: "sum" top: "sum" }
    layer { name: "steps" type: "Reshape" bottom: "sum" top: "steps" reshape_param { shape { dim: [4, 1, 5] } } }
    layer { name: "cont" type: "DummyData" top: "cont"
        dummy_data_param { shape { dim: [4, 1] } data_filler { value: 1 } } }
    layer { name: "rnn" type: "RNN" bottom: "steps" bottom: "cont" top: "rnn"
        recurrent_param { num_output: 3 weight_filler { type: "xavier" } } }
    layer { name: "quiet" type: "Silence" bottom: "label" }\n"""
    + squared_error("rnn")
)


def write_rows(x=ROWS):
    with h5py.File("rows.h5", "w") as file:
        file["x"], file["y"] = x, TARGETS
    Path("rows.txt").write_text("rows.h5\n")


@pytest.fixture(autouse=True)
def small_data(_in_a_scratch_folder):
    write_rows()
    with create_database("db") as database:
        for number, image in enumerate(IMAGES):
            database.put(f"{number:08d}", serialize_array(image, label=number % 4))


def write_solver(fields, net=LINEAR, prefix="run"):
    Path("net.prototxt").write_text(net)
    Path("solver.prototxt").write_text(f'net: "net.prototxt"\nsnapshot_prefix: "{prefix}"\n{fields}\n')
    return "solver.prototxt"


def make_solver(fields=FIXED, net=LINEAR, prefix="run", options=PLAIN):
    return open_solver(read_settings(write_solver(fields, net, prefix)), options)


def live_weights(net):
    return [net.weights.data(param).read().copy() for param in net.info.params]


def stored_weights(path):
    return [blob.array for layer in read_weights(path) for blob in layer.blobs if blob]


def assert_close(ours, theirs, tolerance=1e-4):
    assert len(ours) == len(theirs) > 0
    for our, their in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(our, their, rtol=0, atol=tolerance * np.abs(their).max())


def assert_equal(ours, theirs):
    assert_close(ours, theirs, 0)


def refusal(function, *args, **keywords):
    with pytest.raises(Diagnostic) as caught:
        function(*args, **keywords)
    return caught.value


def caffec(line):
    """The exit status of a command, run in this process."""
    return main(line.split())


def run_caffe(real_caffe, line):
    result = subprocess.run([real_caffe / "bin" / "caffe", *line.split()], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stderr
