"""The wheel in a Python for aarch64, under qemu, and in one for Windows, under Wine."""

import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.installing import OFFLINE, PIP, ROOT, copy_of_source, run, wheel

# A Raspberry Pi 4, which has none of the later extensions.
OLDEST_ARM = "cortex-a72"
# Where in an object file its machine is told, and the number for it: in ELF, and in COFF.
MACHINES = {"arm": (18, 183), "windows": (0, 0x8664)}

# qemu does not show its processor's features where LLVM looks for them.
DOT_PRODUCT_SCRIPT = """
from caffec.backends.cpu.native import host, self_check
from tests.native.int8_net import checked_int8_net

host._flags().add("dotprod")
checked_int8_net({"precision": "int8"})
print("multiplied with", self_check.checked_dot_product(host.host_target()).name)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the installed wheel, the tests and the example. Python looks in its working directory first."""
    folder = tmp_path_factory.mktemp("site")
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", folder, wheel(copy_of_source(folder / "source")))
    for name in ("tests", "examples/fashion_mnist"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def python_of(request, platform, cpu=OLDEST_ARM):
    """The folder is asked for first, so that nothing is built for a test that skips."""
    python, site = request.getfixturevalue(f"{platform}_folder") / "python", request.getfixturevalue("site")
    settings = {"cwd": site, "env": os.environ | {"QEMU_CPU": cpu}, "stdin": subprocess.DEVNULL}
    return lambda *words: run(python, *words, errors="replace", **settings)


def run_tests(python, name):
    summary = python("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"tests/platforms/{name}")
    assert " passed" in summary and " skipped" not in summary, summary


@pytest.mark.parametrize("platform", MACHINES)
def test_kernels(platform, request):
    run_tests(python_of(request, platform), "test_kernels.py")


def test_files_and_commands_on_windows(request):
    run_tests(python_of(request, "windows"), "test_files.py")


def test_int8_with_the_dot_product_of_arm(request):
    assert "multiplied with sdot" in python_of(request, "arm", "neoverse-n1")("-c", DOT_PRODUCT_SCRIPT)


@pytest.mark.parametrize("platform", MACHINES)
def test_training_resuming_and_exporting(platform, request, tmp_path):
    python, here, there = python_of(request, platform), tmp_path / "here", tmp_path / "there"
    here.mkdir()
    there.mkdir()
    run(sys.executable, "-m", "tests.platforms.training", here, cwd=ROOT)
    python("-m", "tests.platforms.training", there)
    expected, found = (json.loads((folder / "results.json").read_bytes()) for folder in (here, there))

    assert Path(found["package"].replace("\\", "/")).parts[-3] == request.getfixturevalue("site").name
    for kind in ("BINARYPROTO", "HDF5"):
        assert len(found[kind]["whole"]) == 9
        assert found[kind]["whole"] == pytest.approx(expected[kind]["whole"], rel=1e-4)
        assert found[kind]["resumed"] == found[kind]["whole"][4:]
    # Windows makes a database as long as its map.
    assert (there / "db/data.mdb").stat().st_size == (here / "db/data.mdb").stat().st_size
    offset, machine = MACHINES[platform]
    assert struct.unpack_from("<H", (there / "net.o").read_bytes(), offset) == (machine,)
    assert b"\r" not in (there / "net.h").read_bytes()
