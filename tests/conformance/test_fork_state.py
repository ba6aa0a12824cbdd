"""What a table of single passes cannot say of BN: how training changes its blobs."""

import numpy as np

from caffec.api.nets import open_net
from caffec.grammar import parse_text
from caffec.ir.net import TRAIN, NetState
from caffec.ir.options import Options

X = np.random.default_rng(0).normal(2, 3, (4, 3, 2, 2))


def blobs_after_a_step(fields):
    text = f"""
        layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ dim: [4, 3, 2, 2] }} }} }}
        layer {{ name: "bn" type: "BN" bottom: "x" top: "y" loss_weight: 1 {fields} }}
    """
    solver = parse_text("weight_decay: 0.5", "SolverParameter").message
    net = open_net(parse_text(text, "NetParameter"), NetState(TRAIN), Options(optimize=False), solver=solver)
    net.step(0.1, 0, {"x": X})
    return [net.weights.data(param).read().ravel() for param in net.info.params]


def test_running_statistics_take_a_share_of_the_batchs():
    _, shift, mean, variance = blobs_after_a_step("bn_param { momentum: 0.75 }")
    np.testing.assert_allclose([mean, variance], [X.mean((0, 2, 3)) / 4, X.var((0, 2, 3)) / 4], rtol=1e-5)
    assert (shift < 0).all()


def test_frozen_layer_neither_learns_nor_decays():
    blobs = blobs_after_a_step("param { lr_mult: 1 } bn_param { frozen: true slope_filler { value: 2 } }")
    np.testing.assert_array_equal(blobs, np.repeat([[2], [0], [0], [1]], 3, axis=1))
