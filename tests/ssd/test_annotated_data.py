"""What involves chance, and what the fork gets wrong."""

import colorsys

import numpy as np
import pytest

from caffec import proto
from caffec.api.nets import open_net
from caffec.diagnostics import Diagnostic
from caffec.grammar import parse_text
from caffec.ir.net import NetState
from caffec.ir.options import Options
from caffec.layers.forks.ssd.boxes import areas
from caffec.runtime.data.datums import serialize_array
from tests.data.samples import data_layer, layer_text, make, noise, write_arrays, write_images, write_records
from tests.ssd.samples import (
    DISTORTION,
    GEOMETRY,
    RESIZE,
    SAMPLERS,
    annotated_data,
    data_text,
    record,
    write_patches,
)

EVERYTHING = f"{RESIZE} {GEOMETRY} {DISTORTION}"
WHOLE = (1, 0, 0, 1, 1)


def images_and_boxes(source, batches=1):
    """For each image: its pixels, and its rows without their first column."""
    tops = [source.forward([]) for _ in range(batches)]
    return [(image, rows[0, 0][rows[0, 0, :, 0] == n, 1:]) for data, rows in tops for n, image in enumerate(data)]


def assert_same(actual, expected):
    assert [[part.tolist() for part in each] for each in actual] == [
        [part.tolist() for part in each] for each in expected
    ]


@pytest.mark.parametrize("mode", ["WARP", "FIT_LARGE_SIZE_AND_PAD"])
def test_boxes_stay_on_what_they_mark(mode):
    write_patches()
    transform = f"{GEOMETRY} crop_h: 90 crop_w: 80 resize_param {{ resize_mode: {mode} height: 100 width: 100 }}"
    seen = set()
    for image, rows in images_and_boxes(annotated_data(transform, SAMPLERS, 60)):
        ys, xs = np.nonzero(image[0] > 127)
        for box in rows[rows[:, 0] == 1, 2:6] * [80, 90, 80, 90] if len(xs) else ():
            assert box == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=1.5)
            seen.add(tuple(box))
    assert len(seen) > 50


def test_a_seed_repeats_and_resumes_on_any_threads():
    write_patches()
    expected = images_and_boxes(annotated_data(EVERYTHING, SAMPLERS, seed=5), 4)
    source = annotated_data(EVERYTHING, SAMPLERS, 4, "prefetch: 0", seed=5)
    assert_same(images_and_boxes(source, 2), expected[:8])
    resumed = annotated_data(EVERYTHING, SAMPLERS, seed=5)
    resumed.seek(source.position())
    assert_same(images_and_boxes(resumed, 2), expected[8:])
    others = images_and_boxes(annotated_data(EVERYTHING, SAMPLERS, seed=6))
    assert not np.array_equal(others[0][0], expected[0][0]) and not np.array_equal(expected[7][0], expected[0][0])


def test_ranks_share_out_the_batches_of_one_process():
    write_patches()
    expected = images_and_boxes(annotated_data(EVERYTHING, SAMPLERS, 6), 2)
    for rank in range(2):
        assert_same(images_and_boxes(annotated_data(EVERYTHING, SAMPLERS, 3, rank=rank, ranks=2), 2), expected[rank::2])


@pytest.mark.parametrize(
    ("constraint", "low", "high"),
    [
        # The object is the left half of the image, and a crop is a quarter. The range is the object's part of a crop.
        ("min_sample_coverage: 0.8", 0.8, 1),
        ("min_sample_coverage: 0.1 max_sample_coverage: 0.3", 0.1, 0.3),
        ("min_object_coverage: 0.2 max_object_coverage: 0.3", 0.4, 0.6),
        ("min_jaccard_overlap: 0.2", 0.5, 1),
        ("min_jaccard_overlap: 0.2 min_object_coverage: 0.9", 0.5, 1),
        ("min_jaccard_overlap: 0.9", 0.5, 0.5),
    ],
)
def test_crops_meet_their_constraint(constraint, low, high, caplog):
    write_records([record(np.zeros((100, 100, 3), np.uint8), [(1, 0, 0, 0.5, 1)])])
    sampler = f"batch_sampler {{ sampler {{ min_scale: 0.5 max_scale: 0.5 }} sample_constraint {{ {constraint} }} }}"
    parts = areas(annotated_data(RESIZE, sampler, 150).forward([])[1][0, 0, :, 3:7])
    assert len(parts) == 150 and (parts.min(), parts.max()) == pytest.approx((low, high), abs=0.05)
    assert ("ignores sample_constraint.min_object_coverage" in caplog.text) == constraint.endswith("coverage: 0.9")


@pytest.mark.parametrize("side", [1, 3, 333])
def test_a_crop_is_never_wider_than_the_image_or_empty(side):
    """With an aspect ratio beyond what the scale allows, a crop's side is 1, give or take the rounding."""
    write_records([record(np.full((side, side, 3), 9, np.uint8), [WHOLE])])
    samplers = " ".join(
        f"batch_sampler {{ sampler {{ min_scale: 0.1 min_aspect_ratio: {ratio} max_aspect_ratio: {ratio} }} }}"
        for ratio in (0.001, 1000)
    )
    data, rows = annotated_data("resize_param { height: 2 width: 2 }", samplers, 100).forward([])
    assert (data == 9).all() and rows[0, 0, :, 3:7].tolist() == [[0, 0, 1, 1]] * 100


def test_expansion_surrounds_the_image_with_the_mean():
    write_records([record(np.full((20, 30, 3), 200, np.uint8), [WHOLE])])
    source = annotated_data("mean_value: [10, 20, 30] expand_param { prob: 0.7 max_expand_ratio: 4 }", "", 1)
    ratios = []
    for image, [row] in images_and_boxes(source, 60):
        left, top, right, bottom = np.rint(row[2:6] * np.tile(image.shape[:0:-1], 2)).astype(int)
        assert (image[:, top:bottom, left:right].T == [190, 180, 170]).all() and np.count_nonzero(image) == 3 * 600
        ratios.append(image.shape[2] / 30)
    assert 10 < ratios.count(1) < 28 and 3.5 < max(ratios) < 4


def distorted(fields, pixel=(200, 120, 60)):
    """What becomes of a pixel, red first, in 60 draws."""
    write_records([record(np.full((2, 2, 3), pixel, np.uint8))])
    return annotated_data(f"distort_param {{ {fields} }}", "", 60).forward([])[0][:, ::-1, 0, 0]


def test_brightness_is_added_as_often_as_asked():
    shifts = distorted("brightness_prob: 0.5 brightness_delta: 32") - [200, 120, 60]
    assert (shifts == shifts[:, :1]).all() and 20 < np.count_nonzero(shifts[:, 0]) < 40
    assert -32 <= shifts.min() < -24 and 24 < shifts.max() <= 32


def test_contrast_multiplies_and_saturates():
    assert (distorted("contrast_prob: 1 contrast_lower: 1.5 contrast_upper: 1.5") == [255, 180, 90]).all()


def test_hue_and_saturation_leave_the_value():
    pixels = distorted(
        "hue_prob: 1 hue_delta: 10 saturation_prob: 1 saturation_lower: 0.5 saturation_upper: 0.5", (60, 200, 60)
    )
    hues, saturations, values = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in pixels.tolist()]).T
    assert (values == 200).all() and saturations == pytest.approx(0.35, abs=0.01)
    assert (hues.min() * 180, hues.max() * 180) == pytest.approx((50, 70), abs=1.5)


def test_channels_take_every_order():
    assert len({tuple(pixel) for pixel in distorted("random_order_prob: 1").tolist()}) == 6


@pytest.mark.parametrize("first", range(3))
def test_gray_and_transparent_files_are_read_as_color(first):
    images = [noise(9, 9), noise(9, 9, 4), noise(9, 9, 3)]
    write_records(map(record, images[first:] + images[:first]))
    assert annotated_data(EVERYTHING, SAMPLERS, 30).forward([])[0].shape == (30, 3, 24, 24)


def test_a_gray_set_is_distorted():
    write_records([record(np.full((9, 9), 100, np.uint8), channels=1)])
    data, _ = annotated_data(f"{DISTORTION} noise_param {{ decolorize: true jpeg: 90 }}", "", 30).forward([])
    assert data.shape == (30, 1, 9, 9) and len(np.unique(data)) > 10


def test_raw_records_are_augmented_as_encoded_ones_are():
    pixels, batches = noise(30, 40, 3), []
    raw = {"data": pixels.transpose(2, 0, 1)[::-1].tobytes(), "height": 30, "width": 40, "encoded": False}
    for fields in ({}, raw):
        write_records([record(pixels, [WHOLE], **fields)], f"db{len(fields)}")
        text = data_text(EVERYTHING, SAMPLERS, 8).replace('"db"', f'"db{len(fields)}"')
        batches.append(images_and_boxes(make(text, "TRAIN")))
    assert_same(*batches)


def test_a_batch_without_objects_has_one_row():
    write_records([record(noise(9, 9, 3), [(1, 0.5, 0.2, 0.5, 0.9), (1, 0.8, 0.8, 0.1, 0.1)])])
    assert annotated_data().forward([])[1].tolist() == [[[[-1] * 8]]]


def test_records_without_boxes_give_their_labels():
    datums = [proto.message_class("Datum").FromString(serialize_array(noise(3, 5, 5), label=n)) for n in range(4)]
    write_records([proto.new("AnnotatedDatum", datum=datum).SerializeToString() for datum in datums])
    source = annotated_data()
    assert source.shapes[1] == (4, 1, 1, 1) and source.forward([])[1].ravel().tolist() == [0, 1, 2, 3]


def test_faceboxes_crops_squares_and_drops_small_faces():
    write_records([record(noise(100, 400, 3), [(1, 0.25, 0, 0.5, 1), (2, 0.3, 0.4, 0.33, 0.5)])])
    sampler = "batch_sampler { sample_constraint { min_object_coverage: 0.5 } }"
    text = f"""layer {{ name: "data" {data_text("emit_constraint {}", sampler, 8)} }}
        layer {{ name: "priors" type: "PriorBox" bottom: ["data", "data"] top: "priors"
                 prior_box_param {{ min_size: 32 faceboxes: true }} }}"""
    net = open_net(parse_text(text, "NetParameter"), NetState("TRAIN"), Options(), seed=0)
    data, rows = net.hosts.forward(0, []).arrays
    assert data.shape == (8, 3, 100, 100) and set(rows[0, 0, :, 1]) == {1}


def test_salt_and_pepper():
    write_arrays([np.zeros((3, 40, 40), np.uint8)])
    data, _ = data_layer(
        transform="noise_param { saltpepper: true saltpepper_param { fraction: 0.1 value: 7 } }"
    ).forward([])
    assert set(np.unique(data)) == {0, 7} and 140 < np.count_nonzero(data[0, 0]) <= 160 and (data[0] != data[1]).any()


def test_other_data_layers_resize_but_do_not_distort(caplog):
    write_images()
    transform = "resize_param { height: 6 width: 9 } crop_h: 4 crop_w: 7 distort_param { contrast_prob: 1 }"
    data, _ = make(layer_text("ImageData", 'source: "list.txt" batch_size: 2', transform)).forward([])
    plain, _ = make(layer_text("ImageData", 'source: "list.txt" batch_size: 2 new_height: 6 new_width: 9')).forward([])
    assert np.array_equal(data, plain[:, :, 1:5, 1:8]) and "ignores transform_param.distort_param" in caplog.text


@pytest.mark.parametrize(
    ("transform", "samplers", "words"),
    [
        ("resize_param { height: 5 }", "", "a height and a width"),
        ("resize_param { height: 5 width: 5 resize_mode: FIT_SMALL_SIZE }", "", "batch_size of 1"),
        ("resize_param { height: 5 width: 5 resize_mode: FIT_LARGE_SIZE_AND_PAD pad_value: [1, 2] }", "", "pad_value"),
        ("crop_h: 5", "", "crop_h and crop_w together"),
        ("crop_h: 5 crop_w: 99", "", 'record "key000"'),
        ("expand_param { max_expand_ratio: 0.5 }", "", "max_expand_ratio"),
        ("expand_param { max_expand_ratio: 1e9 }", "", "needs a blob"),
        ("distort_param { contrast_prob: 1 contrast_lower: 2 }", "", "contrast_lower <= contrast_upper"),
        ("noise_param { convert_to_lab: true }", "", "convert_to_lab"),
        ("", "batch_sampler { sampler { max_scale: 2 } }", "max_scale <= 1"),
        ("", "batch_sampler { max_trials: 4000000000 }", "trials"),
        ("", "", "in the same batch"),
    ],
)
def test_bad_settings(transform, samplers, words):
    write_patches()
    with pytest.raises(Diagnostic, match=words):
        annotated_data(transform, samplers).forward([])


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (serialize_array(noise(3, 5, 5), label=1), "is not an AnnotatedDatum"),
        (record(noise(5, 5, 3), [(1, 0, 0, np.nan, 1)]), "has a box whose corners are not finite"),
    ],
    ids=["datum", "nan"],
)
def test_bad_records(value, words):
    write_records([value])
    with pytest.raises(Diagnostic, match=f'record "key000" of "db" {words}'):
        annotated_data()
