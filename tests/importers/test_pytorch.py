"""torchvision's nets and others, through both of PyTorch's exporters, in real Caffe. It takes a few minutes."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from caffec.cli.main import main
from tests.importers.models import assert_same

pytest.importorskip("torchvision", reason="needs PyTorch: pip install torch torchvision onnxscript")
from tests.importers.torch_nets import NETS, export

EXPORTERS = {
    "dynamo": {"dynamo": True},
    "torchscript_11": {"dynamo": False, "opset_version": 11, "dynamic_axes": {"input": {0: "batch"}}},
    "torchscript": {"dynamo": False},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", NETS)
def test_net(name, exporter, real_caffe):
    x, expected = export(*NETS[name], "model.onnx", **EXPORTERS[exporter])
    assert main(["import", "model.onnx", "-o", "net.prototxt"]) == 0
    Path("net.caffemodel").rename("weights.caffemodel")
    np.savez("inputs.npz", input=x)
    script = Path(__file__).parents[1] / "corpus/caffe_outputs.py"
    subprocess.run([real_caffe / "bin/python", "-I", script, "."], check=True, capture_output=True)
    assert_same(dict(np.load("outputs.npz")), expected, name)
