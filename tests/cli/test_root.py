"""`caffec root`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from caffec.cli.main import main

CLONE = {
    "python/caffe/__init__.py": "from ._caffe import Net\n",
    "python/caffe/io.py": "print 'Python 2'\n",
    "python/caffe/of_a_fork.py": "ANSWER = 42\n",
    "python/caffe/imagenet/mean.npy": "the mean",
    ".build_release/tools/caffe.bin": "a real build",
}
SCRIPT = """
import os, sys
sys.path[:0] = ["a clone/python", "a clone/python/caffe/proto"]
import caffe, caffe.of_a_fork, caffe_pb2
assert caffe.io.Transformer and caffe.of_a_fork.ANSWER == 42 and caffe_pb2.Datum is caffe.proto.caffe_pb2.Datum
assert open(os.path.dirname(caffe.__file__) + "/imagenet/mean.npy").read() == "the mean"
"""


@pytest.fixture
def clone():
    folder = Path("a clone")
    for name, text in CLONE.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "build").symlink_to(".build_release")
    (folder / "build/tools/caffe").symlink_to("caffe.bin")
    (folder / "build/examples").mkdir()
    return folder


def contents(folder):
    return {
        path: os.readlink(path) if path.is_symlink() else path.is_dir() or (path.read_bytes(), path.stat().st_mode)
        for path in folder.rglob("*")
    }


def test_a_clone_works_as_a_root_and_comes_back_as_it_was(clone, capsys):
    before = contents(clone)
    assert main(["root", str(clone)]) == 0
    assert "moved python/caffe/__init__.py to python/caffe/__init__.py.before-caffec" in capsys.readouterr().out
    rooted = contents(clone)
    assert main(["root", str(clone)]) == 0 and contents(clone) == rooted

    assert subprocess.check_output([clone / "build/tools/caffe", "--version"]) == b"caffe version 1.0.0\n"
    usage = subprocess.check_output([clone / "build/examples/cifar10/convert_cifar_data.bin", "--help"], text=True)
    assert usage.startswith("usage: convert_cifar_data INPUT")
    subprocess.run([sys.executable, "-B", "-c", SCRIPT], check=True)

    assert main(["root", "--undo", str(clone)]) == 0
    assert contents(clone) == before


def test_a_folder_that_was_made_goes_again():
    assert main(["root", "new/caffe"]) == 0
    script = "import sys; sys.dont_write_bytecode = False; sys.path.insert(0, 'new/caffe/python'); import caffe"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert main(["root", "--undo", "new/caffe"]) == 0 and not Path("new").exists()


def test_what_the_user_changes_afterwards_is_never_lost(clone, capsys):
    assert main(["root", str(clone)]) == 0
    package, tool = clone / "python/caffe/__init__.py", clone / "build/tools/caffe.bin"
    package.write_text("checked out again")
    assert main(["root", str(clone)]) == 0
    tool.write_text(edited := tool.read_text().replace("import sys", "import sys  # mine"))
    assert main(["root", "--undo", str(clone)]) == 0
    assert "kept both" in capsys.readouterr().out
    assert (package.read_text(), tool.read_text()) == ("checked out again", edited)
    assert {each.read_text() for each in clone.rglob("*.before-caffec") if not each.is_symlink()} == {
        CLONE["python/caffe/__init__.py"],
        "a real build",
    }


@pytest.mark.parametrize("is_link", [False, True])
def test_a_failure_changes_nothing(clone, is_link, capsys):
    obstacle = clone / "python/caffe/proto"
    obstacle.symlink_to(Path.cwd()) if is_link else obstacle.write_text("a file")
    before = contents(clone)
    assert main(["root", str(clone)]) == 1
    assert ("linked-folder" if is_link else "cannot-write") in capsys.readouterr().err
    assert contents(clone) == before and not Path("caffe_pb2.py").exists()
