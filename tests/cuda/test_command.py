"""The command for machines with a GPU, at a tiny size on the pretended one. Its timings mean nothing here."""

import json
import subprocess
import sys

import pytest

from benchmarks import gpu as command
from caffec.backends.cuda import gpu
from tests.cuda.test_training import LENET


def test_example_and_speed(host_gpu, tmp_path):
    pytest.importorskip("torch", reason="the comparison with PyTorch needs it")
    path = tmp_path / command.NETS["LeNet"]
    path.parent.mkdir(parents=True)
    source = 'layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 1 dim: 1 dim: 28 dim: 28 } } }'
    softmax = 'layer { name: "prob" type: "Softmax" bottom: "ip2" top: "prob" }'
    path.write_text("\n".join([source, *LENET[:-1], softmax]))
    output = tmp_path / "results.json"
    flags = "--parts example speed jpegs --nets LeNet --jpeg-net LeNet --jpeg-steps 2 --batch 2 --seconds 0"
    flags += " --iterations 2 --torch-device cpu"

    # Two iterations cannot reach the example's accuracy, and the command must say so.
    assert command.main([*flags.split(), "--corpus", str(tmp_path), "--output", str(output)]) == 1
    results = json.loads(output.read_text())["results"]
    assert [record["passed"] for record in results.values()] == [False] + [True] * 7
    assert 0 < results["example"]["accuracy"] < command.LEAST_ACCURACY
    assert results["LeNet inference exact"]["difference"] < 1e-5 < results["LeNet inference bf16"]["difference"]
    assert results["LeNet from JPEGs bf16"]["torch_ms"] > 0


def test_it_needs_only_the_packages_that_the_manual_lists(host_gpu):
    """On the GPU, and on the reference engine that results are compared with."""
    script = """
import sys
sys.modules.update(dict.fromkeys(["llvmlite", "h5py", "PIL", "scipy", "cv2", "onnx", "hypothesis", "matplotlib"]))
import benchmarks.gpu, tests.conformance.test_cases, tests.cuda.test_training
from tests.cuda.harness import convolution_text, make_net, normal
from tests.cuda.host_gpu import installed
make_net(convolution_text(), backend="cpu", optimize=False).step(0.1, 0, {"x": normal(2, 4, 6, 6)})
with installed():
    make_net(convolution_text()).step(0.1, 0, {"x": normal(2, 4, 6, 6)})
    sys.exit(benchmarks.gpu.caffec(["device_query", "--gpu", "0"]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=command.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_conformance_selects_only_tests_for_a_real_gpu(monkeypatch):
    run, listings = subprocess.run, []

    def collect(words, cwd):
        listings.append(run([*words, "-n0", "--collect-only"], cwd=cwd, capture_output=True, text=True))
        return listings[0]

    monkeypatch.setattr(subprocess, "run", collect)
    assert command.conformance(None) == {"passed": True}
    selected = [line for line in listings[0].stdout.splitlines() if "::" in line]
    assert len(selected) > 100
    assert all("real_gpu" in line or line.startswith("tests/conformance/") for line in selected)


def test_without_a_gpu_it_says_what_is_missing(host_gpu, capsys):
    host_gpu.setitem(sys.modules, "cupy", None)
    host_gpu.setattr(gpu, "_shared_gpu", gpu._shared_gpu.__wrapped__)
    assert command.main(["--parts", "example"]) == 1
    assert "error[no-cupy]" in capsys.readouterr().err
