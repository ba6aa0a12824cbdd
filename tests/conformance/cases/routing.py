"""ReLU, Dropout, Split, Concat and Crop, which pass elements on or hold them back."""

import numpy as np

from tests.conformance import Case, Expected, Rejects, SameAs, distinct, literal, normal, positive

RANDOM = "the draws are not Caffe's"
BLOB = normal(2, 3, 6, 7)


def drops(ratio):
    def check(y, x):
        kept = y != 0
        np.testing.assert_allclose(y[kept], x[kept] / (1 - ratio), rtol=1e-6)
        assert abs(kept.mean() - (1 - ratio)) < 0.03
        assert (kept[0] != kept[1]).any()

    return Expected(RANDOM, check=check)


RELU = [
    Case("plain", "", [distinct(2, 19, 3, 5)]),
    Case("leaky_in_place", "relu_param { negative_slope: 0.1 }", [distinct(3, 67)], in_place=True),
    Case("no_slope_at_0", "", [literal([-1, 0, 1])], not_smooth="the kink"),
    Case("negative_slope_at_0", "relu_param { negative_slope: 0.1 }", [literal([-1, 0, 1])], not_smooth="the kink"),
    Case(
        "slope_below_0_in_place",
        "relu_param { negative_slope: -0.5 }",
        [distinct(3, 5)],
        in_place=True,
        expected=SameAs("Caffe's gradient is wrong in place"),
    ),
]

DROPOUT = [
    Case("half_by_default", "", [positive(4, 19, 7, 9)], expected=drops(0.5)),
    Case("in_place", "dropout_param { dropout_ratio: 0.2 }", [positive(50, 67)], in_place=True, expected=drops(0.2)),
    Case("own_phase_overrides_the_nets", "phase: TRAIN", [positive(50, 67)], phase="TEST", expected=drops(0.5)),
    Case("identity_in_test", "", [normal(2, 5)], phase="TEST"),
    Case("ratio_0", "dropout_param { dropout_ratio: 0 }", [normal(2, 5)]),
    Rejects("ratio_1", "dropout_param { dropout_ratio: 1 }", [normal(2, 5)], "bad-ratio"),
]

SPLIT = [
    Case("gradients_add_up", "", [normal(2, 19, 3)], tops=3),
    Case("one_top", "", [normal(2, 3)]),
]

CONCAT = [
    Case("channels", "", [normal(2, 19, 3, 5), normal(2, 1, 3, 5), normal(2, 67, 3, 5)], top_shapes=[(2, 87, 3, 5)]),
    Case("batch_by_concat_dim", "concat_param { concat_dim: 0 }", [normal(2, 3, 4), normal(1, 3, 4)]),
    Case("last_axis", "concat_param { axis: -1 }", [normal(2, 3, 2, 4), normal(2, 3, 2, 1)]),
    Case("one_bottom", "", [normal(2, 3)]),
    Rejects("other_axes_differ", "", [normal(2, 3), normal(3, 3)], "shape-mismatch", mentions="(2, 3) and (3, 3)"),
    Rejects("ranks_differ", "", [normal(2, 3), normal(2, 3, 1)], "shape-mismatch"),
    Rejects("axis_and_concat_dim", "concat_param { axis: 1 concat_dim: 1 }", [normal(2, 3)] * 2, "conflicting-fields"),
]

CROP = [
    Case("starts_at_0_on_the_image_axes", "", [normal(2, 19, 6, 7), normal(1, 1, 3, 4)], top_shapes=[(2, 19, 3, 4)]),
    Case("one_offset_serves_all_axes", "crop_param { axis: 1 offset: 1 }", [BLOB, normal(2, 2, 3, 4)]),
    Case("offset_for_each_axis", "crop_param { axis: 0 offset: [1, 0, 3, 2] }", [BLOB, normal(1, 3, 3, 4)]),
    Case("last_axis", "crop_param { axis: -1 offset: 2 }", [normal(3, 7), normal(3, 5)]),
    Case("nothing_to_cut", "", [BLOB, BLOB]),
    Rejects(
        "beyond_the_edge", "crop_param { offset: 4 }", [BLOB, normal(2, 3, 3, 3)], "shape-mismatch", mentions="(6, 7)"
    ),
    Rejects("too_many_offsets", "crop_param { offset: [0, 0, 0] }", [BLOB, BLOB], "bad-offset"),
    Rejects("ranks_differ", "", [BLOB, normal(3, 3)], "shape-mismatch"),
]

CASES = {"ReLU": RELU, "Dropout": DROPOUT, "Split": SPLIT, "Concat": CONCAT, "Crop": CROP}
