"""`caffec import`: its files, its refusals, its check, and models that are damaged."""

import random
import re
import shlex
import subprocess
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest

import caffec
from caffec.cli.main import main
from caffec.compiler.rewrites.spelling import arithmetic
from caffec.formats.weights import read_weights
from caffec.runtime.opening import read_net
from tests.importers.models import assert_same, model, run_onnx, sample, weights, written

BOTH = ["net.caffemodel", "net.prototxt"]
CONV = "a = Conv(x, w) y = Clip(a, zero, six)"
SETTINGS = {"w": weights(5, 4, 3, 3), "zero": 0, "six": 6}


def run_import(source, *flags, **saving):
    onnx.save(source, "model.onnx", **saving)
    return main(["import", "model.onnx", "-o", "net.prototxt", *flags])


def load():
    return caffec.load("net.prototxt", weights="net.caffemodel")


def test_names_and_shapes_are_kept():
    source = model("y = Conv(x, w) z = Mul(y, other)", outputs="y z", w=weights(5, 4, 3, 3))
    for name, shape in (("other", (5, 1, 1)), ("unread", (2,))):
        source.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    source.graph.node[0].name = "/stem/conv/Conv"
    source.graph.node[1].output[0] = source.graph.output[1].name = 'odd/"name":0'
    assert run_import(source) == 0
    net = load()
    assert net.inputs == {"x": (2, 4, 7, 8), "other": (5, 1, 1), "unread": (2,)}
    feed = {name: weights(*shape) for name, shape in net.inputs.items()}
    assert_same(net.run(feed), run_onnx(source, feed), "net")
    assert [layer.name for layer in read_weights("net.caffemodel") if layer.blobs] == ["stem_conv_Conv"]


def test_free_sizes(capsys):
    assert run_import(model(CONV, ("n", 4, 7, 8), **SETTINGS)) == 0
    assert load().inputs == {"x": (1, 4, 7, 8)}
    assert run_import(model(CONV, ("n", 4, "h", None), **SETTINGS)) == 1
    assert "--shape x=1,4,SIZE,SIZE" in capsys.readouterr().err
    assert run_import(model(CONV, ("n", 4, "h", None), **SETTINGS), "--shape", "x=3,4,9,5") == 0
    assert load().inputs == {"x": (3, 4, 9, 5)}


def test_a_net_that_loses_its_free_batch_says_so(caplog):
    assert run_import(model(CONV, ("n", 4, 7, 8), **SETTINGS)) == 0
    assert "fixed-batch" not in caplog.text
    assert run_import(model("y = Transpose<perm=[1,0,2]>(x)", ("n", 4, 7))) == 0
    assert "fixed-batch" in caplog.text


def test_the_newest_opset():
    source = model(CONV, opset=onnx.defs.onnx_opset_version(), **SETTINGS)
    assert run_import(source) == 0
    assert_same(load().run(sample(source)), run_onnx(model(CONV, **SETTINGS), sample(source)), "net")


def test_refusals_come_at_once_with_a_cut_that_works(capsys):
    nodes = """
        a = Relu(x) b = Transpose<perm=[0,2,3,1]>(a) c = Sigmoid(b) d = Sin(c) y = Cos(d)
        e = Tanh(x) f = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(e) g = NonZero(f) z = Erf(g) kept = Abs(x)
    """
    source = model(nodes, outputs="y z kept")
    assert run_import(source) == 1
    error = capsys.readouterr().err
    assert "6 operators cannot be spelt in the layers allowed: Transpose, Sin, Cos, MaxPool, NonZero, Erf" in error
    assert 'MaxPool has dilations: "f"' in error and "if your toolchain has Permute" in error
    assert not written()
    assert run_import(source, *shlex.split(re.search(r"--outputs [^;\s]+", error)[0])) == 0
    assert load().outputs == ["a", "e", "kept"]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Transpose<perm=[0,2,3,1]>(x)",
        "a = Transpose<perm=[0,2,3,1]>(x) y = Flatten(a)",
        "a = Reshape(x, heads) b = Transpose<perm=[0,1,3,4,2]>(a) y = Sigmoid(b)",
    ],
)
def test_a_general_transpose_needs_permute(nodes, capsys):
    source = model(nodes, heads=[0, 2, 2, 7, 8])
    assert run_import(source) == 1
    assert "Transpose needs a layer of type Permute" in capsys.readouterr().err
    assert run_import(source, "--layers", "bvlc,Permute") == 0
    assert [layer.type for layer in read_net("net.prototxt").message.layer].count("Permute") == 1
    assert_same(load().run(sample(source)), run_onnx(source, sample(source)), nodes)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--layers", "Convolutoin"], 'did you mean "Convolution"'),
        (["--layers", "ReLU"], "Conv needs a layer of type Convolution"),
        (["--outputs", "b"], 'no tensor "b"'),
        (["--shape", "data=1,4,7,8"], 'no input "data"'),
        (["--shape", "x=4,7,8"], "has 4 axes, not 3"),
        (["--shape", "x=1,3,7,8"], "weights do not fit"),
        (["-o", "net.txt"], "end its name in .prototxt"),
    ],
)
def test_bad_flags(flags, words, capsys):
    assert run_import(model(CONV, **SETTINGS), *flags) == 1
    assert words in capsys.readouterr().err
    assert not written()


def test_a_mismatch_leaves_the_old_files(monkeypatch, capsys):
    """Inputs in [0, 1) would never reach this ReLU6's cap."""
    Path("net.prototxt").write_text("old")
    monkeypatch.setattr(arithmetic, "_clip", lambda x, low, high: arithmetic._at_least(x, low))
    assert run_import(model("y = Clip(x, zero, six)", zero=0, six=6)) == 1
    assert "error[import-mismatch]" in capsys.readouterr().err
    assert written() == ["net.prototxt"] and Path("net.prototxt").read_text() == "old"


def save_with_external_data(location=None):
    Path("folder").mkdir()
    source = model(CONV, **SETTINGS)
    onnx.save(source, "folder/model.onnx", save_as_external_data=True, location="data", size_threshold=100)
    if location:
        source.graph.initializer[0].external_data[0].value = location
        Path("folder/model.onnx").write_bytes(source.SerializeToString())
    return ["import", "folder/model.onnx", "-o", "net.prototxt"]


def test_external_data(capsys):
    command = save_with_external_data()
    assert main(command) == 0 and written() == BOTH
    Path("folder/data").write_bytes(b"short")
    assert main(command) == 1
    assert "its external data cannot be read" in capsys.readouterr().err
    Path("folder/data").unlink()
    assert main(command) == 1
    assert "error[missing-file]" in capsys.readouterr().err


@pytest.mark.parametrize("location", ["../data", "{}/data", "link"])
def test_external_data_outside_the_folder(location, capsys):
    command = save_with_external_data(location.format(Path.cwd()))
    Path("folder/data").rename("data")
    Path("folder/link").symlink_to("../data")
    assert main(command) == 1
    assert "error[outside-folder]" in capsys.readouterr().err
    assert not written()


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda data: b"", "empty-file"),
        (lambda data: data[: len(data) // 2], "truncated-file"),
        (lambda data: data[:2], "damaged-file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "lfs-pointer"),
        (lambda data: data.replace(b"six", b"sex", 1), "damaged-file"),
        (lambda data: data.replace(b"six", b"s\xffx"), "damaged-file"),
    ],
)
def test_a_damaged_file(change, code, capsys):
    Path("model.onnx").write_bytes(change(model(CONV, **SETTINGS).SerializeToString()))
    assert main(["import", "model.onnx", "-o", "net.prototxt"]) == 1
    assert f"error[{code}]" in capsys.readouterr().err
    assert not written()


def mutant(seed):
    nodes = """
        a = Conv<pads=[1,0,1,1], strides=[1,2]>(x, w) b = AveragePool<kernel_shape=[2,2]>(a) s = Shape<end=1>(b)
        t = Concat<axis=0>(s, rest) c = Reshape(b, t) d = Slice(c, one, rest, one) y = Softmax<axis=1>(d)
    """
    data = bytearray(model(nodes, (1, 1, 5, 6), w=weights(2, 1, 2, 2), rest=[-1], one=[1]).SerializeToString())
    generator = random.Random(seed)
    data[generator.randrange(len(data))] = generator.choice([0, 1, 2, 3, 255, generator.randrange(256)])
    return data


def test_any_changed_byte_gives_a_net_or_a_diagnostic():
    """`main` raises for anything else."""
    statuses = set()
    for seed in range(100):
        Path("model.onnx").write_bytes(mutant(seed))
        statuses.add(main(["import", "model.onnx", "-o", "net.prototxt"]))
    assert statuses == {0, 1}


TUNED = """
    a = Conv<pads=[0,0,1,1], strides=[2,2]>(x, w) b = BatchNormalization(a, ones, zeros, zeros, ones) c = HardSwish(b)
    d = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c) e = Resize<mode="linear">(d, , twice)
    f = Clip(e, zero, six) g = GlobalAveragePool(f) h = Sigmoid(g) i = Mul(f, h) j = Flatten(i)
    y = Gemm<transB=1>(j, v, bias)
"""
DATA = """layer { name: "data" type: "HDF5Data" top: "x" top: "label"
hdf5_data_param { source: "list.txt" batch_size: 16 } }"""
LOSS = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" }'
SOLVER = 'net: "train.prototxt" base_lr: 0.02 momentum: 0.9 lr_policy: "fixed" max_iter: 60 display: 20'


@pytest.mark.parametrize("program", ["caffec", "real_caffe"])
def test_fine_tuning(program, request, capsys):
    """At another batch size than the model's. Its own weights learn, and those of the spellings stay."""
    folder = request.getfixturevalue(program) if program == "real_caffe" else None
    learned = {"w": weights(4, 2, 3, 3), "v": weights(2, 64), "bias": weights(2), "ones": np.ones(4, np.float32)}
    fixed = {"zeros": np.zeros(4, np.float32), "twice": np.float32([1, 1, 2, 2]), "zero": 0, "six": 6}
    assert run_import(model(TUNED, (1, 2, 8, 8), **learned, **fixed)) == 0
    with h5py.File("data.h5", "w") as file:
        file["label"] = labels = np.arange(32, dtype=np.float32) % 2
        file["x"] = weights(32, 2, 8, 8) + np.multiply.outer(labels - 0.5, weights(2, 8, 8)).astype(np.float32) * 3
    Path("list.txt").write_text("data.h5\n")
    body = re.sub(r'layer \{\s*name: "x".*?\n\}', DATA, Path("net.prototxt").read_text(), count=1, flags=re.DOTALL)
    Path("train.prototxt").write_text(body + LOSS)
    Path("solver.prototxt").write_text(f'{SOLVER} weight_decay: 0.01 snapshot_prefix: "tuned"')
    command = ["train", "--solver", "solver.prototxt", "--weights", "net.caffemodel"]
    if folder:
        log = subprocess.run([folder / "bin/caffe", *command], check=True, capture_output=True, text=True).stderr
    else:
        assert main(command) == 0
        log = capsys.readouterr().err
    losses = [float(each) for each in re.findall(r"Iteration \d+.*, loss = (\S+)", log)]
    assert losses[-1] < 0.1 < losses[0]
    before, after = (
        {layer.name: layer.blobs[0].array for layer in read_weights(name) if layer.blobs}
        for name in ("net.caffemodel", "tuned_iter_60.caffemodel")
    )
    moved = {name for name in before if not np.array_equal(before[name], after[name])}
    assert moved == {"a", "b", "b_batchnorm", "y"} and len(before) > len(moved)
