"""The worked example of a plugin, installed as a user would install it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.samples import CAFFEC, stored_weights

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "plugin"


def test_the_example_installs_and_trains():
    shutil.copytree(EXAMPLE, "plugin")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", "site", "./plugin"], check=True)
    environment = os.environ | {"PYTHONPATH": os.path.abspath("site")}
    for command in ("compile plugin/solver.prototxt", "run solver.plan train --iterations 110"):
        subprocess.run([*CAFFEC, *command.split()], env=environment, check=True)

    x = mean = 0.0
    for _ in range(110):
        mean = 0.9 * mean + 0.1 * (x / (3 + abs(x)) - 0.25) * 3 / (3 + abs(x)) ** 2
        x -= 0.01 if mean > 0 else -0.01
    assert stored_weights("signum_iter_110.caffemodel")[0].item() == pytest.approx(x, abs=1e-4)


def test_the_manual_shows_the_example_as_it_is():
    assert (EXAMPLE / "caffec_example_plugin.py").read_text() in (ROOT / "docs" / "extending.md").read_text()
