"""The worked example of a plugin, installed as a user would install it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.samples import CAFFEC, caffec, stored_weights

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


@pytest.mark.parametrize("name", ["mine.py", "json.py"])
def test_one_file_is_a_plugin(name):
    shutil.copy(EXAMPLE / "caffec_example_plugin.py", name)
    words = ["train", "--solver", EXAMPLE / "solver.prototxt", "--iterations", "1", "-O0"]
    # The environment is how other ranks, and scripts that stay as they are, get it.
    flags, setting = ([], name) if name == "json.py" else (["--plugin", name, "--plugin", f"./{name}"], "")
    command = [sys.executable, "-P", "-m", "caffec", *words, *flags]
    subprocess.run(command, env=os.environ | {"CAFFEC_PLUGINS": setting}, check=True)
    assert stored_weights("signum_iter_1.caffemodel")[0].item() == pytest.approx(0.01)


@pytest.mark.parametrize(("text", "words"), [("x = 1\n1 / 0\n", "ZeroDivisionError"), ("x = 1\ndef :\n", "Syntax")])
def test_a_broken_plugin_is_shown_with_its_line(text, words, capsys):
    Path("broken.py").write_text(text)
    assert caffec("device_query --plugin broken.py") == 1
    error = capsys.readouterr().err
    assert "error[broken-plugin]" in error and words in error and "broken.py:2" in error


def test_the_manual_shows_the_example_as_it_is():
    assert (EXAMPLE / "caffec_example_plugin.py").read_text() in (ROOT / "docs" / "extending.md").read_text()
