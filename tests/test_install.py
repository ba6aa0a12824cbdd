"""Installed outside the checkout, from a wheel or from a git URL, caffec compiles a net and trains it."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.installing import OFFLINE, PIP, ROOT, copy_of_source, run, wheel


@pytest.fixture
def source(tmp_path):
    return copy_of_source(tmp_path / "source")


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installed_copy_trains(package, source, tmp_path):
    site, work, example = tmp_path / "site", tmp_path / "work", Path("examples/fashion_mnist")
    run(*PIP, "install", *OFFLINE, "--target", site, package(source))
    shutil.copytree(ROOT / example, work / example)
    (work / "build/fashion_mnist").mkdir(parents=True)
    there = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    places = run(sys.executable, "-c", "import caffe, caffec; print(caffe.__file__, caffec.__file__)", **there)
    assert places.count(str(site)) == 2

    for part in ("train", "test"):
        files = [example / f"{part}-images-idx3-ubyte.gz", example / f"{part}-labels-idx1-ubyte.gz"]
        run(site / "bin/convert_mnist_data", *files, f"build/fashion_mnist/{part}_lmdb", **there)
    caffec = site / "bin/caffec"
    run(caffec, "compile", example / "train_test.prototxt", "--backend", "cpu", "-o", "net.plan", **there)
    run(caffec, "run", "net.plan", "train", "--solver", example / "solver.prototxt", "--iterations", 200, **there)
    weights = "build/fashion_mnist/net_iter_200.caffemodel"
    log = run(site / "bin/caffe", "test", "-model", example / "train_test.prototxt", "-weights", weights, **there)
    assert float(re.findall(r"] accuracy = (.*)", log)[-1]) > 0.7


@pytest.mark.parametrize("has_opencv", [False, True])
def test_opencv_is_required_only_where_there_is_none(has_opencv, source, tmp_path):
    if has_opencv:
        (tmp_path / "cv2.py").touch()
    script = f"""
import runpy, setuptools, site
site.getsitepackages = lambda: [{str(tmp_path)!r}]
setuptools.setup = lambda install_requires: print(install_requires)
runpy.run_path("setup.py")
"""
    required = run(sys.executable, "-c", script, cwd=source)
    assert ("numpy" in required, "opencv" in required) == (True, not has_opencv)
