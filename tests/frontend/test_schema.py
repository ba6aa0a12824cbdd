"""The schema's messages, and extending them."""

import subprocess
import sys

import pytest
from google.protobuf import message_factory, text_format

from caffec import proto
from caffec.diagnostics import Diagnostic

EXTENSION = """
    WobbleParameter
        enum Mode: GENTLE WILD=5 WILDER
        1 order: uint32[]
        mode: Mode = WILDER
        label: string = "two words"
    LayerParameter
        wobble_param: WobbleParameter
    PoolingParameter
        enum Engine: WOBBLY
        900 wobble: bool = true
"""


def layer_of(schema, text=""):
    descriptor = schema.file_descriptor().message_types_by_name["LayerParameter"]
    return text_format.Parse(text, message_factory.GetMessageClass(descriptor)())


def test_messages_have_caffes_defaults_presence_and_encoding():
    layer = proto.new("LayerParameter", name="a", pooling_param={"kernel_size": 2})
    assert layer.DESCRIPTOR.full_name == "caffe.LayerParameter"
    assert layer.pooling_param.stride == 1 and not layer.pooling_param.HasField("stride")
    assert proto.enum_name(layer.eltwise_param, "operation") == "SUM"
    assert layer.SerializeToString() == b"\x0a\x01a\xca\x07\x02\x10\x02"
    assert proto.new("BlobShape", dim=[2, 3]).SerializeToString() == b"\x0a\x02\x02\x03"


def test_unknown_message_is_a_diagnostic():
    with pytest.raises(Diagnostic, match='did you mean "Datum"'):
        proto.new("Datun")


@pytest.mark.parametrize("already_built", [False, True])
def test_extension_adds_messages_fields_and_enum_values(already_built):
    schema = proto.Schema()
    if already_built:
        schema.file_descriptor()
    schema.extend(EXTENSION)
    schema.extend(EXTENSION)
    layer = layer_of(schema, "wobble_param { order: [1, 0] } pooling_param { engine: WOBBLY }")
    settings = layer.wobble_param
    assert (list(settings.order), settings.mode, settings.label) == ([1, 0], 6, "two words")
    assert layer.pooling_param.wobble is True and layer.pooling_param.engine == 3


def test_chosen_numbers_do_not_depend_on_other_extensions():
    alone, crowded = proto.Schema(), proto.Schema()
    crowded.extend("LayerParameter\n  other: int32")
    for schema in (alone, crowded):
        schema.extend(EXTENSION)
    text = "wobble_param { mode: WILD }"
    assert layer_of(alone, text).SerializeToString() == layer_of(crowded, text).SerializeToString()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("LayerParameter\n  name: int32", "already has the field"),
        ("LayerParameter\n  1 other: int32", "number"),
        ("LayerParameter\n  other: Missing", "unknown type"),
        ("LayerParameter\n  other: int32 = many", "default"),
        ("LayerParameter\nother: int32", "indented field"),
        ("enum Phase: VALIDATE=1", "clashes"),
    ],
)
def test_bad_extension_is_refused_and_leaves_the_schema_usable(text, cause):
    schema = proto.Schema()
    schema.file_descriptor()
    with pytest.raises(Diagnostic, match=cause):
        schema.extend(text)
    schema.extend(EXTENSION)
    assert layer_of(schema, 'name: "a"').name == "a"


def test_importing_builds_no_descriptors():
    script = """
import caffec.grammar.upgrade, caffec.layers, caffec.proto, caffec.formats.weights
from caffec.cli.main import main
main(["--help"])
assert caffec.proto._schema._file is None
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
