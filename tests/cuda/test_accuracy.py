"""LeNet on all of Fashion-MNIST, in bf16 beside float32. It takes minutes on the pretended GPU."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from tests.cuda.harness import make_net
from tests.cuda.host_gpu import kernels
from tests.cuda.test_training import LENET

# Debian's dataset-fashion-mnist.
DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH, ITERATIONS = 32, 1875
INPUT = f"""layer {{ name: "data" type: "Input" top: "data" top: "label"
                     input_param {{ shape {{ dim: {BATCH} dim: 1 dim: 28 dim: 28 }} shape {{ dim: {BATCH} }} }} }}"""
# The usual LeNet, which has 500 hidden units and no dropout.
NET = "\n".join([INPUT, *(line for line in LENET if "Dropout" not in line)])
NET = NET.replace('bottom: "drop"', 'bottom: "relu"').replace("num_output: 100", "num_output: 500")


def batches(part, size):
    def numbers(name, header):
        return np.frombuffer(gzip.decompress((DATA / f"{part}-{name}-ubyte.gz").read_bytes())[header:], np.uint8)

    images, labels = numbers("images-idx3", 16).reshape(-1, size, 1, 28, 28), numbers("labels-idx1", 8)
    for data, label in zip(images, labels.reshape(-1, size), strict=True):
        yield {"data": data / 256, "label": label}


def accuracy(**options):
    """After one epoch at a falling rate, on the 10,000 test images."""
    net = make_net(NET, weight_decay=5e-4, **options)
    for iteration, feed in enumerate(batches("train", BATCH)):
        assert net.step(0.01 * (1 - iteration / ITERATIONS), iteration, feed).committed
    hits = [net.forward(x, observe=["ip2"]).blobs["ip2"].argmax(1) == x["label"] for x in batches("t10k", 50)]
    return 100 * np.mean(hits)


def test_lenet_learns_as_well_in_bf16(any_gpu, pytestconfig, monkeypatch):
    if not (pytestconfig.getoption("full_cuda") and DATA.exists()):
        pytest.skip("training LeNet in bf16 needs --full-cuda and dataset-fashion-mnist")
    monkeypatch.setattr(kernels, "optimisation", "-O2")
    exact, rounded = accuracy(backend="cpu", threads=1), accuracy(precision="bf16")
    print(f"float32 {exact:.2f}%, bf16 {rounded:.2f}%")
    assert exact > 83 and abs(rounded - exact) <= 0.5
