"""Which Crop a net without a crop_param means, and where the forks' one cuts."""

import numpy as np
import pytest

import caffec
from caffec.compiler.net.filter_layers import filter_layers
from caffec.grammar import parse_file
from caffec.grammar.upgrade import upgrade_net
from caffec.ir.net import NetState
from caffec.layers.forks.aligned_crop import aligned_offsets
from tests.forks.nets import input_layer, layer, open_net

INPUT_FIELDS = 'input: "x" input_dim: [1, 1, 12, 16]\n'
INPUT_LAYER = input_layer("x", 1, 1, 12, 16)


def conv(top, bottom, settings, kind="Convolution"):
    return layer(
        top, kind, bottom, f'convolution_param {{ num_output: 1 weight_filler {{ type: "xavier" }} {settings} }}'
    )


def down_and_up(bottom):
    pool = layer("pool", "Pooling", bottom, "pooling_param { kernel_size: 2 stride: 2 }")
    return pool + conv("source", "pool", "kernel_size: 4 stride: 2", "Deconvolution")


WIDE = conv("wide", "x", "kernel_size: 3 pad: 6")
CROP = layer("y", "Crop", "source x")
BRANCHES = (
    layer("left", "ReLU", "wide")
    + layer("right", "LRN", "wide")
    + layer("sum", "Eltwise", "left right")
    + layer("source", "Concat", "sum wide")
)
V1 = """
    layers { name: "c" type: CONVOLUTION bottom: "x" top: "source"
             convolution_param { num_output: 1 kernel_size: 3 pad: 2 weight_filler { type: "xavier" } } }
    layers { name: "y" type: CROP bottom: "source" bottom: "x" top: "y" }
"""
NETS = {
    "wide_pad": (INPUT_FIELDS + WIDE + down_and_up("wide") + CROP, (6, 6)),
    "wide_pad_after_an_upgrade": (INPUT_LAYER + WIDE + down_and_up("wide") + CROP, (6, 6)),
    "each_axis": (INPUT_FIELDS + conv("source", "x", "kernel_h: 3 kernel_w: 5 pad_h: 7 pad_w: 4") + CROP, (6, 2)),
    "branches": (INPUT_FIELDS + WIDE + BRANCHES + CROP, (5, 5)),
    "after_another_crop": (
        INPUT_FIELDS + WIDE + layer("first", "Crop", "wide x") + down_and_up("first") + CROP,
        (1, 1),
    ),
    "old_format": (INPUT_FIELDS + V1, (1, 1)),
    "told_to_align": (
        INPUT_LAYER + down_and_up("x") + layer("y", "Crop", "source x", "crop_param { align: true }"),
        (1, 1),
    ),
    "bvlc_by_its_input_layer": (INPUT_LAYER + down_and_up("x") + CROP, (0, 0)),
    "bvlc_by_a_later_layer": (INPUT_FIELDS + layer("s", "Scale", "x") + down_and_up("s") + CROP, (0, 0)),
    "bvlc_by_an_empty_block": (
        INPUT_FIELDS + WIDE + down_and_up("wide") + layer("y", "Crop", "source x", "crop_param {}"),
        (0, 0),
    ),
    "bvlc_by_another_crop": (
        INPUT_FIELDS + WIDE + down_and_up("wide") + CROP + layer("z", "Crop", "wide x", "crop_param { offset: 5 }"),
        (0, 0),
    ),
    "bvlc_by_half_a_pixel": (INPUT_FIELDS + conv("source", "x", "kernel_size: 2 pad: 6") + CROP, (0, 0)),
    "bvlc_by_another_scale": (INPUT_FIELDS + conv("source", "x", "kernel_size: 1 pad: 20 stride: 2") + CROP, (0, 0)),
    "bvlc_by_unrelated_blobs": (
        INPUT_LAYER + input_layer("w", 1, 1, 12, 16) + conv("source", "w", "kernel_size: 3 pad: 6") + CROP,
        (0, 0),
    ),
}


@pytest.mark.parametrize("name", NETS)
def test_crop_cuts_where_its_own_caffe_would(name):
    text, (top, left) = NETS[name]
    net = open_net(text)
    random = np.random.default_rng(0)
    blobs = net.forward(["source"], **{each: random.normal(size=(1, 1, 12, 16)) for each in net.inputs})
    assert blobs["y"].any()
    np.testing.assert_array_equal(blobs["y"], blobs["source"][..., top : top + 12, left : left + 16])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (down_and_up("x"), r"cuts at \[1, 1\]; nothing in the net shows"),
        (WIDE + layer("source", "BatchNorm", "wide"), r"cuts at \[5, 5\]; .* a BatchNorm layer"),
    ],
)
def test_doubt_stops_the_net_and_names_its_cause(text, cause):
    with pytest.raises(caffec.Diagnostic, match=cause) as caught:
        open_net(INPUT_FIELDS + text + CROP)
    assert caught.value.code == "ambiguous-layer"


def test_aligning_what_cannot_be_aligned_is_an_error():
    text = conv("source", "x", "kernel_size: 2 pad: 6") + layer("y", "Crop", "source x", "crop_param { align: true }")
    with pytest.raises(caffec.Diagnostic, match="cannot be aligned"):
        open_net(INPUT_FIELDS + text)


def crops_of(path):
    layers = filter_layers(upgrade_net(parse_file(path, "NetParameter")), NetState()).layers
    return [each for each in layers if each.type == "Crop"]


def test_published_nets(corpus):
    hed = crops_of(corpus / "s9xie__hed/deploy.prototxt")
    assert list(map(aligned_offsets, hed)) == [(each, each) for each in (34, 35, 36, 38, 42)]
    assert list(map(aligned_offsets, crops_of(corpus / "WeChatCV__opencv_3rdparty/sr.prototxt"))) == [None]


@pytest.mark.parametrize("file", ["voc-fcn8s/deploy", "voc-fcn32s/train", "voc-fcn-alexnet/val"])
def test_geometry_gives_the_offsets_that_later_fcns_write_out(file, corpus):
    crops = crops_of(corpus / f"shelhamer__fcn.berkeleyvision.org/{file}.prototxt")
    written = [tuple(each.message.crop_param.offset) * 2 for each in crops]
    for each in crops:
        each.message.ClearField("crop_param")
    assert written and list(map(aligned_offsets, crops)) == written
