"""What systems differ in: open files, names, encodings, line ends and signals. `test_foreign.py` runs it on Windows."""

import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import caffe
import caffec
from caffec import system
from caffec.cli.main import main
from caffec.diagnostics import Diagnostic
from tests.compiler.nets import dense, given, layer
from tests.reference.closeness import assert_close

DEPLOY = given("data", 1, 3, 4, 4) + dense("größe猫", "data") + layer("prob", "Softmax", "größe猫")
X = np.random.default_rng(0).standard_normal((1, 3, 4, 4)).astype(np.float32)
SOLVER = 'net: "train.prototxt" base_lr: 0.01 lr_policy: "fixed" max_iter: 6 snapshot_prefix: "net"'
SIGNALLER = """
import signal
import caffe

class Signaller(caffe.Layer):
    def setup(self, bottom, top): self.passes = 0
    def reshape(self, bottom, top): pass
    def forward(self, bottom, top):
        self.passes += 1
        if self.passes == 3:
            signal.raise_signal(int(self.param_str))
"""


def write(name, text):
    Path(name).write_bytes(text.replace("\n", "\r\n").encode())


def succeed(*words):
    assert main(list(map(str, words))) == 0


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_net(tmp_path, monkeypatch):
    folder = tmp_path / "é 猫"
    folder.mkdir()
    monkeypatch.chdir(folder)
    write("net.prototxt", DEPLOY)
    caffe.Net("net.prototxt", caffe.TEST).save("net.caffemodel")


@pytest.fixture
def pictures():
    os.mkdir("pictures")
    names = [os.path.join("pictures", f"{name}.png") for name in ("a b", "猫")]
    for number, name in enumerate(names):
        Image.new("RGB", (4, 4), (number, 9, 9)).save(name)
    return names


def test_a_plan_in_use_may_be_replaced_and_deleted():
    # Only large weights stay in the file.
    write("net.prototxt", given("data", *X.shape) + dense("prob", "data", 10_000))
    caffe.Net("net.prototxt", caffe.TEST).save("net.caffemodel")
    succeed("compile", "net.prototxt", "--weights", "net.caffemodel", "-o", "net.plan")
    model = caffec.load("net.plan")
    succeed("compile", "net.prototxt", "-o", "net.plan")
    with zipfile.ZipFile("net.plan") as archive:
        assert {entry.create_system for entry in archive.infolist()} == {3}
    os.remove("net.plan")
    expected = caffe.Net("net.prototxt", "net.caffemodel", caffe.TEST).forward(data=X)
    assert_close(model.run({"data": X}), expected, "after its plan has gone")
    assert sorted(os.listdir()) == ["net.caffemodel", "net.prototxt"]


def test_a_file_that_is_open_is_replaced_or_else_kept_whole():
    net, before = caffe.Net("net.prototxt", caffe.TEST), Path("net.caffemodel").read_bytes()
    net.params["größe猫"][0].data[...] = 7
    with open("net.caffemodel", "rb"):
        if sys.platform == "win32":
            with pytest.raises(Diagnostic) as caught:
                net.save("net.caffemodel")
            assert "close it" in caught.value.help
        else:
            net.save("net.caffemodel")
    assert (Path("net.caffemodel").read_bytes() == before) == (sys.platform == "win32")
    assert sorted(os.listdir()) == ["net.caffemodel", "net.prototxt"]


def test_hdf5_is_read_and_appended_to():
    with h5py.File("in.h5", "w") as file:
        file["x"], file["y"] = np.float32([[10], [13], [26], [4]]), np.arange(4.0)
    write("list.txt", os.path.abspath("in.h5") + "\n")
    rows = layer("rows", "HDF5Data", "", "x y", 'hdf5_data_param { source: "list.txt" batch_size: 2 }')
    write("copy.prototxt", rows + layer("out", "HDF5Output", "x y", "", 'hdf5_output_param { file_name: "out.h5" }'))
    net = caffe.Net("copy.prototxt", caffe.TEST)
    for _ in range(3):
        net.forward()
    with h5py.File("out.h5", "r+"), pytest.raises(Diagnostic, match="open for writing elsewhere"):
        net.forward()
    with h5py.File("out.h5") as file:
        assert file["data"][:].ravel().tolist() == [10, 13, 26, 4, 10, 13]


def test_a_list_holds_the_paths_of_this_system(pictures):
    write("list.txt", "".join(f"{os.path.abspath(name)} {label}\n" for label, name in enumerate(pictures)))
    succeed("convert_imageset", "", "list.txt", "db")
    succeed("compute_image_mean", "db", "mean.binaryproto")
    source = os.path.abspath("db").replace("\\", "\\\\")
    write("db.prototxt", layer("rows", "Data", "", "x y", f'data_param {{ source: "{source}" batch_size: 2 }}'))
    blobs = caffe.Net("db.prototxt", caffe.TEST).forward()
    assert blobs["y"].tolist() == blobs["x"][:, 2, 0, 0].tolist() == [0, 1]


def test_a_list_in_a_code_page_is_explained():
    Path("list.txt").write_bytes("größe.png 0\r\n".encode("cp1252"))
    write("images.prototxt", layer("rows", "ImageData", "", "x y", 'image_data_param { source: "list.txt" }'))
    with pytest.raises(Diagnostic, match=r"gr.*e\.png"):
        caffe.Net("images.prototxt", caffe.TEST).forward()


@pytest.mark.parametrize(("number", "saved"), [(signal.SIGINT, [3]), (system.HANGUP, [3, 6])])
def test_ctrl_c_stops_and_a_hangup_only_snapshots(number, saved, monkeypatch):
    write("signaller.py", SIGNALLER)
    monkeypatch.syspath_prepend(os.getcwd())
    param = f'python_param {{ module: "signaller" layer: "Signaller" param_str: "{int(number)}" }}'
    loss = layer("loss", "Reduction", "größe猫", fields="loss_weight: 1")
    write("train.prototxt", DEPLOY + loss + layer("signal", "Python", "data", "", param))
    write("solver.prototxt", SOLVER)
    succeed("train", "--solver", "solver.prototxt")
    assert sorted(map(str, Path().glob("*.solverstate"))) == [f"net_iter_{each}.solverstate" for each in saved]


@pytest.mark.parametrize("command", ["check net.prototxt", "inspect net.prototxt"])
def test_output_survives_an_encoding_that_lacks_a_name(command):
    settings = {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": os.pathsep.join([caffec.__path__[0] + "/..", *sys.path])}
    words = [sys.executable, "-m", "caffec", *command.split()]
    done = subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, env=os.environ | settings)
    assert done.returncode == 0, done.stderr
    assert ("猫".encode() if sys.platform == "win32" else rb"\u732b") in done.stdout
    assert b"\r" not in done.stdout + done.stderr


def test_written_text_is_utf8_with_line_feeds(pictures):
    weights = "--weights", "net.caffemodel"
    succeed("predict", "net.prototxt", "pictures", *weights, "-o", "answers.csv")
    succeed("upgrade_net_proto_text", "net.prototxt", "upgraded.prototxt")
    succeed("export", "net.prototxt", *weights, "-o", "exported.prototxt")
    succeed("export", "net.prototxt", *weights, "-o", "net.onnx")
    succeed("import", "net.onnx", "-o", "imported.prototxt")
    succeed("time", "--model", "net.prototxt", "--iterations", 1, "--log_dir", ".")
    [log] = Path().glob("*.log.INFO.*")
    for path in [log, Path("answers.csv"), *(Path(f"{x}.prototxt") for x in ("upgraded", "exported", "imported"))]:
        content = path.read_bytes()
        assert b"\r" not in content and "猫".encode() in content, path


def test_root_works_or_says_why_not(capsys):
    status = main(["root", "clone"])
    refused = "not-on-windows" in capsys.readouterr().err
    assert (status, refused, os.path.exists("clone")) == (
        (1, True, False) if sys.platform == "win32" else (0, False, True)
    )


@pytest.mark.parametrize(
    "text",
    [
        r'type: "Data" data_param { source: "data\train" batch_size: 1 }',
        r'type: "ImageData" image_data_param { source: "lists\test.txt" }',
        r'type: "ImageData" image_data_param { source: "list.txt" } transform_param { mean_file: "data\rgb.mean" }',
    ],
)
def test_a_backslash_that_became_an_escape_is_explained(text, pictures):
    write("list.txt", f"{pictures[0]} 0\n")
    write("slip.prototxt", f'layer {{ name: "rows" top: "x" top: "y" {text} }}')
    with pytest.raises(Diagnostic) as caught:
        caffe.Net("slip.prototxt", caffe.TEST).forward()
    assert "control character" in caught.value.help
