"""Every net of BVLC's feed-forward layers comes back from ONNX, and forks' nets are freed from their forks."""

import numpy as np
import pytest

import caffec
from caffec.cli.main import main
from caffec.compiler.net.filter_layers import filter_layers
from caffec.compiler.rewrites.spelling import Vocabulary
from caffec.export.comparison import declared_inputs, sample_inputs
from caffec.ir.net import NetState
from caffec.runtime.loading import save_weights
from caffec.runtime.opening import read_net
from tests.corpus.manifest import for_each_row
from tests.corpus.test_deploy_nets import is_large, make_up_numbers, open_net
from tests.reference.closeness import assert_close

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

FEED_FORWARD = Vocabulary.of(["bvlc"]).types - {"LSTM", "RNN", "Python"}
# Without --full-corpus.
SAMPLE = ("mnist", "cifar10_quick", "det1", "det2")
# For the nets whose data sets are not in the corpus, the shapes to try.
IMAGES = [(1, 28, 28), (3, 32, 32), (2, 28, 28), (3, 227, 227), (3, 224, 224), (3, 299, 299), (4,)]


def opened(path, layers):
    """With a batch of 2 for its data layers."""
    tops = [top for layer in layers if layer.type.endswith("Data") and layer.type != "DummyData" for top in layer.tops]
    for image in IMAGES:
        shapes = {top: (2,) if number else (2, *image) for number, top in enumerate(tops)}
        try:
            return open_net(path, shapes), shapes
        except caffec.Diagnostic as error:
            refusal = error
    pytest.skip(f"it does not open: {refusal.message}")


@for_each_row(lambda row: row["kind"] == "net" and row["layer_types_outside_bvlc"] == "-")
def test_net_comes_back(row, corpus, request, tmp_path, monkeypatch):
    if not request.config.getoption("--full-corpus") and not any(word in row["file"] for word in SAMPLE):
        pytest.skip("give --full-corpus")
    path = corpus / row["file"]
    try:
        layers = filter_layers(read_net(path), NetState()).layers
    except caffec.Diagnostic as error:
        pytest.skip(f"it does not parse: {error.message}")
    if not {layer.type for layer in layers} <= FEED_FORWARD:
        pytest.skip("it has layers that ONNX cannot bring back")
    net, shapes = opened(path, layers)
    if not net.graph.outputs:
        pytest.skip("its loss has no top, so it does not export")
    if is_large(net) and not shapes:
        shapes = {name: (1, *shape[1:]) for name, shape in declared_inputs(net).items()}
        net = open_net(path, shapes)
    make_up_numbers(net)
    monkeypatch.chdir(tmp_path)
    save_weights(net, "made_up.caffemodel")
    given = [f"--shape={name}={','.join(map(str, shape))}" for name, shape in shapes.items()]
    assert main(["export", str(path), "--weights", "made_up.caffemodel", "-o", "net.onnx", *given]) == 0
    assert main(["import", "net.onnx", "-o", "back.prototxt"]) == 0
    back = caffec.load("back.prototxt", weights="back.caffemodel")
    for each in tmp_path.iterdir():
        each.unlink()
    assert back.inputs == declared_inputs(net)
    feed = sample_inputs(back.inputs)
    feed |= {name: np.arange(2, dtype=np.float32) for name, x in feed.items() if x.shape == (2,)}
    expected, results = net.forward(feed).blobs, back.run(feed)
    # An output that was an input, or overwrote one, has a new name.
    results = {name.removesuffix("_out") if name not in expected else name: x for name, x in results.items()}
    assert results.keys() == expected.keys()
    assert_close(results, expected, row["file"])
