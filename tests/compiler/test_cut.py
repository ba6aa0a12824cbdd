"""Cutting a net at named blobs."""

import pytest

from caffec.compiler.rewrites.cut import cut
from caffec.grammar import parse_text
from caffec.ir.net import NetState
from tests.compiler.nets import conv, given, layer

LAYERS = [
    given("x", 1, 3, 4, 4),
    given("y", 1),
    conv("a", "x"),
    layer("relu", "ReLU", "a", "a"),
    layer("noise", "Dropout", "a", "a", "include { phase: TRAIN }"),
    conv("b", "a"),
    layer("flat", "Flatten", "b"),
    layer("squash", "TanH", "flat", "flat"),
    layer("c", "Sigmoid", "b"),
]


@pytest.mark.parametrize(
    ("blobs", "kept"),
    [
        ("a", "x a relu"),
        ("y a", "x y a relu"),
        # In Caffe the TanH overwrites b too.
        ("c", "x a relu b flat squash c"),
    ],
)
def test_the_layers_that_are_needed_stay_with_their_origins(blobs, kept):
    document = parse_text("\n".join(LAYERS), "NetParameter")
    spans = {each.name: document.origin.at("layer", at, "type").span for at, each in enumerate(document.message.layer)}
    result = cut(document, NetState(), blobs.split())
    assert [each.name for each in result.message.layer] == kept.split()
    for position, name in enumerate(kept.split()):
        assert result.origin.at("layer", position, "type").span == spans[name]
    assert len(document.message.layer) == len(LAYERS)
