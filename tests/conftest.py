"""Settings that find the optional outside references."""

import os
import signal
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--full-corpus", action="store_true", help="run every corpus net at its declared size")
    parser.addoption("--full-cuda", action="store_true", help="every precision and architecture, and train LeNet fully")
    parser.addoption("--random-nets", type=int, default=12, help="how many nets the differential test draws")


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _folder_from(setting, what):
    if not os.environ.get(setting):
        pytest.skip(f"set {setting} to {what}")
    return Path(os.environ[setting]).resolve()


@pytest.fixture(scope="session")
def real_caffe():
    """The prefix of a real Caffe: `bin/caffe`, its tools, and a `bin/python` that imports pycaffe."""
    return _folder_from("CAFFEC_TEST_CAFFE", "the folder of a real Caffe installation")


@pytest.fixture(scope="session")
def corpus():
    """A folder of published nets and weights, listed in its MANIFEST.tsv."""
    return _folder_from("CAFFEC_TEST_CORPUS", "the corpus of published models")


@pytest.fixture(scope="session")
def cv2():
    """OpenCV 4. Version 5 reads no Caffe files."""
    advice = "needs OpenCV 4: pip install 'opencv-python-headless<5'"
    module = pytest.importorskip("cv2", reason=advice)
    if not hasattr(module.dnn, "readNetFromCaffe"):
        pytest.skip(advice)
    return module


@pytest.fixture(scope="session")
def arm_folder():
    """It has a `python` that runs aarch64's under qemu."""
    return _folder_from("CAFFEC_TEST_ARM", "the folder of a Python for aarch64")


@pytest.fixture(scope="session")
def windows_folder():
    """It has a `python` that runs Windows's under Wine, and a `wine` that runs any other program."""
    return _folder_from("CAFFEC_TEST_WINDOWS", "the folder of a Python for Windows")
