"""A batch of no items, as Filter can give, goes through each layer forward and backward."""

import numpy as np
import pytest

from tests.compiler.nets import build, given, gradients, layer

IMAGE, ROWS, LABELS = (3, 4, 6, 6), (3, 4), (3,)
LAYERS = [
    ("ArgMax", "argmax_param { out_max_val: true }", [IMAGE]),
    ("BatchReindex", "", [IMAGE, LABELS]),
    ("Concat", "concat_param { axis: 0 }", [ROWS, ROWS]),
    ("ContrastiveLoss", "", [ROWS, ROWS, LABELS]),
    ("Crop", "", [IMAGE, IMAGE]),
    ("Deconvolution", "convolution_param { num_output: 2 kernel_size: 2 }", [IMAGE]),
    ("Eltwise", "eltwise_param { operation: MAX }", [IMAGE, IMAGE]),
    ("Embed", "embed_param { input_dim: 2 num_output: 2 }", [LABELS]),
    ("EuclideanLoss", "", [IMAGE, IMAGE]),
    ("Filter", "", [IMAGE, LABELS]),
    ("Flatten", "", [IMAGE]),
    ("Im2col", "convolution_param { kernel_size: 2 }", [IMAGE]),
    ("LRN", "", [IMAGE]),
    ("MVN", "", [IMAGE]),
    ("MultinomialLogisticLoss", "", [ROWS, LABELS]),
    ("PReLU", "", [IMAGE]),
    ("Reduction", "reduction_param { operation: MEAN }", [IMAGE]),
    ("Reshape", "reshape_param { shape { dim: [-1, 12] } }", [IMAGE]),
    ("SPP", "spp_param { pyramid_height: 2 }", [IMAGE]),
    ("Scale", "scale_param { bias_term: true }", [IMAGE]),
    ("SigmoidCrossEntropyLoss", "", [ROWS, ROWS]),
    ("Slice", "", [IMAGE]),
    ("Softmax", "", [IMAGE]),
    ("Tile", "tile_param { axis: 0 tiles: 2 }", [IMAGE]),
]


@pytest.mark.parametrize(("kind", "fields", "shapes"), LAYERS, ids=[each[0] for each in LAYERS])
def test_no_items_give_no_loss_and_no_gradient(kind, fields, shapes):
    bottoms = {f"x{index}": shape for index, shape in enumerate(shapes)}
    inputs = "".join(given(name, *shape) for name, shape in bottoms.items())
    subject = layer("y", kind, " ".join(bottoms), fields=f"{fields} loss_weight: 1")
    net = build("force_backward: true\n" + inputs + subject, "TRAIN", optimize=False)
    feed = {name: np.zeros((0, *shape[1:])) for name, shape in bottoms.items()}
    blobs, loss, *_ = net.forward(feed, record=True)
    assert (loss, blobs["y"].shape[:1]) in [(0, ()), (0, (0,))]
    assert all(diff.shape == feed[name].shape for name, diff in net.backward(observe=feed).items())
    assert net.accumulate_gradients(feed).loss == 0
    assert not any(gradient.any() for gradient in gradients(net).values())
