"""What `caffec export -o net.o` refuses, and the header that it writes."""

import os
import subprocess
from pathlib import Path

import pytest

from caffec.backends.cpu.native.objects import writer
from caffec.cli.main import main
from tests.compiler.nets import dense, given, layer
from tests.objects.programs import DETECTOR, HERE, export, write_net

NET = given("data", 2, 3) + dense("fit", "data")
PYTHON = 'python_param { module: "unexportable_layers" layer: "Same" }'
OWN_LAYERS = """
import caffe
class Same(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): top[0].reshape(2, 3)
"""


def refused(capsys, *words):
    before = set(os.listdir())
    assert main(["export", *words]) == 1
    assert set(os.listdir()) - {"__pycache__"} == before - {"__pycache__"}
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (NET + layer("own", "Python", "fit", fields=PYTHON), ['"own" is of type Python', "--outputs fit"]),
        (layer("own", "Python", fields=PYTHON) + dense("fit", "own"), ['"own" is of type Python', "--shape"]),
        (DETECTOR + layer("twice", "Power", "found"), ['"twice" reads "found"', "--outputs found"]),
    ],
)
def test_what_needs_python_is_refused_by_name(text, words, capsys, monkeypatch):
    Path("unexportable_layers.py").write_text(OWN_LAYERS)
    monkeypatch.syspath_prepend(".")
    message = refused(capsys, *write_net(text), "-o", "net.o")
    assert all(each in message for each in words), message


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("-o int.o", "cannot begin the names of C functions"),
        ("-o 3d.o", "net_3d.o"),
        ("-o pthread.o", "cannot begin the names of C functions"),
        ("-o net.o --target sparc-linux", "unknown target"),
        ("-o net.o --precision int8", "--calibrate"),
        ("-o net.o --layers bvlc", "--layers is for Caffe files"),
        ("-o net.onnx --target aarch64-linux", "--target is for object files"),
        ("-o net.o --weights=", "needs trained weights"),
        ("-o net.o --threads 100000", "1024"),
        ("-o missing/net.o", "create its folder first"),
    ],
)
def test_mistakes_in_the_command(words, complaint, capsys):
    assert complaint in refused(capsys, *write_net(NET), *words.split())


def test_weights_past_the_limit_leave_the_earlier_export(capsys, monkeypatch):
    files = write_net(NET)
    export(*files)
    before = [Path(name).read_bytes() for name in ("net.o", "net.h")]
    export(*files)
    monkeypatch.setattr(writer, "MAX_DATA_BYTES", 10)
    assert "too-large" in refused(capsys, *files, "-o", "net.o", "--threads", "3")
    assert [Path(name).read_bytes() for name in ("net.o", "net.h")] == before


def test_a_header_of_the_users_own_is_kept(capsys):
    Path("net.h").write_text("int mine;")
    assert "which caffec did not write" in refused(capsys, *write_net(NET), "-o", "net.o")
    assert Path("net.h").read_text() == "int mine;"


def test_names_stay_text_in_the_header():
    name, spelt = 'é */ "x"??/\n#error \\7', r"é */ \"x\"??/\n#error \\7"
    files = write_net(
        given("data", 2, 3).replace('"data"', f'"{spelt}"') + layer("y", "ReLU", "x").replace('"x"', f'"{spelt}"')
    )
    export(*files, output="my net-2.o")
    Path("user.c").write_text(
        """#include <stdio.h>
        #include "my net-2.h"
        int main(void) {
            const int shape[] = MY_NET_2_OUTPUT_0_SHAPE;
            my_net_2_destroy(my_net_2_create(1));
            printf("%s|%s %d %d", MY_NET_2_INPUT_0_NAME, MY_NET_2_OUTPUT_0_NAME, shape[0], shape[1]);
        }"""
    )
    HERE.link("user.c", "my net-2.o")
    assert subprocess.check_output(["./program.exe"]).decode() == f"{name}|y 2 3"
