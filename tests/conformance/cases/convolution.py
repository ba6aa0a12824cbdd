"""Convolution, Deconvolution, Im2col and InnerProduct."""

from tests.conformance import Case, Rejects, SameAs, normal

IMAGE = [normal(1, 4, 5, 5)]


def conv(settings):
    return f"convolution_param {{ {settings} }}"


def product(settings):
    return f"inner_product_param {{ {settings} }}"


CONVOLUTION = [
    Case("three_by_three", conv("num_output: 19 kernel_size: 3 pad: 1"), [normal(2, 5, 6, 7)]),
    Case("many_channels", conv("num_output: 67 kernel_size: 3 pad: 1"), [normal(1, 17, 4, 3)], phase="TEST"),
    Case("pointwise", conv("num_output: 18 kernel_size: 1 bias_term: false"), [normal(2, 67, 3, 5)]),
    Case("strided_pointwise", conv("num_output: 5 kernel_size: 1 stride: 2"), [normal(2, 19, 6, 5)]),
    Case("stem", conv("num_output: 8 kernel_size: 7 stride: 2 pad: 3"), [normal(1, 3, 14, 17)]),
    Case("overhang", conv("num_output: 3 kernel_size: 5 stride: 2"), [normal(2, 2, 4, 4)], top_shapes=[(2, 3, 1, 1)]),
    Case("pad_wider_than_kernel", conv("num_output: 3 kernel_size: 2 pad: 3"), [normal(1, 2, 2, 3)]),
    Case(
        "pad_h_alone",
        conv("num_output: 3 kernel_h: 3 kernel_w: 2 stride_h: 1 stride_w: 3 pad_h: 1"),
        [normal(2, 2, 5, 9)],
        top_shapes=[(2, 3, 5, 3)],
    ),
    Case(
        "dilated",
        conv("num_output: 4 kernel_size: 3 dilation: [2, 3] pad: [2, 1] stride: [2, 1]"),
        [normal(2, 3, 7, 8)],
    ),
    Case("groups", conv("num_output: 34 kernel_size: 3 group: 2"), [normal(2, 6, 4, 5)]),
    Case("depthwise", conv("num_output: 19 kernel_size: 3 pad: 1 stride: 2 group: 19"), [normal(2, 19, 5, 6)]),
    Case("depthwise_doubling", conv("num_output: 6 kernel_size: 3 group: 3"), [normal(2, 3, 4, 5)]),
    Case("one_spatial_axis", conv("num_output: 4 kernel_size: 3 stride: 2 pad: 1"), [normal(2, 3, 9)]),
    Case("three_spatial_axes", conv("num_output: 4 kernel_size: [2, 3, 2] pad: 1 group: 2"), [normal(2, 4, 3, 4, 3)]),
    Case("no_spatial_axes", conv("num_output: 4 kernel_size: 1"), [normal(2, 3)], top_shapes=[(2, 4)]),
    Case("axis_2", conv("num_output: 4 kernel_size: 3 axis: 2"), [normal(2, 3, 2, 4, 5)], top_shapes=[(2, 3, 4, 2, 3)]),
    Case("axis_0", conv("num_output: 4 kernel_size: 3 axis: 0"), [normal(2, 4, 5)]),
    Case("forced_general_im2col", conv("num_output: 3 kernel_size: 3 force_nd_im2col: true"), IMAGE),
    Case("two_bottoms_share_the_weights", conv("num_output: 3 kernel_size: 3"), IMAGE * 2, tops=2),
    Case("weights_start_at_0", conv("num_output: 3 kernel_size: 3"), IMAGE, params="fillers"),
    Rejects("no_outputs", conv("kernel_size: 3"), IMAGE, "missing-field"),
    Rejects("no_kernel", conv("num_output: 2"), IMAGE, "bad-window"),
    Rejects("stride_h_alone", conv("num_output: 2 kernel_size: 3 stride_h: 2"), IMAGE, "bad-window"),
    Rejects("zero_dilation", conv("num_output: 2 kernel_size: 3 dilation: 0"), IMAGE, "bad-window"),
    Rejects("three_sizes_for_two_axes", conv("num_output: 2 kernel_size: [1, 1, 1]"), IMAGE, "bad-window"),
    Rejects("zero_groups", conv("num_output: 2 kernel_size: 3 group: 0"), IMAGE, "bad-group"),
    Rejects("uneven_groups", conv("num_output: 3 kernel_size: 3 group: 3"), IMAGE, "bad-group"),
    Rejects("kernel_too_large", conv("num_output: 2 kernel_size: 7"), IMAGE, "empty-output", mentions="(1, 4, 5, 5)"),
    Rejects("one_top_for_two_bottoms", conv("num_output: 2 kernel_size: 3"), IMAGE * 2, "wrong-top-count"),
    Rejects(
        "unlike_bottoms", conv("num_output: 2 kernel_size: 3"), [*IMAGE, normal(1, 4, 5, 6)], "shape-mismatch", tops=2
    ),
]

DECONVOLUTION = [
    Case(
        "upsampling",
        conv("num_output: 19 kernel_size: 4 stride: 2 pad: 1"),
        [normal(2, 5, 3, 4)],
        top_shapes=[(2, 19, 6, 8)],
    ),
    Case("stride_beyond_kernel", conv("num_output: 3 kernel_size: 2 stride: 3"), [normal(1, 67, 2, 3)], phase="TEST"),
    Case(
        "depthwise", conv("num_output: 17 group: 17 kernel_size: 4 stride: 2 bias_term: false"), [normal(1, 17, 3, 2)]
    ),
    Case("dilated_groups", conv("num_output: 6 group: 2 kernel_size: [3, 2] dilation: 2 pad: [1, 0]"), IMAGE),
    Case("one_spatial_axis", conv("num_output: 2 kernel_size: 3 stride: 2"), [normal(2, 3, 5)]),
    Case("three_spatial_axes", conv("num_output: 2 kernel_size: 3 stride: [1, 2, 2] pad: 1"), [normal(1, 3, 3, 2, 3)]),
    Case("two_bottoms_at_axis_2", conv("num_output: 2 kernel_size: 2 axis: 2"), [normal(2, 2, 3, 3, 2)] * 2, tops=2),
    Rejects("pad_leaves_nothing", conv("num_output: 2 kernel_size: 2 pad: 3"), IMAGE, "empty-output"),
]

IM2COL = [
    Case("padded", conv("kernel_size: 3 stride: 2 pad: 1"), [normal(2, 3, 6, 5)], top_shapes=[(2, 27, 3, 3)]),
    Case("dilated_oblong", conv("kernel_h: 2 kernel_w: 3 dilation: 2"), [normal(1, 17, 4, 6)]),
    Case("overhang", conv("kernel_size: 5 stride: 2"), [normal(1, 2, 4, 4)]),
    Case("three_spatial_axes", conv("kernel_size: 2 pad: [0, 1, 0]"), [normal(2, 2, 3, 2, 3)]),
    Case("axis_2", conv("kernel_size: 2 axis: 2"), [normal(2, 3, 2, 5)]),
    Rejects("kernel_too_large", conv("kernel_size: 7"), IMAGE, "empty-output"),
]

INNER_PRODUCT = [
    Case("flattens_from_axis_1", product("num_output: 19"), [normal(3, 5, 3, 2)], top_shapes=[(3, 19)]),
    Case("one_row", product("num_output: 67"), [normal(1, 70)], phase="TEST"),
    Case("transposed_without_bias", product("num_output: 5 transpose: true bias_term: false"), [normal(17, 7)]),
    Case("last_axis", product("num_output: 4 axis: -1"), [normal(2, 3, 5)], top_shapes=[(2, 3, 4)]),
    Case("axis_0", product("num_output: 1 axis: 0"), [normal(2, 3)], top_shapes=[(1,)], reshaped=[(3, 2)]),
    Case(
        "in_place",
        product("num_output: 4"),
        [normal(3, 4)],
        in_place=True,
        warns=["unsafe-in-place"],
        expected=SameAs("in place, Caffe gives zeros"),
    ),
    Rejects("no_outputs", "", [normal(2, 3)], "missing-field"),
    Rejects("axis_out_of_range", product("num_output: 2 axis: 2"), [normal(2, 3)], "bad-axis"),
]

CASES = {"Convolution": CONVOLUTION, "Deconvolution": DECONVOLUTION, "Im2col": IM2COL, "InnerProduct": INNER_PRODUCT}
