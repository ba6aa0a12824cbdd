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
    flags = "--parts example speed --nets LeNet --batch 2 --seconds 0 --iterations 2 --torch-device cpu"

    # Two iterations cannot reach the example's accuracy, and the command must say so.
    assert command.main([*flags.split(), "--corpus", str(tmp_path), "--output", str(output)]) == 1
    results = json.loads(output.read_text())["results"]
    assert [record["passed"] for record in results.values()] == [False, True, True]
    assert 0 < results["example"]["accuracy"] < command.LEAST_ACCURACY
    assert results["LeNet inference"]["difference"] < 1e-5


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
