"""Running the part of a net that caffec knows: `--outputs`, and `--shape` in place of a data layer."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffec
from caffec.api.planning import read_plan
from caffec.runtime.loading import save_weights
from tests.compiler.nets import build, conv, dense, given, layer
from tests.training import samples
from tests.training.samples import assert_close, refusal

X = np.random.default_rng(0).standard_normal((2, 3, 4, 4)).astype(np.float32)
INPUT = given("data", *X.shape)
SCALE = 'scale_param { filler { type: "gaussian" } }'
BODY = conv("a", "data") + layer("scale", "Scale", "a", fields=SCALE) + layer("relu", "ReLU", "scale", "scale")
BODY += dense("fc", "scale")
HEAD = layer("head", "Secret", "fc label", fields="secret_param { depth: 3 }") + dense("after", "head")
DATA_LAYERS = {
    "type": layer("feed", "SecretData", "", "data label", "secret_data_param { source: 'x' }"),
    "field": layer("feed", "Data", "", "data label", "transform_param { jitter: 3 }"),
    "module": layer("feed", "Python", "", "data label", "python_param { module: 'not_here.layers' layer: 'Feed' }"),
}


@pytest.fixture
def expected():
    net = build(INPUT + BODY, optimize=False)
    save_weights(net, "w.caffemodel")
    Path("net.prototxt").write_text(DATA_LAYERS["type"] + BODY + HEAD)
    return net.forward({"data": X}, observe=["a", "fc"]).blobs


@pytest.mark.parametrize("kind", DATA_LAYERS)
def test_a_net_runs_without_its_private_ends(expected, kind):
    Path("net.prototxt").write_text(DATA_LAYERS[kind] + BODY + HEAD)
    line = "compile net.prototxt --weights w.caffemodel --outputs fc,a --shape data=2,3,4,4 -O0"
    assert samples.caffec(line) == 0
    model = pickle.loads(pickle.dumps(caffec.load("net.plan")))
    assert (model.inputs, model.outputs) == ({"data": X.shape}, ["fc", "a"])
    assert_close(list(model.run({"data": X}).values()), [expected["fc"], expected["a"]])


@pytest.mark.parametrize("kind", DATA_LAYERS)
def test_a_shape_alone_replaces_a_data_layer_but_gives_nothing_to_train_on(expected, kind, capsys):
    Path("net.prototxt").write_text(DATA_LAYERS[kind] + BODY + layer("loss", "SoftmaxWithLoss", "fc label"))
    assert samples.caffec("compile net.prototxt --weights w.caffemodel --shape data=2,3,4,4 -O0") == 0
    assert caffec.load("net.plan").inputs == {"data": X.shape, "label": (2,)}
    for job in ("train", "test"):
        assert samples.caffec(f"run net.plan {job} --iterations 1") == 1
        assert 'only a shape stands for the layer "feed"' in capsys.readouterr().err


def test_a_cut_plan_runs_without_the_compiler_and_keeps_only_its_weights(expected):
    caffec.compile("net.prototxt", weights="w.caffemodel", outputs="a", shapes={"data": X.shape}, optimize=False).save(
        "a.plan"
    )
    assert [each.name for each in read_plan("a.plan").weights[0].layers] == ["a"]
    script = "import caffec, numpy, sys; caffec.load('a.plan').run({'data': numpy.ones((2, 3, 4, 4))})"
    subprocess.run([sys.executable, "-c", script + "; assert 'caffec.compiler' not in sys.modules"], check=True)


def test_both_exports_take_the_cut(expected):
    onnxruntime = pytest.importorskip("onnxruntime")
    for name in ("out.onnx", "out.prototxt"):
        line = f"export net.prototxt --weights w.caffemodel --outputs a,fc --shape data=2,3,4,4 -o {name}"
        assert samples.caffec(line) == 0
    assert_close(onnxruntime.InferenceSession("out.onnx").run(None, {"data": X}), list(expected.values()))
    # The Scale layer must not be folded into the blob that was asked for.
    blobs = caffec.load("out.prototxt", weights="out.caffemodel").run({"data": X}, ["a", "fc"])
    assert_close(list(blobs.values()), list(expected.values()))


def test_inputs_that_only_the_head_reads_are_dropped():
    inputs = 'input: "rois" input_shape { dim: [1, 5] } input: "data" input_shape { dim: [2, 3, 4, 4] }\n'
    Path("net.prototxt").write_text(inputs + BODY + layer("head", "Secret", "fc rois"))
    assert caffec.load("net.prototxt", outputs=["fc"]).inputs == {"data": X.shape}


def test_a_layer_keeps_the_meaning_that_a_cut_neighbour_gave_it():
    norms = layer("first", "BN", "data") + layer("second", "BN", "first", fields="bn_param { bn_mode: INFERENCE }")
    Path("net.prototxt").write_text(INPUT + norms + layer("out", "TanH", "first"))
    whole = caffec.load("net.prototxt").run({"data": X}, "first")
    caffec.compile("net.prototxt", outputs=["out"]).save("net.plan")
    # Another blob than the output makes the plan compile again.
    assert_close([caffec.load("net.plan").run({"data": X}, "first")["first"]], [whole["first"]])


@pytest.mark.parametrize(
    ("net", "keywords", "code", "words"),
    [
        (INPUT + BODY + HEAD, {}, "unknown-field", "--outputs fc,label"),
        (INPUT + BODY + layer("head", "Secret", "fc"), {}, "unknown-layer-type", "--outputs fc"),
        (DATA_LAYERS["type"] + BODY, {"outputs": ["fc"]}, "unknown-field", "--shape data=N,C,H,W"),
        (INPUT + BODY + HEAD, {"shapes": {"data": X.shape}}, "unknown-field", "secret_param"),
        (INPUT + conv("a", "data", fields="odd: 1"), {"outputs": ["a"]}, "unknown-field", '"odd"'),
        (INPUT + BODY + HEAD + "odd: 1", {"outputs": ["a"]}, "unknown-field", '"odd"'),
        (INPUT + BODY, {"outputs": ["relu"]}, "unknown-blob", 'whose top is "scale"'),
        (INPUT + BODY, {"outputs": ["scal"]}, "unknown-blob", 'did you mean "scale"'),
    ],
)
def test_what_would_run_is_still_judged(net, keywords, code, words):
    Path("net.prototxt").write_text(net)
    problem = refusal(caffec.compile, "net.prototxt", **keywords)
    assert problem.code == code and words in str(problem)


def test_an_old_format_net_is_cut_before_its_unknown_type():
    old = 'layers { name: "r" type: RELU bottom: "x" top: "r" } layers { name: "s" type: SECRET bottom: "r" top: "s" }'
    Path("net.prototxt").write_text('input: "x" input_dim: [2, 3, 4, 4] ' + old)
    assert_close([caffec.load("net.prototxt", outputs=["r"]).run({"x": X})["r"]], [X.clip(0)])
