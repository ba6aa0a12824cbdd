"""Weights go by layer name."""

from pathlib import Path

import numpy as np
import pytest

from caffec.api.nets import open_net
from caffec.formats import wire
from caffec.grammar import parse_text
from caffec.ir.net import NetState
from caffec.runtime.loading import load_weights, save_weights, share_weights
from tests.training.samples import DEPLOY, PLAIN, assert_equal, caffec, dense, live_weights, refusal

INPUT = 'input: "x" input_shape { dim: [1, 2] }\n'
TWO = INPUT + dense("a", "x", 2) + dense("b", "a", 2)


def make(text, seed=1):
    return open_net(parse_text(text, "NetParameter"), NetState(), PLAIN, seed=seed)


@pytest.mark.parametrize("hdf5", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        DEPLOY,
        TWO.replace('"b"', '"a/b"'),
        TWO.replace('name: "b"', 'name: "a"'),
        TWO + 'layer { name: "p" type: "PReLU" bottom: "b" top: "p" prelu_param { channel_shared: true } }',
        INPUT + 'layer { name: "a" type: "ReLU" bottom: "x" top: "x" }' + dense("a", "x", 2),
    ],
    ids=["shared", "slash", "same_name", "scalar", "namesake_without_weights"],
)
def test_round_trip(text, hdf5):
    saved, loaded = make(text), make(text, seed=2)
    save_weights(saved, "w", hdf5)
    load_weights(loaded, "w", complete=True)
    assert_equal(live_weights(loaded), live_weights(saved))


def test_layers_of_one_name_draw_a_warning(caplog):
    net = make(TWO.replace('name: "b"', 'name: "a"'))
    save_weights(net, "w")
    load_weights(net, "w")
    assert "duplicate-layer-name" in caplog.text


def test_a_renamed_layer_keeps_its_filler_and_is_listed(caplog):
    saved, net = make(TWO), make(TWO.replace('name: "b"', 'name: "new"'), seed=2)
    initial = live_weights(net)
    save_weights(saved, "w")
    load_weights(net, "w")
    assert_equal(live_weights(net), live_weights(saved)[:2] + initial[2:])
    assert 'no weights for "new"' in caplog.text
    assert "Ignoring source layer b" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (INPUT + dense("other", "x", 2), "no layer of the net"),
        (INPUT + dense("a", "x", 2) + dense("b", "a", 3), "shape (3, 2)"),
        (TWO.replace("num_output", "bias_term: false num_output"), "holds 2 for it"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(text, words):
    save_weights(make(TWO), "w")
    net = make(text, seed=2)
    before = live_weights(net)
    assert words in refusal(load_weights, net, "w").message
    assert_equal(live_weights(net), before)


def test_a_file_cut_between_layers_cannot_be_scored(capsys):
    Path("net.prototxt").write_text(TWO)
    save_weights(make(TWO), "w")
    content = Path("w").read_bytes()
    last = list(wire.fields(memoryview(content)))[-1]
    Path("cut").write_bytes(content[: -sum(map(len, wire.nested_field(last.number, [last.data])))])
    assert caffec("test -O0 -model net.prototxt -weights cut") == 1
    assert 'no weights for "b"' in capsys.readouterr().err


def test_scoring_loads_several_files_and_the_last_wins(capsys):
    Path("net.prototxt").write_text(TWO)
    first, second = make(TWO), make(INPUT + dense("b", "x", 2), seed=2)
    save_weights(first, "first")
    save_weights(second, "second")
    assert caffec("test -O0 -model net.prototxt -weights first,second -iterations 1") == 0
    weights, bias = live_weights(second)
    printed = [float(line.split()[-1]) for line in capsys.readouterr().err.splitlines() if "] b = " in line]
    np.testing.assert_allclose(printed, weights @ live_weights(first)[1] + bias, rtol=1e-4)


def test_nets_of_different_sizes_cannot_share():
    assert refusal(share_weights, make(INPUT + dense("a", "x", 3)), make(TWO)).code == "weights-mismatch"
