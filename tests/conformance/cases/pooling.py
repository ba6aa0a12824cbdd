"""Pooling and SPP."""

import numpy as np

from tests.conformance import Case, Expected, Rejects, SameAs, distinct, literal, normal, positive

NAN = float("nan")
NO_ROUND_MODE = "round_mode is newer than Caffe 1.0"
GPU_ONLY = "Caffe pools stochastically only on a GPU"
OUTSIDE = "Caffe gives junk for a window outside the input, and corrupts the heap going back"
IMAGE = [normal(1, 1, 4, 4)]


def pool(settings):
    return f"pooling_param {{ {settings} }}"


def windows(x, kernel, stride):
    """Those that lie wholly inside, with their pixels on the last axis."""
    views = np.lib.stride_tricks.sliding_window_view(x, (kernel, kernel), (2, 3))[:, :, ::stride, ::stride]
    return views.reshape(*views.shape[:4], -1)


def every_other_pixel(x):
    return np.pad(x[:, :, ::2, ::2], [(0, 0), (0, 0), (0, 1), (0, 1)])


def squares_over_sum(x):
    seen = windows(np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)]), 3, 2)
    return (seen**2).sum(-1) / seen.sum(-1)


def drawn_in_proportion(y, x):
    """Each plane is 1 2 3 / 4 0 1. The second window overhangs, and sees only 3 and 1."""
    for drawn, shares in [(y[..., 0], {1: 1 / 7, 2: 2 / 7, 4: 4 / 7}), (y[..., 1], {1: 1 / 4, 3: 3 / 4})]:
        values, counts = np.unique(drawn, return_counts=True)
        assert list(values) == list(shares)
        np.testing.assert_allclose(counts / drawn.size, list(shares.values()), atol=0.03)


def drawn_from_its_plane(y, x):
    assert (x == y).any((2, 3)).all()


POOLING = [
    Case(
        "output_size_rounds_up", pool("kernel_size: 3 stride: 2"), [distinct(2, 19, 6, 7)], top_shapes=[(2, 19, 3, 3)]
    ),
    Case("stride_defaults_to_1", pool("kernel_size: 3 pad: 1"), [distinct(1, 67, 3, 4)], top_shapes=[(1, 67, 3, 4)]),
    Case(
        "window_starting_in_padding_is_dropped",
        pool("kernel_size: 2 stride: 2 pad: 1"),
        [distinct(1, 2, 3, 3)],
        top_shapes=[(1, 2, 2, 2)],
    ),
    Case(
        "padding_one_axis_drops_windows_on_both",
        pool("kernel_h: 3 kernel_w: 1 stride_h: 1 stride_w: 2 pad_h: 1 pad_w: 0"),
        [distinct(2, 3, 5, 4)],
        top_shapes=[(2, 3, 5, 2)],
    ),
    Case(
        "kernel_larger_than_input", pool("kernel_size: 3 stride: 2"), [distinct(1, 3, 2, 2)], top_shapes=[(1, 3, 1, 1)]
    ),
    Case("max_ignores_padding", pool("kernel_size: 3 pad: 1"), [normal(1, 2, 3, 4, mean=-9)]),
    Case("mask", pool("kernel_size: 3 stride: 2 pad: 1"), [distinct(2, 3, 6, 5)], tops=2),
    Case(
        "first_maximum_wins",
        pool("kernel_size: 3 stride: 2"),
        [literal([0, 1, 1, 0, 1, 1, 1], 1, 2, 5, 5)],
        tops=2,
        not_smooth="ties",
    ),
    Case(
        "average_counts_padding_but_not_overhang",
        pool("pool: AVE kernel_size: 3 stride: 2 pad: 1"),
        [normal(2, 19, 4, 6)],
    ),
    Case("average_oblong", pool("pool: AVE kernel_h: 2 kernel_w: 3 stride_h: 2 stride_w: 1"), [normal(1, 67, 5, 4)]),
    Case("global_average", pool("pool: AVE global_pooling: true"), [normal(2, 19, 3, 5)], top_shapes=[(2, 19, 1, 1)]),
    Case("global_max", pool("global_pooling: true stride: 1 pad: 0"), [distinct(2, 19, 3, 5)], tops=2),
    Case(
        "global_first_maximum_wins",
        pool("global_pooling: true"),
        [literal([0, 1, 1, 0, 1], 2, 2, 3, 3)],
        tops=2,
        not_smooth="ties",
    ),
    Case(
        "cudnn_engine_is_ignored",
        pool("kernel_size: 2 stride: 2 engine: CUDNN"),
        [distinct(1, 3, 4, 4)],
        expected=SameAs("a CPU build of Caffe aborts", pool("kernel_size: 2 stride: 2")),
    ),
    Case(
        "in_place",
        pool("kernel_size: 3 stride: 2"),
        [distinct(2, 3, 5, 5)],
        in_place=True,
        warns=["unsafe-in-place"],
        expected=SameAs("in place, Caffe gives -FLT_MAX"),
    ),
    Case(
        "floor",
        pool("kernel_size: 3 stride: 2 round_mode: FLOOR"),
        [distinct(2, 3, 6, 8)],
        top_shapes=[(2, 3, 2, 3)],
        expected=Expected(NO_ROUND_MODE, lambda x: windows(x, 3, 2).max(-1)),
    ),
    Case(
        "floor_average_padded",
        pool("pool: AVE kernel_size: 3 stride: 2 pad: 1 round_mode: FLOOR"),
        [normal(1, 3, 6, 4)],
        expected=Expected(NO_ROUND_MODE, lambda x: windows(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), 3, 2).mean(-1)),
    ),
    *(
        Case(
            f"{method.lower()}_window_outside_input_is_0",
            pool(f"pool: {method} kernel_size: 1 stride: 2"),
            [positive(1, 2, 4, 4)],
            warns=["empty-window"],
            expected=Expected(OUTSIDE, every_other_pixel),
        )
        for method in ("MAX", "AVE", "STOCHASTIC")
    ),
    Case(
        "nan_is_passed_over",
        pool("kernel_size: 2 stride: 2"),
        [literal([[[[NAN, 1, 2, 3, 1, 2], [4, 5, 6, NAN, 4, 3]]]])],
        backward=False,
    ),
    Case(
        "global_nan_is_passed_over",
        pool("global_pooling: true"),
        [literal([[[[1, NAN, 3]], [[1, 3, 2]]]])],
        tops=2,
        backward=False,
    ),
    Case(
        "stochastic_training",
        pool("pool: STOCHASTIC kernel_size: 2 stride: 2"),
        [literal([1, 2, 3, 4, 0, 1], 50, 60, 2, 3)],
        expected=Expected(GPU_ONLY, check=drawn_in_proportion),
        not_smooth="among so many draws, some are nearly ties",
    ),
    Case(
        "stochastic_global",
        pool("pool: STOCHASTIC global_pooling: true"),
        [positive(2, 3, 3, 4)],
        expected=Expected(GPU_ONLY, check=drawn_from_its_plane),
    ),
    Case(
        "stochastic_test",
        pool("pool: STOCHASTIC kernel_size: 3 stride: 2"),
        [positive(2, 3, 6, 4)],
        phase="TEST",
        expected=Expected(GPU_ONLY, squares_over_sum),
    ),
    Case(
        "stochastic_test_of_zeros",
        pool("pool: STOCHASTIC kernel_size: 3 stride: 2"),
        [literal(0, 1, 1, 3, 3)],
        phase="TEST",
        backward=False,
        expected=Expected(GPU_ONLY, [[[[[0]]]]]),
    ),
    Rejects("pad_as_large_as_kernel", pool("kernel_size: 2 pad: 2"), IMAGE, "pad-too-large"),
    Rejects("no_kernel", "", IMAGE, "bad-window"),
    Rejects("zero_stride", pool("kernel_size: 2 stride: 0"), IMAGE, "bad-window"),
    Rejects("pad_h_alone", pool("kernel_size: 2 pad_h: 1"), IMAGE, "bad-window"),
    Rejects("two_kinds_of_kernel", pool("kernel_size: 2 kernel_h: 2 kernel_w: 2"), IMAGE, "bad-window"),
    Rejects("no_output", pool("kernel_size: 7"), IMAGE, "empty-output", mentions="(1, 1, 4, 4)"),
    Rejects("three_axes", pool("kernel_size: 2"), [normal(1, 4, 4)], "bad-rank", mentions="(1, 4, 4)"),
    Rejects("global_with_kernel", pool("global_pooling: true kernel_size: 2"), IMAGE, "conflicting-fields"),
    Rejects("global_with_stride", pool("global_pooling: true stride: 2"), IMAGE, "conflicting-fields"),
    Rejects("padded_stochastic", pool("pool: STOCHASTIC kernel_size: 2 pad: 1"), IMAGE, "bad-window"),
    Rejects("mask_of_average", pool("pool: AVE kernel_size: 2"), IMAGE, "wrong-top-count", tops=2),
]

SPP = [
    Case(
        "bins_are_not_adaptive",
        "spp_param { pyramid_height: 3 }",
        [distinct(2, 3, 7, 10)],
        top_shapes=[(2, 63)],
        reshaped=[(1, 3, 8, 12)],
    ),
    Case("average", "spp_param { pyramid_height: 2 pool: AVE }", [normal(2, 17, 5, 4)]),
    Case(
        "one_level_is_not_flattened",
        "spp_param { pyramid_height: 1 }",
        [distinct(2, 3, 4, 5)],
        top_shapes=[(2, 3, 1, 1)],
    ),
    Rejects(
        "too_many_levels",
        "spp_param { pyramid_height: 3 }",
        [normal(1, 1, 5, 5)],
        "pad-too-large",
        mentions="(1, 1, 5, 5)",
    ),
    Rejects("absurd_height", "spp_param { pyramid_height: 4000000000 }", IMAGE, "pad-too-large"),
    Rejects("no_height", "", IMAGE, "missing-field"),
]

CASES = {"Pooling": POOLING, "SPP": SPP}
