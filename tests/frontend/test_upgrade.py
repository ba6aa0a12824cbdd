"""Old nets and solvers become today's, as Caffe's tools make them."""

import csv
import subprocess

import pytest

from caffec.cli.main import main
from caffec.diagnostics import Diagnostic
from caffec.formats.weights import read_net_message
from caffec.grammar import parse_file, parse_text
from caffec.grammar.upgrade import upgrade_net, upgrade_solver
from caffec.proto import is_repeated, message_class, new, to_text

V0 = """input: "data" input_dim: [1, 3, 8, 8]
layers { layer { name: "pad" type: "padding" pad: 2 } bottom: "data" top: "padded" }
layers { layer { name: "conv" type: "conv" num_output: 4 kernelsize: 3 biasterm: false blobs_lr: 2
                 weight_filler { type: "xavier" } blobs { num: 1 channels: 1 height: 1 width: 1 data: 5 } }
         bottom: "padded" top: "conv" }
layers { layer { name: "pool" type: "pool" pool: AVE kernelsize: 2 stride: 2 } bottom: "conv" top: "pool" }
layers { layer { name: "in" type: "images" source: "l" batchsize: 2 cropsize: 4 shuffle_images: true }
         top: "i" }
"""
V0_UPGRADED = """
layer { name: "input" type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv" param { lr_mult: 2 }
        blobs { num: 1 channels: 1 height: 1 width: 1 data: 5 }
        convolution_param { num_output: 4 kernel_size: 3 pad: 2 bias_term: false
                            weight_filler { type: "xavier" } } }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool"
        pooling_param { pool: AVE kernel_size: 2 stride: 2 } }
layer { name: "in" type: "ImageData" top: "i" transform_param { crop_size: 4 }
        image_data_param { source: "l" batch_size: 2 shuffle: true } }
"""
V1 = """
layers { name: "d" type: DATA data_param { source: "db" scale: 0.5 } transform_param { mirror: true } }
layers { name: "l" type: SOFTMAX_LOSS param: "w" blobs_lr: [1, 2] weight_decay: 0 blob_share_mode: PERMISSIVE
         include { phase: TEST } loss_weight: 2 }
"""
V1_UPGRADED = """
layer { name: "d" type: "Data" data_param { source: "db" } transform_param { mirror: true scale: 0.5 } }
layer { name: "l" type: "SoftmaxWithLoss" include { phase: TEST } loss_weight: 2
        param { name: "w" lr_mult: 1 decay_mult: 0 share_mode: PERMISSIVE } param { lr_mult: 2 } }
"""
ZERO = "lr_mult: 0 decay_mult: 0"
NETS = [
    (V0, V0_UPGRADED),
    (V1, V1_UPGRADED),
    ('input: "a" layer { name: "l" }', 'layer { name: "l" }'),
    (
        'input: ["a", "b"] input_shape { dim: 1 } input_shape { }',
        'layer { name: "input" type: "Input" top: ["a", "b"] input_param { shape { dim: 1 } shape { } } }',
    ),
    (
        'layer { type: "BatchNorm" param { name: "m" } param { lr_mult: 1 } param { } }',
        f'layer {{ type: "BatchNorm" param {{ name: "m" {ZERO} }} param {{ {ZERO} }} param {{ {ZERO} }} }}',
    ),
    ('layer { type: "Data" data_param { scale: 2 } }',) * 2,
]


def net(text):
    return parse_text(text, "NetParameter")


def text_at(document, *path):
    span = document.origin.at(*path).span
    return span.line, span.source.text.split("\n")[span.line - 1][span.column - 1 :][: span.length]


@pytest.mark.parametrize(("old", "expected"), NETS, ids=range(len(NETS)))
def test_upgrade_is_right_idempotent_and_leaves_its_input(old, expected):
    document = net(old)
    upgraded = upgrade_net(document)
    assert upgraded.message == upgrade_net(upgraded).message == net(expected).message
    assert document.message == net(old).message and document.origin.fields.keys() == net(old).origin.fields.keys()


def test_origins_follow_the_values():
    upgraded = upgrade_net(net(V0))
    assert text_at(upgraded, "layer", 0, "top", 0) == (1, '"data"')
    assert text_at(upgraded, "layer", 0, "input_param", "shape", 0, "dim", 1) == (1, "3")
    assert text_at(upgraded, "layer", 1, "bottom", 0) == (2, '"data"')
    assert text_at(upgraded, "layer", 1, "convolution_param", "pad") == (2, "2")
    assert text_at(upgraded, "layer", 1, "convolution_param", "weight_filler", "type") == (4, '"xavier"')
    assert text_at(upgraded, "layer", 2, "type") == (6, '"pool"')
    upgraded = upgrade_net(net(V1))
    assert text_at(upgraded, "layer", 0, "transform_param", "scale") == (2, "0.5")
    assert text_at(upgraded, "layer", 1, "param", 1, "lr_mult") == (3, "2")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("layers { } layer { }", "mixed-layer-formats"),
        ('input: "a" input_dim: [1, 2, 3]', "bad-input-shape"),
        ('input: ["a", "b"] input_shape { }', "bad-input-shape"),
        ('layers { layer { type: "convv" } }', "unknown-layer-type"),
        (V0.replace('type: "conv"', 'type: "relu"'), "bad-padding-layer"),
    ],
    ids=range(5),
)
def test_nets_that_cannot_be_upgraded(text, code):
    with pytest.raises(Diagnostic, match=code) as raised:
        upgrade_net(net(text))
    assert raised.value.span


def test_what_caffe_ignores_gets_a_warning(caplog):
    upgraded = upgrade_net(net('input: "a" input_dim: [1, 2, 3, 4, 5] layers { layer { type: "relu" pad: 1 } }'))
    assert upgraded.message.layer[0].input_param.shape[0].dim == [1, 2, 3, 4]
    assert "the rest are ignored" in caplog.text and "ignored-field" in caplog.text


def test_solver_type_and_inline_nets():
    text = f"solver_type: RMSPROP train_net_param {{ {V1} }} test_net_param {{ }} test_net_param {{ {V0} }}"
    solver = upgrade_solver(parse_text(text, "SolverParameter"))
    assert solver.message.type == "RMSProp" and not solver.message.HasField("solver_type")
    assert solver.message.train_net_param == net(V1_UPGRADED).message
    assert solver.message.test_net_param[1] == net(V0_UPGRADED).message
    assert text_at(solver, "test_net_param", 1, "layer", 1, "name")[1] == '"conv"'
    with pytest.raises(Diagnostic, match="two-solver-types"):
        upgrade_solver(parse_text('solver_type: SGD type: "SGD"', "SolverParameter"))


def test_the_three_tools_rewrite_a_file_in_place(tmp_path):
    file = tmp_path / "file"
    file.write_text(V1)
    assert main(["upgrade_net_proto_text", str(file), str(file)]) == 0
    assert parse_file(file, "NetParameter").message == net(V1_UPGRADED).message
    file.write_bytes(net(V0).message.SerializeToString())
    assert main(["upgrade_net_proto_binary", str(file), str(file)]) == 0
    assert read_net_message(file) == net(V0_UPGRADED).message
    file.write_text("solver_type: ADAM")
    assert main(["upgrade_solver_proto_text", str(file), str(file)]) == 0
    assert main(["upgrade_net_proto_text", str(file), str(file)]) == 1
    assert file.read_text() == 'type: "Adam"\n'


def assert_caffe_agrees(real_caffe, source, folder):
    tool = real_caffe / "bin" / "upgrade_net_proto_text"
    (folder / "theirs").unlink(missing_ok=True)
    # The tool's status is 1 when it drops a meaningless field, but it still writes the net.
    subprocess.run([tool, source, folder / "theirs"], check=False, capture_output=True)
    theirs = parse_file(folder / "theirs", "NetParameter").message
    assert upgrade_net(parse_file(source, "NetParameter")).message == theirs, source


def test_caffe_agrees_on_every_old_layer_type(real_caffe, tmp_path):
    from caffec.grammar.upgrade import v0

    every_setting = new("V0LayerParameter", weight_filler={}, bias_filler={}, hdf5_output_param={})
    for field in every_setting.DESCRIPTOR.fields:
        if field.name != "type" and not field.message_type and not is_repeated(field):
            setattr(every_setting, field.name, type(field.default_value)(1))
    settings = to_text(every_setting)
    every_v0 = "".join(f'layers {{ layer {{ type: "{kind}" {settings} }} }}' for kind in v0._TYPES)
    # The other numbers are forks'.
    kinds = sorted(kind for kind, number in message_class("V1LayerParameter").LayerType.items() if 0 <= number < 40)
    every_v1 = "".join(f"layers {{ type: {kind} }}" for kind in kinds)
    # V1 runs alone: once any layer has data fields to move, Caffe adds empty blocks to every data layer.
    for text in (V0 + every_v0, V1, every_v1):
        (tmp_path / "old").write_text(text)
        assert_caffe_agrees(real_caffe, tmp_path / "old", tmp_path)


def test_caffe_agrees_on_published_old_nets(real_caffe, corpus, tmp_path):
    with open(corpus / "MANIFEST.tsv") as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if row["kind"] == "net"]
    paths = [corpus / row["file"] for row in rows if row["caffe_1_0"] in ("ok", "parses")]
    old = [path for path in paths if b"layers {" in path.read_bytes()]
    assert old
    for path in old:
        assert_caffe_agrees(real_caffe, path, tmp_path)
