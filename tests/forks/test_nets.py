"""What layers from forks do as parts of a net: with neighbours, in a solver, and over a batch."""

from pathlib import Path

import numpy as np
import pytest

import caffe
import caffec
from tests.forks.nets import input_layer, layer, open_net, prototxt

RANDOM = np.random.default_rng(0)
FEATURES = input_layer("x", 3, 4) + layer("unit", "Normalize", "x")


def test_bare_normalize_has_a_scale_except_in_a_net_for_faces():
    assert "unit" in open_net(FEATURES, caffe.TRAIN).params
    product = layer("y", "InnerProduct", "unit", "inner_product_param { num_output: 2 normalize: true }")
    assert "unit" not in open_net(FEATURES + product, caffe.TRAIN).params
    with pytest.raises(caffec.Diagnostic, match="ambiguous"):
        open_net(FEATURES + product + layer("other", "Normalize", "x", "norm_param {}"), caffe.TRAIN)


def test_fix_gradient_leaves_out_the_division_by_the_norm():
    x, gradients = RANDOM.normal(size=(3, 4)), []
    for settings in ("", "fix_gradient: true"):
        unit = layer("unit", "Normalize", "x", f"normalize_param {{ {settings} }}")
        net = open_net("force_backward: true " + input_layer("x", 3, 4) + unit)
        net.forward(x=x)
        gradients.append(net.backward(unit=np.ones((3, 4, 1, 1)))["x"])
    assert gradients[1] == pytest.approx(gradients[0] * np.linalg.norm(x, axis=1, keepdims=True), abs=1e-5)


@pytest.mark.parametrize("iter_size", [1, 2])
def test_update_starts_from_the_normalized_weights(iter_size):
    settings = 'inner_product_param { num_output: 2 normalize: true weight_filler { type: "gaussian" std: 5 } }'
    prototxt(input_layer("x", 3, 4) + layer("y", "InnerProduct", "x", f"{settings} loss_weight: 1"))
    Path("solver").write_text(
        f'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" weight_decay: 0.5 iter_size: {iter_size}'
    )
    solver, x = caffe.get_solver("solver"), RANDOM.normal(size=(3, 4))
    solver.net.blobs["x"].data[...] = x
    weights, bias = solver.net.params["y"]
    unit = weights.data / np.linalg.norm(weights.data, axis=1, keepdims=True)
    solver.step(1)
    assert weights.data == pytest.approx(unit - 0.1 * (x.sum(axis=0) + 0.5 * unit), abs=1e-5)
    assert bias.data == pytest.approx([-0.3, -0.3])


def detections(head):
    anchors = "biases: [30, 30, 60, 60] mask: [0, 1] anchors_scale: 32 mask_group_num: 1"
    settings = f"yolov3_detection_output_param {{ num_classes: 1 num_box: 2 {anchors} }}"
    net = open_net(input_layer("head", *head.shape) + layer("y", "Yolov3DetectionOutput", "head", settings))
    return net.forward(head=head)["y"][0, 0]


def proposals(head):
    inputs = input_layer("head", *head.shape) + input_layer("info", len(head), 3)
    halves = (
        'layer { name: "s" type: "Slice" bottom: "head" top: "scores" top: "moves" slice_param { slice_point: 4 } }'
    )
    proposal = layer("y", "Proposal", "scores moves info", "proposal_param { ratio: 1 scale: [1, 2] min_size: 2 }")
    return open_net(inputs + halves + proposal).forward(head=head, info=np.float32([[48, 48, 1]] * len(head)))["y"]


@pytest.mark.parametrize("find", [detections, proposals])
def test_each_image_of_a_batch_keeps_its_own_boxes(find):
    head = RANDOM.normal(size=(1, 12, 3, 3)).astype(np.float32)
    alone, twice = find(head), find(np.vstack([head, head]))
    assert len(alone) > 3 and np.array_equal(twice[:, 1:], np.vstack([alone, alone])[:, 1:])
    assert twice[:, 0].tolist() == [0] * len(alone) + [1] * len(alone)


def test_yolo_loss_passes_over_an_empty_box_and_takes_one_on_the_edge():
    def loss(*rows):
        settings = "yolov3_param { num_class: 1 num: 1 biases: [30, 30] mask: 0 }"
        inputs = input_layer("head", 1, 6, 2, 2) + input_layer("label", 1, 1, len(rows), 5)
        net = open_net(inputs + layer("y", "Yolov3", "head label", settings))
        return net.forward(head=np.zeros((1, 6, 2, 2)), label=np.float32([[rows]]))["y"]

    on_the_edge = [0, 1, 1, 0.4, 0.4]
    assert loss([0, 0.5, 0.5, 0.3, 0], on_the_edge) == loss(on_the_edge) != loss([0] * 5)
    assert loss(on_the_edge) == pytest.approx(loss([0, 0.99999, 0.99999, 0.4, 0.4]), rel=1e-3)


def test_lstm_learns_a_text_through_ctc():
    lstm = layer(
        "h", "Lstm", "x", 'lstm_param { num_output: 8 weight_filler { type: "xavier" } clipping_threshold: 1 }'
    )
    scores = layer(
        "scores", "InnerProduct", "h", 'inner_product_param { num_output: 4 axis: 2 weight_filler { type: "xavier" } }'
    )
    ends = layer("loss", "WarpCTCLoss", "scores label") + layer("text", "CTCGreedyDecoder", "scores")
    prototxt(input_layer("x", 6, 1, 6) + input_layer("label", 1, 4) + lstm + scores + ends)
    Path("solver").write_text(
        'net: "net.prototxt" type: "Adam" momentum: 0.9 base_lr: 0.05 lr_policy: "fixed" random_seed: 1'
    )
    solver = caffe.get_solver("solver")
    solver.net.blobs["x"].data[:, 0] = np.eye(6)
    solver.net.blobs["label"].data[...] = [3, 1, 1, 0]
    solver.step(80)
    assert solver.net.forward()["text"].ravel().tolist() == [3, 1, 1, -1, -1, -1]


def test_deconvnet_is_read_from_the_old_format():
    net = open_net(
        """
        input: "x" input_dim: [1, 1, 2, 2]
        layers { name: "bn" type: BN bottom: "x" top: "a" bn_param { scale_filler { value: 2 } bn_mode: INFERENCE } }
        layers { name: "pool" type: POOLING bottom: "a" top: "b" top: "mask" pooling_param { kernel_size: 2 } }
        layers { name: "up" type: UNPOOLING bottom: "b" bottom: "mask" top: "y" unpooling_param { unpool_size: 2 } }
    """,
        caffe.TRAIN,
    )
    assert net.forward(x=np.float32([[[[1, 2], [5, 3]]]]))["y"].ravel().tolist() == [0, 0, 10, 0]
