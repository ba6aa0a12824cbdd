"""The data layers with a label for each pixel, and the rule for whose loss a net means."""

from pathlib import Path

import numpy as np
import pytest

import caffe
import caffec
from tests.data.samples import TOPS, make
from tests.forks.nets import input_layer, layer, open_net

cv2 = pytest.importorskip("cv2")

RANDOM = np.random.default_rng(0)
CLASSES = RANDOM.permutation(96).astype(np.uint8).reshape(8, 12)
EDGES = RANDOM.choice(np.uint8([0, 0, 0, 100, 200, 255]), (8, 12))
EDGE_DATA = 'image_data_param { source: "list" root_folder: "files" }'


def write_pair(labels, listed="image.png labels.png\n"):
    """The image's first channel is `CLASSES`, so that it shows where each pixel came from."""
    Path("files").mkdir()
    cv2.imwrite("files/image.png", np.dstack([CLASSES, CLASSES + 1, CLASSES + 2]))
    cv2.imwrite("files/labels.png", labels)
    Path("list").write_text(listed)


def dense(settings, transform=""):
    block = f'dense_image_data_param {{ source: "list" root_folder: "files/" batch_size: 16 {settings} }}'
    return make(f'type: "DenseImageData" {TOPS} {block} transform_param {{ {transform} }}', "TRAIN")


@pytest.mark.parametrize(
    ("settings", "transform"), [("mirror: true crop_height: 5 crop_width: 5", ""), ("", "mirror: true crop_size: 5")]
)
def test_labels_are_cropped_and_mirrored_with_their_image_but_not_scaled(settings, transform):
    write_pair(CLASSES)
    images, labels = dense(settings, f"{transform} mean_value: 10 scale: 2").forward([])
    assert images.shape == (16, 3, 5, 5) and np.array_equal(images[:, :1], (labels - 10) * 2)
    columns = np.argsort(CLASSES.ravel())[labels[:, 0, 0].astype(int)] % 12
    assert set(columns[:, 1] - columns[:, 0]) == {-1, 1} and len(set(columns.min(axis=1))) > 2


def test_labels_are_resized_without_blending():
    write_pair(CLASSES)
    images, labels = dense("new_height: 10 new_width: 14 label_divide_factor: 2 is_color: false").forward([])
    assert np.array_equal(images[0, 0], cv2.resize(cv2.imread("files/image.png", cv2.IMREAD_GRAYSCALE), (14, 10)))
    assert np.array_equal(labels[0, 0], cv2.resize(CLASSES, (7, 5), interpolation=cv2.INTER_NEAREST))


def test_list_from_windows_with_a_space_in_a_name():
    write_pair(CLASSES, "\ufeffan image.png\tlabels.png\r\n\r\n")
    Path("files/image.png").rename("files/an image.png")
    assert np.array_equal(dense("").forward([])[1][0, 0], CLASSES)


@pytest.mark.parametrize(
    ("labels", "listed", "settings", "words"),
    [
        (CLASSES[1:], "image.png labels.png", "", r"needs a label map of \(8, 12\)"),
        (CLASSES, "image.png labels.png\nimage.png", "", "line 2 .* does not have two paths"),
        (CLASSES, "image.png absent.png", "", 'cannot read the label map "files/absent.png"'),
        (CLASSES, "image.png labels.png", "crop_height: 9 crop_width: 9", "is only 8 by 12"),
        (CLASSES, "image.png labels.png", "crop_height: 4 crop_width: 4 label_divide_factor: 2", "1 if it crops"),
    ],
)
def test_bad_pairs(labels, listed, settings, words):
    write_pair(labels, listed)
    with pytest.raises(caffec.Diagnostic, match=words):
        dense(settings)


def padded(settings, transform):
    block = f'image_data_param {{ source: "list" root_folder: "files" batch_size: 16 {settings} }}'
    return make(f'type: "ImageSegData" {TOPS} top: "size" {block} transform_param {{ {transform} }}', "TRAIN").forward(
        []
    )


def test_small_image_is_padded_with_the_mean_and_the_ignored_label():
    write_pair(CLASSES)
    images, labels, sizes = padded("label_type: PIXEL", "crop_size: 10 mean_value: [0.5, 1.5, 2.5] mirror: true")
    assert np.array_equal(images[:, :, :8], np.tile(labels[:, :, :8] - 0.5, (1, 3, 1, 1)))
    assert not images[:, :, 8:].any() and (labels[:, :, 8:] == 255).all()
    assert sizes.tolist() == [[[[8, 10]]]] * 16


def test_each_image_takes_one_of_the_scale_factors():
    write_pair(CLASSES)
    labels = padded("label_type: PIXEL", "crop_size: 12 scale_factors: [0.5, 1]")[1]
    halved = cv2.resize(CLASSES, (6, 4), interpolation=cv2.INTER_NEAREST)
    assert {tuple(each[each != 255]) for each in labels} == {tuple(CLASSES.ravel()), tuple(halved.ravel())}


@pytest.mark.parametrize(("listed", "kind", "label"), [("image.png", "NONE", 255), ("image.png 7", "IMAGE", 7)])
def test_one_label_fills_the_map(listed, kind, label):
    write_pair(CLASSES, listed)
    assert np.array_equal(padded(f"label_type: {kind}", "")[1], np.full((16, 1, 8, 12), label))


def test_augmentation_that_would_change_labels_is_refused():
    write_pair(CLASSES)
    with pytest.raises(caffec.Diagnostic, match="cannot apply to label maps"):
        dense("", "crop_size: 4 img_rand_resize_lower: 5 img_rand_resize_upper: 6")


def edge_net(middle, loss=""):
    data = f'layer {{ name: "data" type: "ImageLabelmapData" top: "data" top: "label" {EDGE_DATA} }}'
    return open_net(data + middle + layer("loss", "SigmoidCrossEntropyLoss", "side label", loss), caffe.TRAIN)


def convolution(top, settings="kernel_size: 1"):
    return layer(top, "Convolution", "data", f"convolution_param {{ num_output: 1 {settings} }}")


PLAIN, DILATED = convolution("side"), convolution("side", "kernel_size: 3 pad: 2 dilation: 2")
AUTO_CROPPED = convolution("wide", "kernel_size: 1 pad: 2") + layer("side", "AutoCrop", "wide data")


@pytest.mark.parametrize(
    ("middle", "loss", "fork"),
    [
        (PLAIN, "", "HED"),
        (AUTO_CROPPED, "", "RCF"),
        (DILATED, "loss_param { balance: RCF }", "RCF"),
        (PLAIN, "loss_param { balance: BVLC }", "BVLC"),
    ],
)
def test_net_shows_whose_labels_and_loss_it_means(middle, loss, fork):
    write_pair(EDGES)
    net = edge_net(middle, loss)
    found = net.forward()["loss"]
    targets = EDGES / 255 if fork == "RCF" else EDGES > 127
    assert net.blobs["label"].data[0, 0] == pytest.approx(targets.astype(float))
    # The filters are zero, so every pixel costs log 2 before it is weighed.
    edges, clear = (targets == 1).sum(), (targets == 0).sum()
    weights = {"BVLC": EDGES.size, "HED": 2 * edges * clear / EDGES.size, "RCF": 2.1 * edges * clear / (edges + clear)}
    assert found == pytest.approx(weights[fork] * np.log(2), rel=1e-5)


@pytest.mark.parametrize(("middle", "loss"), [(DILATED, ""), (PLAIN, "loss_param { ignore_label: 2 }")])
def test_net_that_does_not_show_it_is_asked(middle, loss):
    write_pair(EDGES)
    with pytest.raises(caffec.Diagnostic) as caught:
        edge_net(middle, loss)
    assert caught.value.code == "ambiguous-layer" and "balance" in caught.value.help


def test_auto_crop_lines_its_bottoms_up():
    wide = convolution("wide", "kernel_size: 1 pad_h: 2 pad_w: 1 weight_filler { value: 1 }")
    net = open_net(input_layer("data", 1, 1, 8, 12) + wide + layer("y", "AutoCrop", "wide data"), caffe.TRAIN)
    assert np.array_equal(net.forward(data=np.float32([[CLASSES]]))["y"][0, 0], CLASSES)


def test_class_weights_need_their_switch(caplog):
    loss = layer("loss", "SoftmaxWithLoss", "x label", "loss_param { class_weighting: [3, 3] }")
    assert open_net(input_layer("x", 1, 2) + input_layer("label", 1) + loss).forward()["loss"] == pytest.approx(
        np.log(2)
    )
    assert "weight_by_label_freqs" in caplog.text


def test_dropout_can_sample_in_testing():
    net = open_net(input_layer("x", 100) + layer("y", "Dropout", "x", "dropout_param { sample_weights_test: true }"))
    assert set(net.forward(x=np.ones(100))["y"]) == {0, 2}
