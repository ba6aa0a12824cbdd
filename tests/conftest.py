"""Settings that find the optional outside references."""

import os
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--random-nets", type=int, default=12, help="how many nets the differential test draws")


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
