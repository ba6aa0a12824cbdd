"""The form of exported graphs, the free batch axis, and the check. tests/conformance holds each layer's numbers."""

import csv
import sys
from pathlib import Path

import numpy as np
import pytest

from caffec.api.nets import open_net
from caffec.cli.main import main
from caffec.compiler.rewrites.affine import Filters
from caffec.diagnostics import Diagnostic
from caffec.export.comparison import compare
from caffec.export.onnx import check_export, export_onnx
from caffec.export.onnx.check import Session
from caffec.ir.net import NetState
from caffec.ir.options import Options
from caffec.runtime.loading import load_weights
from caffec.runtime.opening import read_net
from tests.conformance.trial import source_layer
from tests.export.nets import conv, export, layer, normalised, trained
from tests.reference.closeness import assert_close

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


def checked_ops(net):
    exported = export_onnx(net)
    assert check_export(net, exported) < 1e-5
    return " ".join(node.op_type for node in exported.model().graph.node)


def test_a_classifier_has_only_the_usual_ops():
    net = trained(
        conv("a", "data", "pad: 1"),
        normalised("a"),
        layer("relu", "ReLU", "a", "a"),
        layer("sum", "Eltwise", "a data"),
        layer("pool", "Pooling", "sum", None, "pooling_param { kernel_size: 2 stride: 2 }"),
        layer("lrn", "LRN", "pool"),
        normalised("lrn"),
        layer("prelu", "PReLU", "lrn"),
        conv("up", "prelu", "group: 2", "Deconvolution"),
        normalised("up"),
        layer("gate", "Sigmoid", "up"),
        layer("mean", "Pooling", "gate", None, "pooling_param { pool: AVE global_pooling: true }"),
        layer("fc", "InnerProduct", "mean", None, "inner_product_param { num_output: 3 }"),
        normalised("fc"),
        layer("prob", "Softmax", "fc"),
    )
    assert checked_ops(net) == (
        "Conv Relu Add MaxPool LRN BatchNormalization PRelu "
        "ConvTranspose Sigmoid GlobalAveragePool Flatten Gemm Softmax"
    )


def test_a_convolution_with_two_readers_is_computed_once():
    net = trained(conv("a", "data"), normalised("a", "b"), layer("both", "Concat", "a b"))
    assert checked_ops(net) == "Conv BatchNormalization Concat"


def test_the_file_runs_at_any_batch_size():
    net = trained(
        conv("a", "data"),
        layer("rows", "Reshape", "a", None, "reshape_param { shape { dim: -1 dim: 25 } }"),
        layer("tiled", "Tile", "rows", None, "tile_param { axis: 0 tiles: 2 }"),
    )
    assert export("net.onnx") == 0
    model = onnx.load("net.onnx")
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    for batch in (1, 4, 7):
        feed = {"data": np.random.default_rng(batch).random((batch, 4, 7, 7), np.float32)}
        assert_close(Session(model).run(feed), net.forward(feed).blobs, f"batch {batch}")


def test_a_net_that_fixes_its_batch_says_so(caplog):
    trained(layer("flat", "Reshape", "data", None, "reshape_param { shape { dim: 2 dim: 196 } }"))
    assert export("net.onnx") == 0
    assert 'no free batch axis: layer "flat" cannot reshape' in caplog.text
    assert onnx.load("net.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2


def test_an_output_in_place_on_the_input_gets_its_own_name():
    assert export_onnx(trained(layer("relu", "ReLU", "data", "data"))).output_names == {"data": "data_out"}


def test_constant_dummy_data_is_no_input():
    ones = "dummy_data_param { shape { dim: 4 } data_filler { value: 2 } }"
    net = trained(layer("two", "DummyData", "", None, ones), layer("y", "Scale", "data two"))
    assert list(export_onnx(net).inputs) == ["data"]
    assert checked_ops(net) == "Mul"


@pytest.mark.parametrize(
    "settings",
    [
        "code_type: CENTER_SIZE keep_top_k: 7 confidence_threshold: 0.2 nms_param { top_k: 9 nms_threshold: 0.1 }",
        "code_type: CORNER share_location: false background_label_id: -1",
        "code_type: CORNER_SIZE clip: true variance_encoded_in_target: true background_label_id: 1",
        "confidence_threshold: 2",
    ],
)
def test_detection_output(settings):
    sets = 3 if "share_location" in settings else 1
    net = trained(
        layer("loc", "InnerProduct", "data", None, f"inner_product_param {{ num_output: {16 * 4 * sets} }}"),
        layer("conf", "InnerProduct", "data", None, "inner_product_param { num_output: 48 }"),
        layer("tied", "Clip", "conf", None, "clip_param { min: 0 max: 1 }"),
        layer("priors", "PriorBox", "data data", None, "prior_box_param { min_size: 3 }"),
        layer(
            "out", "DetectionOutput", "loc tied priors", None, f"detection_output_param {{ num_classes: 3 {settings} }}"
        ),
        shape=(2, 3, 4, 4),
    )
    assert "NonMaxSuppression" in checked_ops(net)
    assert export_onnx(net).batch.inputs == {"data": 0}


def test_a_mismatch_leaves_the_old_file(monkeypatch, capsys):
    trained(conv("a", "data"), normalised("a"))
    Path("net.onnx").write_text("old")
    monkeypatch.setattr(Filters, "scaled", lambda self, weights, factors: weights)
    assert export("net.onnx") == 1
    assert "error[export-mismatch]" in capsys.readouterr().err
    assert Path("net.onnx").read_text() == "old"


@pytest.mark.parametrize("wrong", [[1, np.nan], [1, np.inf], [1, 2.01], [1, 2, 3]])
def test_what_counts_as_a_mismatch(wrong):
    with pytest.raises(Diagnostic, match="export-mismatch"):
        compare("y", np.array(wrong, float), np.array([1.0, 2.0]))


def test_refusals_name_the_cause(capsys, monkeypatch):
    trained(source_layer("keep", (2,)), layer("chosen", "Filter", "data keep"))
    assert export("net.onnx") == 1
    assert 'layer "chosen" is of type Filter' in capsys.readouterr().err
    trained(conv("a", "data"))
    assert main(["export", "net.prototxt", "-o", "net.onnx"]) == 1
    assert "error[no-weights]" in capsys.readouterr().err
    assert export("net.bin") == 1
    assert "end its name in .onnx" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert export("net.onnx") == 1
    assert "caffec[onnx]" in capsys.readouterr().err
    assert not Path("net.onnx").exists()


def test_every_trained_model_of_the_corpus(corpus):
    with open(corpus / "MANIFEST.tsv") as manifest:
        rows = [
            row for row in csv.DictReader(manifest, delimiter="\t") if row["kind"] == "net" and row["weights"] != "-"
        ]
    assert rows
    for row in rows:
        document = read_net(corpus / row["file"])
        # The nets that read a database are all for CIFAR-10.
        shapes = {"data": (2, 3, 32, 32)} if any(each.type == "Data" for each in document.message.layer) else {}
        net = open_net(document, NetState(), Options(), shapes=shapes)
        load_weights(net, corpus / row["weights"])
        exported = export_onnx(net)
        assert not exported.fixed_because, row["file"]
        assert check_export(net, exported) <= 1e-3, row["file"]


def test_a_sequence_too_long_to_unroll_is_refused():
    cont = source_layer("cont", (5000, 1))
    net = trained(cont, layer("h", "RNN", "data cont", None, "recurrent_param { num_output: 2 }"), shape=(5000, 1, 3))
    with pytest.raises(Diagnostic, match="5,000 time steps"):
        export_onnx(net)


def test_a_recurrent_layer_of_constants_is_evaluated():
    shapes = "shape { dim: [3, 2, 5] } shape { dim: [3, 2] } shape { dim: [1, 2, 4] } data_filler { value: 0.5 }"
    net = trained(
        layer("given", "DummyData", "", "x cont h0", f"dummy_data_param {{ {shapes} }}"),
        layer("h", "RNN", "x cont h0", "h last", "recurrent_param { num_output: 4 expose_hidden: true }"),
        layer("sum", "Eltwise", "data h"),
        shape=(3, 2, 4),
    )
    assert "Gemm" not in checked_ops(net)
