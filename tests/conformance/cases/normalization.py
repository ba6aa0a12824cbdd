"""BatchNorm, MVN and LRN."""

import numpy as np

from tests.conformance import Case, Expected, Rejects, SameAs, literal, normal, positive

UNTRAINED = [literal([0], 3), literal([0], 3), literal([0])]
FROZEN = "param { lr_mult: 0 } " * 3


def standardized(x, *statistics):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


BATCH_NORM = [
    Case("batch_statistics", "", [normal(3, 19, 3, 5, mean=2, scale=3)]),
    Case("statistics_start_at_0", "", [normal(2, 67, 2, 3, mean=1)], params="fillers", passes=3),
    Case("eps_and_fraction", "batch_norm_param { eps: 0.5 moving_average_fraction: 0.7 }", [normal(5, 3)], passes=2),
    Case("large_mean", "", [normal(4, 3, 5, 5, mean=100)]),
    Case("one_value_in_each_channel", "", [normal(1, 3)], reshaped=[(6, 3)]),
    Case("five_axes_in_place", FROZEN, [normal(2, 3, 2, 3, 2)], in_place=True),
    Case("test_uses_global_statistics", "", [normal(2, 19, 3, 5)], phase="TEST"),
    Case("untrained_multiplies_by_316", "", [normal(2, 3)], params=UNTRAINED, phase="TEST"),
    Case("zero_weight_discards_sums", "", [normal(2, 3)], params=[None, None, literal([0])], phase="TEST"),
    Case("global_statistics_in_training", "batch_norm_param { use_global_stats: true }", [normal(2, 67, 1, 3)]),
    Case(
        "batch_statistics_update_in_test",
        "batch_norm_param { use_global_stats: false }",
        [normal(3, 4, 2, 2)],
        phase="TEST",
        passes=3,
    ),
    Case("three_params_are_frozen", "param { lr_mult: 1 } " * 3, [normal(5, 3)]),
    Case("one_axis", "", [normal(7)], expected=Expected("Caffe aborts", standardized)),
    Rejects("learned_statistics", "param { lr_mult: 1 }", [normal(2, 3)], "bad-multiplier"),
    Rejects("scalar", "", [normal()], "bad-axis"),
]

MVN = [
    Case("each_channel", "", [normal(2, 19, 3, 5, mean=1, scale=2)]),
    Case("across_channels", "mvn_param { across_channels: true }", [normal(2, 3, 4, 5, mean=1)]),
    Case("mean_only", "mvn_param { normalize_variance: false }", [normal(2, 3, 4, 5, mean=1)]),
    Case(
        "eps_is_outside_the_root",
        "mvn_param { eps: 0.5 }",
        [normal(2, 3, 4, 5)],
        not_smooth="Caffe's gradient takes eps to be negligible",
    ),
    Case("padded_to_four_axes", "mvn_param { across_channels: true }", [normal(3, 7)], top_shapes=[(3, 7, 1, 1)]),
    Case("in_place", "", [normal(2, 3, 4, 5)], in_place=True, expected=SameAs("Caffe's gradient is wrong in place")),
]

LRN = [
    Case("across_channels", "lrn_param { local_size: 5 alpha: 0.8 beta: 0.75 k: 2 }", [normal(2, 19, 3, 5)]),
    Case("defaults", "", [normal(1, 67, 2, 3)]),
    Case("window_wider_than_the_channels", "lrn_param { local_size: 7 beta: 0.6 }", [normal(2, 2, 3, 3)]),
    Case("one_channel_windows", "lrn_param { local_size: 1 beta: 0.5 }", [normal(2, 3, 1, 1)]),
    Case(
        "within_channel_ignores_k",
        "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 alpha: 2 k: 9 }",
        [normal(2, 19, 4, 5)],
    ),
    Case("window_wider_than_the_image", "lrn_param { norm_region: WITHIN_CHANNEL beta: 0.6 }", [positive(1, 3, 2, 3)]),
    Case(
        "in_place",
        "",
        [normal(2, 6, 2, 3)],
        in_place=True,
        warns=["unsafe-in-place"],
        expected=SameAs("Caffe's values are wrong in place"),
    ),
    Rejects("even_size", "lrn_param { local_size: 4 }", [normal(1, 5, 2, 2)], "bad-window"),
    Rejects("two_axes", "", [normal(2, 5)], "bad-rank", mentions="(2, 5)"),
]

CASES = {"BatchNorm": BATCH_NORM, "MVN": MVN, "LRN": LRN}
