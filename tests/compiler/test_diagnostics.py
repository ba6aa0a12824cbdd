"""A mistake in a net is reported with its place in the file and a way out."""

import pytest

from caffec.diagnostics import Diagnostic
from tests.compiler.nets import build, dense, given, layer, normal

DATA = given("data", 2, 4)
SHARED = dense("a", "data", fields='param { name: "w" lr_mult: 1 }')


def failure(text, **state):
    with pytest.raises(Diagnostic) as caught:
        build(text, optimize=False, **state)
    return caught.value


# The error must point at the last line, where it has the third item.
MISTAKES = [
    ("unknown-bottom", layer("a", "ReLU", "dtaa"), '"dtaa"', 'did you mean "data"?'),
    ("unknown-layer-type", layer("a", "Relu", "data"), '"Relu"', 'did you mean "ReLU"?'),
    ("duplicate-top", layer("a", "ReLU", "data", "x") + layer("b", "TanH", "data", "x"), '"x"', "a name of its own"),
    ("duplicate-top", layer("a", "ReLU", "data") + layer("b", "TanH", "data", "data"), '"data"  }', "also reads it"),
    ("wrong-bottom-count", layer("a", "EuclideanLoss", "data"), '"data"', "EuclideanLoss takes 2"),
    ("wrong-top-count", layer("a", "ReLU", "data", "x y"), '"y"', "ReLU takes 1"),
    ("bad-loss-weights", layer("a", "ReLU", "data", fields="loss_weight: 7 loss_weight: 8"), "7", "one for each top"),
    ("bad-loss-weights", layer("a", "Silence", "data", "", "loss_weight: 7"), "7", "one for each top"),
    ("bad-propagate-down", layer("a", "Eltwise", "data data", fields="propagate_down: true"), "true", "its 2 bottoms"),
    ("conflicting-fields", layer("a", "ReLU", "data", fields="include { } exclude { }"), "exclude", "use one kind"),
    ("bad-sharing", SHARED + dense("b", "data", 5, 'param { name: "w" }'), '"w"', "(5, 4) and not (3, 4)"),
    ("bad-sharing", SHARED + dense("b", "data", 3, 'param { name: "w" lr_mult: 7 }'), "7", "another lr_mult"),
    ("too-many-params", layer("a", "ReLU", "data", fields="param { }"), "param", "for 0 blobs"),
    ("bad-axis", layer("a", "Flatten", "data", fields="flatten_param { axis: 7 }"), "7", "shape (2, 4)"),
    ("bad-slice", layer("a", "Slice", "data", "x y z", "slice_param { slice_point: [2, 1] }"), "1]", "not sizes"),
    ("blob-too-large", layer("a", "Tile", "data", fields="tile_param { tiles: 2000000000 }"), '"a"', "at most"),
    ("unknown-filler-type", dense("a", "data").replace("gaussian", "xaver", 1), '"xaver"', 'did you mean "xavier"?'),
]


@pytest.mark.parametrize(("code", "layers", "place", "advice"), MISTAKES, ids=[each[0] for each in MISTAKES])
def test_a_mistake_is_located(code, layers, place, advice):
    lines = (DATA + layers).splitlines()
    error = failure(DATA + layers)
    assert error.code == code
    assert f"--> net.prototxt:{len(lines)}:{lines[-1].index(place) + 1}\n" in str(error)
    assert advice in str(error)


def test_a_blob_of_another_phase_is_explained():
    source = layer("feed", "DummyData", "", "label", "include { phase: TRAIN }")
    assert str(failure(DATA + source + 'layer {\n  name: "loss" type: "Silence"\n  bottom: "label"\n}')) == (
        'error[unknown-bottom]: layer "loss" reads blob "label", which nothing produces in phase TEST\n'
        " --> net.prototxt:5:11\n"
        "  |\n"
        '5 |   bottom: "label"\n'
        "  |           ^^^^^^^\n"
        'note: layer "feed" produces it, but its rules leave it out (net.prototxt:2:45)\n'
        "help: add a layer that produces it with `include { phase: TEST }`"
    )


def test_layers_out_of_order_are_explained():
    error = failure(layer("a", "ReLU", "data") + DATA)
    assert "but later (net.prototxt:2:" in error.notes[0]
    assert "move that layer up" in error.help


@pytest.mark.parametrize(
    ("code", "layers"),
    [
        ("ignored-field", layer("a", "ReLU", "data", fields="pooling_param { stride: 2 }")),
        ("unsafe-in-place", layer("a", "Tile", "data", "data", "tile_param { tiles: 1 }")),
        ("shared-storage", layer("f", "Flatten", "data") + layer("r", "ReLU", "f", "f") + layer("b", "TanH", "data")),
    ],
)
def test_surprises_draw_one_warning(code, layers, caplog):
    build(DATA + layers, optimize=False).forward()
    assert [record.getMessage().split(":")[0] for record in caplog.records] == [f"warning[{code}]"]


def test_mistakes_in_running_a_net_are_diagnostics():
    net = build(DATA + dense("ip", "data", fields="loss_weight: 1"), "TRAIN", optimize=False)
    with pytest.raises(Diagnostic, match=r'(?s)no blob "dta".*did you mean "data"'):
        net.forward({"dta": normal(2, 4)})
    with pytest.raises(Diagnostic, match=r"weights of shape \(3, 4\), but its input now needs \(3, 5\)"):
        net.forward({"data": normal(2, 5)})
    with pytest.raises(Diagnostic, match='blob "data" is neither given nor made'):
        net.forward(layers=range(1, 2))
    with pytest.raises(Diagnostic, match="before it has run forward"):
        net.backward()
