"""The forks' fields in binary files, beside plugins, and in messages."""

import subprocess
import sys

import pytest

import caffec
from caffec import proto
from tests.forks.nets import input_layer, layer, open_net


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


def test_schema_needs_no_layers():
    script = "import sys, caffec.proto; caffec.proto.new('BNParameter'); assert 'caffec.layers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=caffec.__path__[0] + "/..")


def test_unknown_field_is_not_to_be_removed():
    with pytest.raises(caffec.Diagnostic) as caught:
        open_net(input_layer("x", 1, 1, 4, 4) + layer("y", "Convolution", "x", "convolution_param { hole: 2 }"))
    assert "fork" in caught.value.help and "remove" not in caught.value.help
