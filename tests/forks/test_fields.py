"""The forks' fields in binary files, beside plugins, and in messages."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffec
from caffec import proto
from caffec.formats import wire
from caffec.formats.blobs import encode_blob
from caffec.registry import Registry
from tests.forks.nets import input_layer, layer, open_net, prototxt

ROOT = str(Path(caffec.__file__).parents[1])


@pytest.mark.parametrize(
    ("message", "field", "number"),
    [
        ("LayerParameter", "roi_pooling_param", 8266711),
        ("LayerParameter", "smooth_l1_loss_param", 8266712),
        ("LayerParameter", "psroi_pooling_param", 10001),
        ("LayerParameter", "shuffle_channel_param", 164),
        ("LayerParameter", "relu6_param", 211),
        ("LayerParameter", "bn_param", 152),
        ("LayerParameter", "upsample_param", 150),
        ("LayerParameter", "crop_center_param", 149),
        ("CropCenterParameter", "crop_size", 2),
        ("DropoutParameter", "scale_train", 2),
        ("DetectionOutputParameter", "clip", 1000),
    ],
)
def test_field_has_its_forks_number(message, field, number):
    assert proto.message_class(message).DESCRIPTOR.fields_by_name[field].number == number


def test_plugin_may_take_a_forks_number_or_declare_its_field():
    schema = proto.Schema()
    schema.extend("LayerParameter\n  150 mine: int32\nDropoutParameter\n  9 scale_train: bool = true")
    messages = schema.file_descriptor().message_types_by_name
    assert messages["LayerParameter"].fields_by_number[150].name == "mine"
    assert "upsample_param" in messages["LayerParameter"].fields_by_name
    assert messages["DropoutParameter"].fields_by_name["scale_train"].number == 9
    with pytest.raises(caffec.Diagnostic, match="already has the field"):
        schema.extend("LayerParameter\n  bn_param: int32")


def test_plugin_may_declare_a_forks_enum_values():
    schema = proto.Schema()
    schema.extend("PoolingParameter\n  enum Engine: MKL2017=3 MKLDNN")
    engines = schema.file_descriptor().message_types_by_name["PoolingParameter"].enum_values_by_name
    assert [engines[name].number for name in ("MKL2017", "MKLDNN")] == [3, 4]


def test_schema_needs_no_layers():
    script = "import sys, caffec.proto; caffec.proto.new('BNParameter'); assert 'caffec.layers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_unknown_field_is_not_to_be_removed():
    with pytest.raises(caffec.Diagnostic) as caught:
        open_net(input_layer("x", 1, 1, 4, 4) + layer("y", "Convolution", "x", "convolution_param { hole: 2 }"))
    assert "fork" in caught.value.help and "remove" not in caught.value.help


@pytest.mark.parametrize(
    ("text", "fork"),
    [
        (layer("y", "MultiStageMeanfield", "x"), "CRF-RNN"),
        (layer("y", "BoxOutput", "x", "box_output_param { fg_thr: -5 }"), "MS-CNN"),
        (layer("y", "ReLU", "x", "quantization_param { bw_params: 8 }"), "Intel Caffe"),
        (layer("y", "SoftmaxWithLoss", "x x", "loss_param { label_smoothing: 0.1 }"), "NVCaffe"),
        ('layers { name: "y" type: MAT_WRITE bottom: "x" }', "DeepLab"),
    ],
)
def test_error_names_the_fork(text, fork):
    with pytest.raises(caffec.Diagnostic) as caught:
        open_net('input: "x" input_shape { dim: [1, 1, 4, 4] }' + text)
    assert f"comes from {fork}" in caught.value.help


def test_plugin_replaces_a_forks_layer_and_its_fields():
    script = """
import caffe, caffec.proto
from caffec.layers import Expansion, layer

caffec.proto.extend("ReorgParameter\\n  1 stride: uint32 = 3\\nLayerParameter\\n  301 reorg_param: ReorgParameter")
layer("Reorg")(lambda site, x: Expansion(x + site.message.reorg_param.stride))
assert caffe.Net("net.prototxt", caffe.TEST).forward()["y"] == 3
"""
    prototxt(input_layer("x", 1) + layer("y", "Reorg", "x"))
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[0] = {ROOT!r}\n{script}"], check=True)


def test_only_a_forks_entry_gives_way_and_only_once():
    registry = Registry("thing")
    registry.add("fork's", 1, replaceable=True)
    registry.add("fork's", 2)
    assert registry.get("fork's") == 2
    with pytest.raises(caffec.Diagnostic, match="twice"):
        registry.add("fork's", 3)


def test_weights_load_whatever_their_layers_settings_mean_here():
    # NVCaffe's forward_type is a number at 145, which is a block in BVLC. CTPN's lstm_param is at BVLC's elu_param.
    settings = [*wire.integer_field(145, 1), *wire.nested_field(140, [b"\x0a\xff"])]
    weights = np.float32([[1, 2, 3]])
    stored = [*wire.text_field(1, "y"), *settings, *wire.nested_field(7, encode_blob(weights))]
    Path("fork.caffemodel").write_bytes(b"".join(wire.nested_field(100, stored)))
    product = layer(
        "y", "InnerProduct", "x", "forward_type: FLOAT inner_product_param { num_output: 1 bias_term: false }"
    )
    net = open_net(input_layer("x", 1, 3) + product, weights="fork.caffemodel")
    assert np.array_equal(net.params["y"][0].data, weights)
