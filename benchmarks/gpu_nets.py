"""The nets of the GPU benchmark, with the weights, inputs and solver that the CPU's benchmark would give them."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import cpu_nets
from caffec.api import nets
from caffec.grammar import parse_text
from caffec.ir.net import TRAIN, NetState
from caffec.ir.options import Options
from caffec.ir.types import Array
from caffec.runtime.loading import load_weights
from caffec.runtime.net import Net
from caffec.runtime.opening import read_net

# Within the corpus folder.
NETS = {"LeNet": "BVLC__caffe/mnist/lenet.prototxt"} | {
    name: cpu_nets.NETS[name] for name in ("AlexNet", "GoogLeNet", "ResNet-50")
}
SOLVER = parse_text(cpu_nets.SOLVER, "SolverParameter").message


def open_net(path: Path, phase: str, batch: int, options: Options) -> tuple[Net, dict[str, Array]]:
    """A net that has one input and ends in a Softmax, and a batch to feed it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = cpu_nets.write_case(path, Path(scratch, "case"), phase == TRAIN, batch, backend=options.backend).folder
        net = nets.open_net(read_net(folder / "net.prototxt"), NetState(phase), options, solver=SOLVER, seed=0)
        load_weights(net, folder / "weights.caffemodel", complete=True)
        with np.load(folder / "inputs.npz") as inputs:
            return net, dict(inputs)
