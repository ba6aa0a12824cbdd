"""Object files in the programs that people write."""

import contextlib
import gzip
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.compiler.nets import conv, dense, given
from tests.objects.programs import HERE, Platform, export, load, source, tool, write_net

ROOT = Path(__file__).parents[2]
# Large enough for several threads.
NET = given("data", 1, 8, 32, 32) + conv("c", "data", 32)


@pytest.fixture(scope="module")
def two_nets(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("two_nets")):
        for stem, outputs in (("one", 5), ("two", 7)):
            export(*write_net(NET + dense(stem, "c", outputs), stem), "--threads", 6, output=f"{stem}.o")
        HERE.link(source("lifetime.c"), "one.o", "two.o")
    return folder


@pytest.mark.parametrize("check", ["leaks", "threads", "together", "arguments", "shortage", "signals"])
def test_lifetime(two_nets, check):
    done = subprocess.run([two_nets / "program.exe", check], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "")


def test_only_four_symbols_are_visible(two_nets):
    lines = subprocess.check_output([tool("nm"), "-g", "--defined-only", two_nets / "one.o"], text=True).splitlines()
    assert {line.split()[-1] for line in lines} == {"one_create", "one_run", "one_output_count", "one_destroy"}


def test_a_shared_library_in_cpp(two_nets):
    Path("user.cpp").write_text('#include "one.h"\nextern "C" bool works() { one *net = one_create(2); return net; }\n')
    flags = "-shared", "-fPIC", "-Wl,-z,defs,-z,text", f"-I{two_nets}"
    Platform("c++").link("user.cpp", two_nets / "one.o", flags=flags)
    script = "import ctypes, sys; sys.exit(not ctypes.CDLL('./program.exe').works() & 1)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_the_example_classifies_an_image():
    data = ROOT / "examples/fashion_mnist"
    text = (data / "deploy.prototxt").read_text()
    files = write_net(text.replace("num_output:", 'weight_filler { type: "xavier" } num_output:'))
    path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]), "PYTHONPATH": str(ROOT)}
    for words in (["-S", ROOT / "examples/c", "-B", ".", f"-DWEIGHTS={Path(files[2]).resolve()}"], ["--build", "."]):
        subprocess.run([tool("cmake"), *words], env=os.environ | path, check=True, capture_output=True)
    pixels = gzip.decompress((data / "test-images-idx3-ubyte.gz").read_bytes())[-784:]
    Path("item.pgm").write_bytes(b"P5\n# a comment\n28 28\n255\n" + pixels)
    image = (np.frombuffer(pixels, np.uint8).reshape(1, 1, 28, 28) - 73.0) * 0.011
    (scores,) = load(files).run({"data": image}).values()
    _, label, score = subprocess.check_output(["./classify", "item.pgm"], text=True).replace(":", "").split()
    assert (int(label), float(score)) == (scores.argmax(), pytest.approx(scores.max(), abs=1e-4))
