"""The passes over layers, on their printed IR."""

import json
import subprocess

import pytest

from caffec.layers import layer_types
from tests.compiler.nets import build, dense, given, layer

# What layer_type_list() gives in Caffe 1.0.0.
CAFFE_TYPES = """
    AbsVal Accuracy ArgMax BNLL BatchNorm BatchReindex Bias Concat ContrastiveLoss Convolution Crop Data
    Deconvolution Dropout DummyData ELU Eltwise Embed EuclideanLoss Exp Filter Flatten HDF5Data HDF5Output
    HingeLoss Im2col ImageData InfogainLoss InnerProduct Input LRN LSTM LSTMUnit Log MVN MemoryData
    MultinomialLogisticLoss PReLU Parameter Pooling Power Python RNN ReLU Reduction Reshape SPP Scale Sigmoid
    SigmoidCrossEntropyLoss Silence Slice Softmax SoftmaxWithLoss Split TanH Threshold Tile WindowData
"""

FAN_OUT = (
    given("data", 2, 4)
    + dense("ip", "data", 4)
    + layer("relu", "ReLU", "ip", "ip")
    + layer("cut", "Slice", "ip", "left right")
    + layer("sum", "Eltwise", "ip data")
    + layer("twice", "Concat", "right right", fields="loss_weight: 0.5")
    + layer("end", "TanH", "twice")
)


def printed(text, after, **state):
    texts = {}
    build(text, observe_passes=lambda name, show: texts.update({name: show()}), optimize=False, **state)
    return texts[after]


def ask_caffe(real_caffe, expression, folder):
    script = f"import caffe, json; print(json.dumps({expression}))"
    command = [real_caffe / "bin" / "python", "-I", "-c", script]
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)


def test_every_layer_type_of_caffe_is_registered():
    assert len(set(CAFFE_TYPES.split())) == 59
    assert {*CAFFE_TYPES.split(), "Clip", "Swish"} - set(layer_types) == set()


@pytest.mark.parametrize(
    ("rules", "state", "kept"),
    [
        ("include { phase: TRAIN }", {"phase": "TRAIN"}, True),
        ("include { phase: TRAIN }", {"phase": "TEST"}, False),
        ("exclude { phase: TEST }", {"phase": "TEST"}, False),
        ('exclude { phase: TEST stage: "a" }', {"phase": "TEST"}, True),
        ("include { min_level: 1 max_level: 2 }", {"level": 0}, False),
        ("include { min_level: 1 max_level: 2 }", {"level": 1}, True),
        ("include { min_level: 1 max_level: 2 }", {"level": 2}, True),
        ("include { min_level: 1 max_level: 2 }", {"level": 3}, False),
        ('include { stage: "a" stage: "b" }', {"stages": ("a",)}, False),
        ('include { stage: "a" stage: "b" }', {"stages": ("b", "c", "a")}, True),
        ('include { stage: "a" } include { stage: "b" }', {"stages": ("b",)}, True),
        ('include { not_stage: "a" }', {"stages": ("a", "b")}, False),
        ('include { not_stage: "a" }', {"stages": ("b",)}, True),
        ('exclude { stage: "a" } exclude { min_level: 1 }', {"level": 1}, False),
    ],
)
def test_rules_filter_layers(rules, state, kept):
    text = printed(given("data", 2) + layer("act", "TanH", "data", fields=rules), "filter", **state)
    assert ('"act" = TanH "act"("data")' in text) == kept


def test_splits_have_caffes_names():
    assert printed(FAN_OUT, "splits").splitlines()[1:-1] == [
        '  "data" = Input "data"()',
        '  "data_data_0_split_0", "data_data_0_split_1" = Split "data_data_0_split"("data")',
        '  "ip" = InnerProduct "ip"("data_data_0_split_0")',
        '  "ip" = ReLU "relu"("ip")',
        '  "ip_relu_0_split_0", "ip_relu_0_split_1" = Split "ip_relu_0_split"("ip")',
        '  "left", "right" = Slice "cut"("ip_relu_0_split_0")',
        '  "right_cut_1_split_0", "right_cut_1_split_1" = Split "right_cut_1_split"("right")',
        '  "sum" = Eltwise "sum"("ip_relu_0_split_1", "data_data_0_split_1")',
        '  "twice" = Concat "twice"("right_cut_1_split_0", "right_cut_1_split_1")',
        '  "twice_twice_0_split_0", "twice_twice_0_split_1" = Split "twice_twice_0_split"("twice") loss_weight=0.5,0',
        '  "end" = TanH "end"("twice_twice_0_split_1")',
    ]


def test_real_caffe_has_these_types_and_makes_these_splits(real_caffe, tmp_path):
    (tmp_path / "net.prototxt").write_text(FAN_OUT)
    names = "(lambda net: [list(net._layer_names), list(net.blobs), net.outputs])(caffe.Net('net.prototxt', 1))"
    types, (layers, blobs, outputs) = ask_caffe(real_caffe, f"[list(caffe.layer_type_list()), {names}]", tmp_path)
    assert sorted(types) == sorted(CAFFE_TYPES.split())
    net = build(FAN_OUT, optimize=False)
    assert [each.name for each in net.graph.layers] == layers
    assert list(net.info.blob_shapes) == blobs
    assert net.graph.outputs == outputs


def test_outputs_are_sorted_bytewise_and_leave_out_automatic_tops():
    tops = "".join(layer(name, "TanH", "data") for name in ("b", "a10", "Z", "a2"))
    net = build(given("data", 2, 2) + tops + layer("loss", "EuclideanLoss", "data data", ""), optimize=False)
    assert net.graph.outputs == ["Z", "a10", "a2", "b"]


def test_backward_runs_only_from_trainable_params_to_a_loss():
    text = (
        given("data", 2, 3)
        + dense("frozen", "data", fields="param { lr_mult: 0 } param { lr_mult: 0 }")
        + dense("cut_off", "frozen")
        + dense("learns", "cut_off", fields="propagate_down: false")
        + layer("act", "TanH", "learns", fields="loss_weight: 1")
        + dense("no_loss", "data")
    )
    net = build(text, "TRAIN", optimize=False)
    running = [each.name for each, runs in zip(net.graph.layers, net.info.backward.layers, strict=True) if runs]
    assert running == ["learns", "act"]
