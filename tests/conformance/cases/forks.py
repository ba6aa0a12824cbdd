"""The layers from forks. Caffe 1.0 has none of them; tests/dnn also holds those that OpenCV has to OpenCV."""

import numpy as np

from tests.conformance import Case, Expected, Rejects, SameAs, distinct, fixed, literal, normal, positive
from tests.conformance import fork_formulas as formulas

FORK = "only a fork has it"
BLOB = normal(2, 6, 4, 5)
# Inside, a single pixel, overhanging, outside, and with its corners swapped.
ROIS = fixed(literal([[0, 2, 3, 17, 12], [1, 5, 5, 5, 5], [1, -7, -3, 40, 30], [0, 60, 60, 70, 70], [1, 9, 9, 2, 1]]))


def fork(tops, gradients=None):
    return Expected(FORK, tops, gradients)


def like_convolution(settings):
    ends = 'name: "subject" bottom: "x0" top: "y0"'
    return SameAs(FORK, f'layer {{ {ends} type: "Convolution" convolution_param {{ {settings} }} }}')


PERMUTE = [
    Case(
        "channels_last",
        "permute_param { order: [0, 2, 3, 1] }",
        [BLOB],
        expected=fork(lambda x: x.transpose(0, 2, 3, 1)),
    ),
    Case(
        "unlisted_axes_follow", "permute_param { order: 2 }", [BLOB], expected=fork(lambda x: x.transpose(2, 0, 1, 3))
    ),
    Rejects("repeated_axis", "permute_param { order: [1, 1] }", [BLOB], "bad-axis"),
    Rejects("missing_axis", "permute_param { order: 4 }", [BLOB], "bad-axis"),
]

SHUFFLE_CHANNEL = [
    Case("two_groups", "shuffle_channel_param { group: 2 }", [BLOB], expected=fork(lambda x: x[:, [0, 3, 1, 4, 2, 5]])),
    Rejects("uneven_groups", "shuffle_channel_param { group: 4 }", [BLOB], "bad-group"),
]

CROP_CENTER = [
    Case(
        "margins", "crop_center_param { crop_size: [0, 0, 1, 2] }", [BLOB], expected=fork(lambda x: x[..., 1:-1, 2:-2])
    ),
    Rejects("too_few_margins", "crop_center_param { crop_size: 1 }", [BLOB], "bad-offset"),
    Rejects("nothing_left", "crop_center_param { crop_size: [0, 0, 2, 0] }", [BLOB], "empty-output"),
]

WINDOW = "num_output: 6 kernel_size: 3 pad: 1 stride: 2"
DEPTHWISE = Case(
    "a_group_to_a_channel", f"convolution_param {{ {WINDOW} }}", [BLOB], expected=like_convolution(f"{WINDOW} group: 6")
)
GROUPED = f"{WINDOW} group: 2"

RELU6 = [
    Case("clips", "", [normal(2, 19, 3, scale=6)], in_place=True, expected=fork(lambda x: x.clip(0, 6))),
    Case(
        "leaks",
        "relu6_param { negative_slope: -2 }",
        [normal(2, 19, scale=6)],
        expected=fork(lambda x: np.minimum(np.where(x > 0, x, -2 * x), 6)),
    ),
]

AXPY = [
    Case("gates_channels", "", [normal(2, 6, 1, 1), BLOB, BLOB], expected=fork(lambda a, x, y: a * x + y)),
    Rejects("gate_for_each_pixel", "", [BLOB, BLOB, BLOB], "shape-mismatch"),
]

NORMALIZE = [
    Case(
        "each_pixel",
        "norm_param { across_spatial: false channel_shared: false }",
        [BLOB],
        expected=fork(lambda x, scale: formulas.normalize(x, scale, 1)),
    ),
    Case(
        "whole_image",
        "norm_param { eps: 4 }",
        [BLOB],
        expected=fork(lambda x, scale: formulas.normalize(x, scale, (1, 2, 3), 4)),
    ),
    Case(
        "scale_starts_at_1",
        "",
        [normal(2, 5)],
        params="fillers",
        expected=fork(lambda x, _: formulas.normalize(x, 1, 1)),
    ),
]

FEATURES = [fixed(normal(1, 2, 2, 3)), fixed(normal(1, 1, 40, 90))]
THREE_SIZES = "min_size: [32, 64, 128] step: 32"
PLAIN_CELL = [(0, 0, size, size) for size in (32, 64, 128)]
DENSE_CELL = [
    *((x, y, 31, 31) for y in (-16, -8, 0, 8) for x in (-16, -8, 0, 8)),
    *((x, y, 63, 63) for y in (-16, 0) for x in (-16, 0)),
    (0, 0, 127, 127),
]


def prior_case(name, text, cell, step, image=(40, 90), variance=0.1):
    """A whole net's other layers are silenced, so the priors are its only output."""
    boxes = formulas.priors(cell, (2, 3), image, step, variance)
    return Case(name, text, FEATURES, backward=False, expected=fork([boxes]))


def with_head(outputs, settings=THREE_SIZES, first=""):
    return f"""
        layer {{ name: "head" type: "Convolution" bottom: "x0" top: "head"
                 convolution_param {{ num_output: {outputs} kernel_size: 1 }} }}
        {first}
        layer {{ name: "priors" type: "PriorBox" bottom: "x0" bottom: "x1" top: "y0" prior_box_param {{ {settings} }} }}
        layer {{ name: "rest" type: "Silence" bottom: "head" }}
    """


SILENCED_PRIORS = f"""
    layer {{ name: "first" type: "PriorBox" bottom: "x0" bottom: "x1" top: "first"
             prior_box_param {{ {THREE_SIZES} }} }}
    layer {{ name: "unused" type: "Silence" bottom: "first" }}
"""

PRIOR_BOX = [
    prior_case(
        "sizes_and_ratios",
        "prior_box_param { min_size: 8 max_size: 18 aspect_ratio: [4, 0.25, 1] variance: [0.1, 0.1, 0.2, 0.2] }",
        [(0, 0, 8, 8), (0, 0, 12, 12), (0, 0, 16, 4), (0, 0, 4, 16)],
        step=(20, 30),
        variance=[0.1, 0.1, 0.2, 0.2],
    ),
    prior_case(
        "given_image_and_steps",
        "prior_box_param { min_size: 8.5 aspect_ratio: 4 flip: false img_h: 30 img_w: 20 step_h: 9 step_w: 7 }",
        [(0, 0, 8, 8), (0, 0, 16, 4)],
        step=(9, 7),
        image=(30, 20),
    ),
    prior_case(
        "both_sizes_drop_their_fraction",
        "prior_box_param { min_size: 8.9 max_size: 18.9 }",
        [(0, 0, 8, 8), (0, 0, 12, 12)],
        (20, 30),
    ),
    prior_case(
        "opencv_keeps_the_fraction",
        "prior_box_param { min_size: 8.5 keep_fraction: true }",
        [(0, 0, 8.5, 8.5)],
        (20, 30),
    ),
    prior_case("small_head_means_ssd", with_head(12), PLAIN_CELL, (32, 32)),
    prior_case("large_head_means_faceboxes", with_head(84), DENSE_CELL, (32, 32)),
    prior_case(
        "faceboxes_shrinks_every_layer", with_head(84, "min_size: 256", SILENCED_PRIORS), [(0, 0, 255, 255)], (20, 30)
    ),
    prior_case("told_which_fork", f"prior_box_param {{ {THREE_SIZES} faceboxes: true }}", DENSE_CELL, (32, 32)),
    Rejects("no_head", f"prior_box_param {{ {THREE_SIZES} }}", FEATURES, "ambiguous-layer", mentions="FaceBoxes"),
    Rejects("no_size", "", FEATURES, "missing-field"),
    Rejects("small_max_size", "prior_box_param { min_size: 8 max_size: 8 }", FEATURES, "bad-prior"),
    Rejects("one_step", "prior_box_param { min_size: 8 step_h: 4 }", FEATURES, "bad-prior"),
]

# The first two overlap by 0.6, and the third by nothing.
BOXES = np.array([[0, 0, 0.4, 0.4], [0.1, 0, 0.5, 0.4], [0.6, 0.6, 1.2, 1]])
SCORES = [0.9, 0.7, 0.2, 0.9, 0.8, 0.1, 0.9, 0.3, 0.6]


def detector_bottoms(images=1, offset=0.0):
    priors = np.reshape([BOXES, np.full((3, 4), 0.5)], (1, 2, 12))
    return [fixed(literal(offset, images, 12)), fixed(literal(SCORES, images, 9)), fixed(literal(priors))]


def detection_case(name, settings, found, images=1, offset=0.0, boxes=BOXES):
    """`found` lists (label, prior)."""
    rows = [[image, label, SCORES[3 * at + label], *boxes[at]] for image in range(images) for label, at in found]
    rows = rows or [[image, *[-1] * 6] for image in range(images)]
    return Case(
        name,
        f"detection_output_param {{ num_classes: 3 {settings} }}",
        detector_bottoms(images, offset),
        backward=False,
        expected=fork([np.array(rows)[None, None]]),
        reshaped=[(3, 12), (3, 9), (1, 2, 12)],
    )


DETECTION_OUTPUT = [
    detection_case("suppresses_within_a_class", "", [(1, 1), (1, 2), (2, 2), (2, 0)], images=2),
    detection_case("keeps_the_best", "keep_top_k: 3 nms_param { nms_threshold: 0.7 }", [(1, 1), (1, 0), (2, 2)]),
    detection_case(
        "threshold_adapts", "confidence_threshold: 0.65 nms_param { nms_threshold: 0.7 eta: 0.5 }", [(1, 1)]
    ),
    detection_case("no_background", "background_label_id: -1 nms_param { top_k: 1 }", [(0, 0), (1, 1), (2, 2)]),
    detection_case(
        "corners_move_and_clip",
        "keep_top_k: 2 clip: true nms_param { top_k: 1 }",
        [(1, 1), (2, 2)],
        offset=0.2,
        boxes=(BOXES + 0.1).clip(0, 1),
    ),
    detection_case(
        "corners_move_by_their_size",
        "code_type: CORNER_SIZE variance_encoded_in_target: true nms_param { top_k: 1 }",
        [(1, 1), (2, 2)],
        offset=0.25,
        boxes=BOXES + np.tile(BOXES[:, 2:] - BOXES[:, :2], 2) / 4,
    ),
    detection_case("finds_nothing", "confidence_threshold: 0.95", [], images=2),
    Rejects("wrong_class_count", "detection_output_param { num_classes: 2 }", detector_bottoms(), "shape-mismatch"),
    Rejects("no_classes", "", detector_bottoms(), "missing-field"),
]

ROI_SETTINGS = "roi_pooling_param { pooled_h: 2 pooled_w: 4 spatial_scale: 0.5 }"
ROI_POOLING = [
    Case(
        "regions",
        ROI_SETTINGS,
        [distinct(2, 3, 8, 11), ROIS],
        reshaped=[(3, 3, 5, 17), (4, 5)],
        expected=fork(lambda x, rois: formulas.roi_pool(x, rois, 2, 4, 0.5)),
    ),
    Case(
        "first_of_a_tie_gets_the_gradient",
        "roi_pooling_param { pooled_h: 1 pooled_w: 1 }",
        [literal([[[[0, 0, 1], [1, 1, 0], [1, 0, 1]]]]), fixed(literal([[0, 0, 0, 2, 2]]))],
        not_smooth="a tie",
        reshaped=[(1, 1, 3, 4), (2, 5)],
        expected=fork([np.ones((1, 1, 1, 1))], lambda dy, x, rois: dy * (np.arange(9) == 2).reshape(x.shape)),
    ),
    Rejects("image_not_in_the_batch", ROI_SETTINGS, [normal(1, 3, 8, 11), ROIS], "index-out-of-range"),
    Rejects("four_numbers_to_a_region", ROI_SETTINGS, [BLOB, normal(3, 4)], "shape-mismatch"),
    Rejects("no_size", "", [BLOB, ROIS], "missing-field"),
]

PSROI_SETTINGS = "psroi_pooling_param { spatial_scale: 0.5 output_dim: 3 group_size: 2 }"
PSROI_POOLING = [
    Case(
        "regions",
        PSROI_SETTINGS,
        [normal(2, 12, 8, 11), ROIS],
        reshaped=[(3, 12, 5, 17), (4, 5)],
        expected=fork(lambda x, rois: formulas.psroi_pool(x, rois, 3, 2, 0.5)),
    ),
    Rejects("wrong_channels", PSROI_SETTINGS, [BLOB, ROIS], "shape-mismatch"),
]

PAIR, WEIGHTS = [normal(3, 7), normal(3, 7)], fixed(positive(3, 7))
MAPS = [normal(2, 3, 4, 5), normal(2, 3, 4, 5)]


def divided_by(name, text, divisor):
    expected = fork(lambda a, b: formulas.smooth_l1(a, b) * len(a) / divisor)
    return Case(name, text, MAPS, expected=expected)


def unweighted_slopes(dy, a, b, weights):
    slope = (weights * (a - b)).clip(-1, 1) * dy / len(a)
    return slope, -slope


def position_losses(a, b):
    losses = np.where(abs(a - b) < 1, (a - b) ** 2 / 2, abs(a - b) - 0.5).sum(1, keepdims=True)
    return [np.array(losses.mean()), losses]


SMOOTH_L1_LOSS = [
    Case("plain", "", PAIR, expected=fork(formulas.smooth_l1)),
    Case(
        "inside_weights",
        "",
        [*PAIR, WEIGHTS],
        not_smooth="the forks leave the weights out of the gradient",
        expected=fork(formulas.smooth_l1, unweighted_slopes),
    ),
    divided_by("batch_size_by_default", "", 2),
    divided_by("rfcn_counts_positions", "loss_param { normalization: VALID }", 40),
    divided_by("rfcn_old_flag", "loss_param { normalize: false }", 2),
    divided_by("rfcn_not_normalised", "loss_param { normalization: NONE }", 1),
    divided_by("rfcn_fixed_divisor", "loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 7 }", 7),
    Case("rfcn_loss_of_each_position", "", MAPS, tops=2, backward=False, expected=fork(position_losses)),
    Case(
        "faster_rcnn_ignores_loss_param",
        "smooth_l1_loss_param { sigma: 1 } loss_param { normalization: NONE }",
        PAIR,
        warns=["ignored-field"],
        expected=fork(formulas.smooth_l1),
    ),
    Case(
        "both_weights",
        "smooth_l1_loss_param { sigma: 1.5 }",
        [*PAIR, WEIGHTS, WEIGHTS],
        expected=fork(lambda *bottoms: formulas.smooth_l1(*bottoms, sigma=1.5)),
    ),
    Rejects("unequal_shapes", "", [normal(3, 7), normal(3, 6)], "shape-mismatch"),
]

INTERP = [
    Case("to_a_size", "interp_param { height: 9 width: 3 }", [BLOB], expected=fork(lambda x: formulas.interp(x, 9, 3))),
    Case(
        "from_one_pixel",
        "interp_param { height: 3 width: 3 }",
        [normal(2, 3, 1, 1)],
        expected=fork(lambda x: formulas.interp(x, 3, 3)),
    ),
    Case(
        "crops_then_zooms",
        "interp_param { zoom_factor: 3 pad_beg: -1 }",
        [BLOB],
        expected=fork(lambda x: formulas.interp(x[..., 1:, 1:], 7, 10)),
    ),
    Case("shrinks", "interp_param { shrink_factor: 2 }", [BLOB], expected=fork(lambda x: formulas.interp(x, 2, 3))),
    Case(
        "to_a_second_bottom",
        "",
        [BLOB, fixed(normal(2, 1, 6, 7))],
        expected=fork(lambda x, _: formulas.interp(x, 6, 7)),
    ),
    Rejects("two_sizes", "interp_param { zoom_factor: 2 height: 3 width: 3 }", [BLOB], "bad-size"),
    Rejects("padding", "interp_param { zoom_factor: 2 pad_end: 1 }", [BLOB], "bad-size", mentions="pad_end"),
]

UNPOOLED = """
    layer { name: "pool" type: "Pooling" bottom: "x0" top: "pooled" top: "mask"
             pooling_param { kernel_size: 2 stride: 2 } }
    layer { name: "unpool" type: "Upsample" bottom: "pooled" bottom: "mask" top: "y0"
             upsample_param { pad_out_w: true } }
"""


def only_maxima(x):
    padded = np.pad(x, [(0, 0), (0, 0), (0, 0), (0, 1)], constant_values=-9)
    maxima = padded.reshape(*x.shape[:2], 2, 2, 3, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)
    return x * (x == maxima[..., :-1])


UPSAMPLE = [
    Case(
        "one_bottom_repeats",
        "upsample_param { scale: 3 }",
        [BLOB],
        expected=fork(lambda x: x.repeat(3, 2).repeat(3, 3)),
    ),
    *(
        Case(name, f"upsample_param {{ {fields} }}", [BLOB], expected=fork(lambda x: x.repeat(2, 2).repeat(3, 3)))
        for name, fields in [("scale_for_each_axis", "scale_h: 2 scale_w: 3"), ("size", "upsample_h: 8 upsample_w: 15")]
    ),
    Case(
        "last_of_distant_entries_stays",
        "upsample_param { upsample_h: 3 upsample_w: 3 }",
        [normal(1, 1, 3, 4), fixed(literal([4, 0, 8, 4, 1, 0, 2, 2, 8, 7, 0, 4], 1, 1, 3, 4))],
        not_smooth="SegNet gives a gradient to overwritten values too",
        reshaped=[(2, 1, 3, 4)] * 2,
        expected=fork(lambda x, places: formulas.unpool(x, places, 3, 3)),
    ),
    Case("two_bottoms_unpool", UNPOOLED, [distinct(2, 3, 4, 5)], expected=fork(only_maxima)),
    Case(
        "last_of_overlapping_windows_stays",
        "upsample_param { upsample_h: 5 upsample_w: 5 }",
        [normal(1, 2, 2, 2), fixed(literal([[12, 12, 10, 24], [0, 12, 12, 18]], 1, 2, 2, 2))],
        not_smooth="SegNet gives a gradient to overwritten values too",
        reshaped=[(2, 2, 2, 2)] * 2,
        expected=fork(lambda x, places: formulas.unpool(x, places, 5, 5)),
    ),
    Rejects("mask_outside_the_top", "", [normal(1, 1, 2, 2), literal(16, 1, 1, 2, 2)], "index-out-of-range"),
    Rejects("no_scale", "", [BLOB], "ambiguous-layer"),
    Rejects("segnet_field_without_mask", "upsample_param { pad_out_h: true }", [BLOB], "wrong-bottom-count"),
    Rejects("size_against_scale", "upsample_param { scale: 3 upsample_h: 8 upsample_w: 10 }", [BLOB], "bad-size"),
    Rejects("size_not_a_multiple", "upsample_param { upsample_h: 9 upsample_w: 10 }", [BLOB], "bad-size"),
]


def stored_statistics(x, scale, shift, mean, variance):
    return (x - mean) / np.sqrt(variance + 0.25) * scale + shift


def segnet_tops(x, scale, shift):
    moments = [moment((0, 2, 3), keepdims=True) for moment in (x.mean, x.var)]
    return [formulas.standardize(x, 1e-9) * scale + shift, *moments]


BN = [
    Case(
        "pspnet_learns",
        "bn_param { eps: 0.25 }",
        [BLOB],
        in_place=True,
        expected=fork(lambda x, scale, shift, *_: formulas.standardize(x, 0.25) * scale + shift),
    ),
    Case("pspnet_in_test", "bn_param { eps: 0.25 }", [BLOB], phase="TEST", expected=fork(stored_statistics)),
    Case(
        "frozen_overrides_lr_mult",
        "param { lr_mult: 1 } bn_param { eps: 0.25 frozen: true }",
        [BLOB],
        expected=fork(stored_statistics),
    ),
    Case(
        "segnet_learns_even_in_test",
        "bn_param { scale_filler { value: 1 } }",
        [BLOB],
        phase="TEST",
        expected=fork(lambda *given: segnet_tops(*given)[0]),
    ),
    Case("segnet_shows_its_statistics", "", [BLOB], tops=3, backward=False, expected=fork(segnet_tops)),
    Case("segnet_inference", "bn_param { bn_mode: INFERENCE }", [BLOB], expected=fork(lambda x, a, b: a * x + b)),
    Rejects("no_sign_of_either_fork", "", [BLOB], "ambiguous-layer"),
    Rejects("fields_of_both_forks", "bn_param { bn_mode: LEARN frozen: true }", [BLOB], "ambiguous-layer"),
]


def per_channel(*blobs):
    return [each.reshape(1, -1, 1, 1) for each in blobs]


BATCH_NORM = [
    Case(
        "nvcaffe_learns",
        "batch_norm_param { scale_bias: true eps: 0.25 }",
        [BLOB],
        in_place=True,
        expected=fork(
            lambda x, *blobs: formulas.standardize(x, 0.25) * per_channel(*blobs)[3] + per_channel(*blobs)[4]
        ),
    ),
    Case(
        "nvcaffe_in_test",
        "batch_norm_param { bias_filler { value: 1 } eps: 0.25 use_global_stats: false }",
        [BLOB],
        phase="TEST",
        expected=fork(lambda x, mean, variance, _, *rest: stored_statistics(x, *per_channel(*rest, mean, variance))),
    ),
]


def only_drops(y, x):
    assert ((y == 0) | (y == x)).all() and 0.6 < (y != 0).mean() < 0.9


UNSCALED = "dropout_param { dropout_ratio: 0.25 scale_train: false }"
DROPOUT = [
    Case("scales_in_test", UNSCALED, [BLOB], phase="TEST", expected=fork(lambda x: 0.75 * x)),
    Case("does_not_scale_in_training", UNSCALED, [BLOB], expected=Expected(FORK, check=only_drops)),
]

POOL = "kernel_size: 3 stride: 2"
POOLING = [
    Case(
        "ceil_mode_false",
        f"pooling_param {{ {POOL} ceil_mode: false }}",
        [distinct(1, 2, 4, 4)],
        expected=fork(lambda x: x[..., :3, :3].max((2, 3), keepdims=True)),
    ),
    Rejects(
        "ceil_mode_against_round_mode",
        f"pooling_param {{ {POOL} ceil_mode: true round_mode: FLOOR }}",
        [BLOB],
        "conflicting-fields",
    ),
]

CASES = {
    "Axpy": AXPY,
    "BN": BN,
    "BatchNorm": BATCH_NORM,
    "ConvolutionDepthwise": [
        DEPTHWISE,
        Case(
            "group_and_num_output_are_ignored",
            "convolution_param { num_output: 4 kernel_size: 1 group: 2 bias_term: false }",
            [BLOB],
            warns=["ignored-field"],
            expected=fork(lambda x, weights: x * weights[:, 0]),
        ),
    ],
    "CropCenter": CROP_CENTER,
    "DepthwiseConvolution": [
        DEPTHWISE,
        Case("group_counts", f"convolution_param {{ {GROUPED} }}", [BLOB], expected=like_convolution(GROUPED)),
    ],
    "DetectionOutput": DETECTION_OUTPUT,
    "Dropout": DROPOUT,
    "Interp": INTERP,
    "Normalize": NORMALIZE,
    "PSROIPooling": PSROI_POOLING,
    "Permute": PERMUTE,
    "Pooling": POOLING,
    "PriorBox": PRIOR_BOX,
    "ROIPooling": ROI_POOLING,
    "ReLU6": RELU6,
    "ShuffleChannel": SHUFFLE_CHANNEL,
    "SmoothL1Loss": SMOOTH_L1_LOSS,
    "Upsample": UPSAMPLE,
}
