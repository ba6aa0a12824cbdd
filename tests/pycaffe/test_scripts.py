"""Each script prints what it prints under real Caffe 1.0.0.

To record one, run it with real Caffe's Python in an empty folder, and save its output as recorded/NAME.txt.
"""

import re
import runpy
import subprocess
from pathlib import Path

import pytest

from caffec.backends.cpu.device import CpuDevice
from caffec.backends.cpu.memory import HostMemory

HERE = Path(__file__).parent
SCRIPTS = ["classification", "surgery", "fine_tuning", "input_gradients", "python_layers", "net_spec", "random_use"]
SCRIPTS += ["edited_blobs", "liberties", "frozen_and_recurrent", "detector"]
NUMBER = re.compile(r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")


def assert_same_output(actual, expected):
    for ours, theirs in zip(actual.splitlines(), expected.splitlines(), strict=True):
        assert NUMBER.sub("#", ours) == NUMBER.sub("#", theirs)
        numbers, wanted = ([float(text) for text in NUMBER.findall(line)] for line in (ours, theirs))
        # The last number of a line of sums is a signed one, as exact as the sum of magnitudes before it.
        floor = 2e-5 * abs(wanted[-3]) if len(wanted) >= 3 else 0
        assert numbers == pytest.approx(wanted, rel=1e-4, abs=floor), f"{ours} is not {theirs}"


@pytest.mark.parametrize("name", SCRIPTS)
def test_prints_what_caffe_printed(name, capsys, monkeypatch):
    monkeypatch.syspath_prepend(HERE / "scripts")
    runpy.run_path(str(HERE / "scripts" / f"{name}.py"))
    assert_same_output(capsys.readouterr().out, (HERE / "recorded" / f"{name}.txt").read_text())


@pytest.mark.parametrize("name", ["surgery", "fine_tuning", "python_layers"])
def test_the_same_when_views_of_weights_are_copies_as_on_a_gpu(name, capsys, monkeypatch):
    class Remote(HostMemory):
        def host_view(self, *place):
            return None

        def write(self, offset, array):
            super().host_view(offset, array.shape, array.dtype.str)[...] = array

        def read(self, offset, out):
            out[...] = super().host_view(offset, out.shape, out.dtype.str)

    monkeypatch.setattr(CpuDevice, "allocate", lambda self, size: Remote(size))
    test_prints_what_caffe_printed(name, capsys, monkeypatch)


@pytest.mark.parametrize("name", SCRIPTS)
def test_real_caffe_still_prints_the_record(name, real_caffe):
    command = [real_caffe / "bin" / "python", "-B", "-E", HERE / "scripts" / f"{name}.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert_same_output(output, (HERE / "recorded" / f"{name}.txt").read_text())
