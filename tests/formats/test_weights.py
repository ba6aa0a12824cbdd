"""Caffemodels."""

import csv
import gzip

import h5py
import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from caffec.formats import wire
from caffec.formats.state import SolverSnapshot, read_state, write_state
from caffec.formats.weights import LayerWeights, read_net_message, read_weights, write_weights
from caffec.proto import new

BLOB = {"shape": {"dim": [2]}, "data": [1, 2]}
MODEL = new("NetParameter", name="n", layer=[{"name": "a", "blobs": [BLOB]}]).SerializeToString()
both_formats = pytest.mark.parametrize("hdf5", [False, True])


def layer(name, *arrays, **options):
    return LayerWeights(new("LayerParameter", name=name), [np.array(each, "f4") for each in arrays], **options)


def contents(path):
    return [(each.name, [blob and blob.array.tolist() for blob in each.blobs]) for each in read_weights(path)]


@pytest.mark.parametrize(
    "fields",
    [
        {"layer": [{"name": "a", "blobs": [BLOB]}]},
        {"layers": [{"name": "a", "blobs": [BLOB]}]},
        {"layers": [{"layer": {"name": "a", "blobs": [BLOB]}, "top": ["b"]}]},
    ],
)
def test_every_generation_reads_as_views(tmp_path, fields):
    (tmp_path / "w").write_bytes(new("NetParameter", **fields).SerializeToString())
    assert contents(tmp_path / "w") == [("a", [[1, 2]])]
    assert not read_weights(tmp_path / "w")[0].blobs[0].array.flags.owndata


def test_a_forks_use_of_a_field_number_does_not_matter(tmp_path):
    settings = new("LayerParameter", name="a", blobs=[BLOB]).SerializeToString()
    not_a_convolution_param = wire.text_field(106, "\x07\x07")
    (tmp_path / "w").write_bytes(b"".join(wire.nested_field(100, [settings, *not_a_convolution_param])))
    assert contents(tmp_path / "w") == [("a", [[1, 2]])]
    with pytest.raises(Diagnostic, match="fork"):
        read_net_message(tmp_path / "w")


@both_formats
def test_odd_and_repeated_names_round_trip(tmp_path, hdf5):
    names = [
        "conv1",
        "conv1/bn",
        "conv1/0",
        "conv1%2Fbn#000001",
        "/",
        "",
        ".",
        "a\0b",
        "卷积 1",
        "b",
        "b",
        "b",
    ]
    write_weights(tmp_path / "w", "n", [layer(name, [i], i) for i, name in enumerate(names)], hdf5)
    expected = [(name, [[i], i]) for i, name in enumerate(names)]
    assert sorted(contents(tmp_path / "w"), key=lambda each: each[0]) == sorted(expected)


@both_formats
def test_float64_is_kept(tmp_path, hdf5):
    write_weights(tmp_path / "w", "n", [LayerWeights(new("LayerParameter", name="a"), [np.array([0.1])])], hdf5)
    assert contents(tmp_path / "w") == [("a", [[0.1]])]


def test_protobuf_holds_the_layer_its_diffs_and_shared_blobs(tmp_path):
    message = new("LayerParameter", name="a", type="Bias", blobs=[{"data": [7]}])
    saved = LayerWeights(message, [np.float32([1, 2])], diffs=[np.float32([3, 4])], owned=[False])
    write_weights(tmp_path / "w", "n", [saved])
    expected = {"name": "a", "type": "Bias", "blobs": [BLOB | {"diff": [3, 4]}]}
    assert read_net_message(tmp_path / "w") == new("NetParameter", name="n", layer=[expected])


def test_hdf5_holds_owned_blobs_only(tmp_path):
    saved = layer("a", [1], [2], [3], owned=[False, True, False], diffs=[np.float32([4])] * 3)
    write_weights(tmp_path / "w", "n", [saved], hdf5=True)
    assert contents(tmp_path / "w") == [("a", [None, [2]])] and read_weights(tmp_path / "w")[0].owned_only
    with h5py.File(tmp_path / "w") as file:
        assert list(file["diff/a"]) == ["0", "1", "2"]


def test_nested_hdf5_groups_are_layers_with_slashes(tmp_path):
    with h5py.File(tmp_path / "w", "w") as file:
        file["data/conv/0"], file["data/conv/bn/0"] = [1.0], [2.0]
    assert contents(tmp_path / "w") == [("conv", [[1]]), ("conv/bn", [[2]])]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (bytes(1000), "filled with zeros"),
        (b"\n\n<!DOCTYPE html>\n<html></html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "LFS pointer"),
        (gzip.compress(MODEL), "an archive"),
        (b'name: "net"\nlayer { }\n', "is text"),
        (MODEL[:-3], "truncated"),
        (MODEL[:3], "holds no layers"),
        (MODEL + bytes(10), "not protobuf"),
        (MODEL.replace(b"\x0a\x01\x02", b"\x0a\x01\x03"), 'in layer "a" with 2 values'),
        (b"\x89HDF\r\n\x1a\n" + bytes(20), "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_for_what_they_are(tmp_path, content, words):
    (tmp_path / "w").write_bytes(content)
    with pytest.raises(Diagnostic, match=words):
        read_weights(tmp_path / "w")


def test_missing_file(tmp_path):
    with pytest.raises(Diagnostic, match="missing-file"):
        read_weights(tmp_path / "w")


@both_formats
def test_weights_and_states_are_not_mistaken_for_each_other(tmp_path, hdf5):
    write_weights(tmp_path / "w", "n", [layer("a", [1])], hdf5)
    write_state(tmp_path / "s", SolverSnapshot(1, "w", 0, []), hdf5)
    with pytest.raises(Diagnostic, match="-weights"):
        read_state(tmp_path / "w")
    with pytest.raises(Diagnostic, match="-snapshot"):
        read_weights(tmp_path / "s")


def test_published_weights_and_states_load(corpus):
    with open(corpus / "MANIFEST.tsv") as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    models = [corpus / row["file"] for row in rows if row["kind"] == "weights"]
    states = [corpus / row["file"] for row in rows if row["kind"] == "solverstate"]
    assert models and states
    for path in models:
        stored = sum(blob.array.nbytes for each in read_weights(path) for blob in each.blobs)
        assert stored > path.stat().st_size * 0.8, path
    for path in states:
        state = read_state(path)
        assert f"_iter_{state.iteration}." in path.name and state.history and not state.extra
