"""Prototxt as people write it, and what is said when it is wrong."""

import csv
import math

import pytest

from caffec import grammar
from caffec.diagnostics import Diagnostic
from caffec.grammar import parse_file, parse_text
from caffec.proto import to_text

NET = 'name: "n"  # the net\nlayer {\n  name: "a"\n  bottom: "x"\n  bottom: "y"\n}\n'


def net(text):
    return parse_text(text, "NetParameter").message


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("name: 'a' \"b\"\n'c'", 'name: "abc"'),
        (r'name: "\101\x42\u00e9\303\251\ud83d\ude00\U0001F600\?\'"', 'name: "ABéé😀😀?\'"'),
        ('name: "a#b" # c', 'name: "a#b"'),
        ("layer: < top: ['a', 'b']; >, layer [{}, <>]", 'layer { top: "a" top: "b" } layer {} layer {}'),
        ("layer: [{}] input: []", "layer {}"),
        ("input_dim: [010, 0x1F, - 3, -0]", "input_dim: 8 input_dim: 31 input_dim: -3 input_dim: 0"),
        ("layer { loss_weight: [1e-1f, .5, 2., 3F, 1E+2] }", "layer { loss_weight: [0.1, 0.5, 2, 3, 100] }"),
        ("layer { propagate_down: [True, t, 1, f, 0] }", "layer { propagate_down: [t, t, t, false, false] }"),
        ("state { phase: 0 }", "state { phase: TRAIN }"),
        ('name:\u00a0"a"\u200b', 'name: "a"'),
    ],
)
def test_spellings_agree(written, plain):
    assert net(written) == net(plain)


def test_values_and_presence():
    layer = net("layer { loss_weight: [-inf, Infinity, 1e40, nan] scale_param { filler {} } }").layer[0]
    assert layer.loss_weight[:3] == [-math.inf, math.inf, math.inf] and math.isnan(layer.loss_weight[3])
    assert layer.scale_param.HasField("filler")
    assert parse_text(r'data: "\377\0"', "Datum").message.data == b"\xff\0"
    assert to_text(net('name: "é"')) == 'name: "é"\n'


def test_a_scalar_is_at_its_value_and_a_message_at_its_name():
    origin = parse_text(NET, "NetParameter", "n.prototxt").origin
    assert str(origin.at("layer", 0).span) == "n.prototxt:2:1"
    span = origin.at("layer", 0, "bottom", 1).span
    assert (span.line, span.column, span.length) == (5, 11, 3)


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + NET.encode(),
        NET.replace("\n", "\r\n").encode(),
        NET.replace("\n", "\r").encode(),
        NET.rstrip().encode(),
        (NET + "# the end").encode(),
        NET.replace("the net", "网络").encode("gbk"),
        NET.replace("the net", "réseau\x85name: 1").encode("latin-1"),
    ],
)
def test_files_as_editors_save_them(tmp_path, saved):
    (tmp_path / "n").write_bytes(saved)
    document = parse_file(tmp_path / "n", "NetParameter")
    assert document.message == net(NET)
    assert document.origin.at("layer", 0, "name").span.line == 3


@pytest.mark.parametrize(
    ("text", "code", "column", "words"),
    [
        ("layer { botom: 'a' }", "unknown-field", 9, 'did you mean "bottom"'),
        ("layer { convolution_parm {} }", "unknown-field", 9, 'did you mean "convolution_param"'),
        ("layer { conv_param {} }", "unknown-field", 9, 'did you mean "convolution_param"'),
        ("layer { quantum_param {} }", "unknown-field", 9, "fork of Caffe"),
        ("layer { type: 'Embed' num_output: 1 }", "unknown-field", 23, "inside embed_param { }"),
        ("layer { relu_param { top: 'a' } }", "unknown-field", 22, "enclosing LayerParameter"),
        ("layer { blobs_lr: 1 }", "unknown-field", 9, "lr_mult"),
        ("[caffe.extra] { }", "unknown-field", 1, "[caffe.extra]"),
        ("state { phase: Train }", "unknown-enum", 16, 'did you mean "TRAIN"'),
        ("state { phase: 99999999999 }", "unknown-enum", 16, "TRAIN, TEST"),
        ("state { phase: 'TEST' }", "wrong-type", 16, "no quotes"),
        ("layers { type: 'ReLU' }", "wrong-type", 16, "old format"),
        ("layer { type: ReLU }", "wrong-type", 15, 'write "ReLU"'),
        ("name: 'a' name: 'b'", "repeated-field", 11, "first given at <text>:1:7"),
        ("name: ['a']", "wrong-type", 7, "not a list"),
        ("input_dim: 2.0", "wrong-type", 12, "write 2"),
        ("input_dim: 1e999", "wrong-type", 12, "an integer"),
        ("input_dim: 2147483648", "out-of-range", 12, "2147483647"),
        ("input_dim: " + "9" * 5000, "wrong-type", 12, "an integer"),
        ("layer { pooling_param { pad: -1 } }", "out-of-range", 30, "from 0"),
        ("force_backward: yes", "wrong-type", 17, "true or false"),
        ("layer { loss_weight: 0,5 }", "syntax", 24, "decimal with a point"),
        ("layer { loss_weight: 1.2.3 }", "wrong-type", 22, "1.2.3"),
        ("layer: 3", "wrong-type", 8, "takes a block"),
        ("name { }", "wrong-type", 6, "not a block"),
        ("layer { clip_param { min: 0 } }", "missing-field", 9, "max"),
        ("layer { relu_param { } layer { }", "unclosed-brace", 7, "never closed"),
        ("layer { } }", "unmatched-brace", 11, "closes nothing"),
        ("layer { >", "unmatched-brace", 9, 'write "}"'),
        ('name: "a\n"', "unclosed-string", 7, "never closed"),
        ("name: \u201ca\u201d", "smart-quote", 7, "straight quote"),
        (r'name: "C:\data"', "bad-escape", 7, "backslash"),
        (r'name: "\351"', "bad-encoding", 7, "UTF-8"),
        (r'name: "\ud83d"', "bad-encoding", 7, "UTF-16"),
        ("name = 'a'", "syntax", 6, "name: value"),
        ("name 'a'", "syntax", 6, 'expected ":" or "{"'),
        ("layer { name: }", "syntax", 15, "expected a value"),
        ("name:", "syntax", 5, "the end of the file"),
        ("// comment", "syntax", 1, '"#"'),
        ("net: 'a' base_lr: 1", "solver-as-net", 1, "describes a solver"),
        ("a {" * 100_000, "too-deep", 3, "100 deep"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_give_place_cause_and_help(text, code, column, words):
    with pytest.raises(Diagnostic) as raised:
        net(text)
    error = raised.value
    assert (error.code, error.span.line, error.span.column) == (code, 1, column)
    assert words in str(error) and error.help


def test_a_net_given_as_a_solver():
    with pytest.raises(Diagnostic, match="net-as-solver"):
        parse_text(NET, "SolverParameter")


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "empty-file"),
        (NET.encode("utf-16"), "bad-encoding"),
        (b"\x0a\x01n\xa2\x06\x04\0\0\0\0", "binary-file"),
        (b"\n<!DOCTYPE html>", "html-file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "lfs-pointer"),
        (b" " * 1001, "file-too-large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_file(tmp_path, monkeypatch, content, code):
    monkeypatch.setattr(grammar, "MAX_CHARACTERS", 1000)
    (tmp_path / "n").write_bytes(content)
    with pytest.raises(Diagnostic, match=code):
        parse_file(tmp_path / "n", "NetParameter")


def test_missing_file_and_folder(tmp_path):
    (tmp_path / "deploy.prototxt").touch()
    with pytest.raises(Diagnostic, match=r'did you mean "deploy\.prototxt"'):
        parse_file(tmp_path / "deploy.protoxt", "NetParameter")
    with pytest.raises(Diagnostic, match="unreadable-file"):
        parse_file(tmp_path, "NetParameter")


def test_published_files_that_caffe_reads_parse_as_protobuf_parses_them(corpus):
    from google.protobuf import text_format

    types = {"net": "NetParameter", "solver": "SolverParameter"}
    with open(corpus / "MANIFEST.tsv") as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if row["kind"] in types]
    readable = [row for row in rows if row["caffe_1_0"] in ("ok", "parses")]
    assert readable
    for row in readable:
        document = parse_file(corpus / row["file"], types[row["kind"]])
        expected = text_format.Parse(document.origin.span.source.text, type(document.message)())
        assert document.message == expected, row["file"]
