"""Scale, Bias, PReLU and Eltwise."""

from tests.conformance import Case, Expected, Rejects, SameAs, distinct, literal, normal

BLOB = normal(2, 3, 4, 5)


def eltwise(settings):
    return f"eltwise_param {{ {settings} }}"


SCALE = [
    Case("channels_with_bias", "scale_param { bias_term: true }", [normal(2, 19, 3, 5)]),
    Case("starts_at_1_without_bias", "", [normal(2, 67)], params="fillers"),
    Case("in_place_in_test", "scale_param { bias_term: true }", [normal(2, 67, 2, 3)], in_place=True, phase="TEST"),
    Case("scalar", "scale_param { num_axes: 0 bias_term: true }", [BLOB]),
    Case("all_remaining_axes", "scale_param { axis: -2 num_axes: -1 }", [BLOB]),
    Case("batch_of_1_accumulates", "scale_param { bias_term: true }", [normal(1, 3, 2, 2)]),
    Case(
        "as_large_as_its_input", "scale_param { axis: 0 num_axes: -1 }", [normal(2, 3)], reshaped="the weights fix it"
    ),
    Case("second_bottom_aligns_at_axis", "", [normal(2, 3, 3), normal(3)], reshaped=[(1, 4, 2), (4,)]),
    Case("second_bottom_from_axis_0", "scale_param { axis: 0 }", [normal(2, 19, 3, 5), normal(2, 19)]),
    Case("second_bottom_and_bias", "scale_param { bias_term: true }", [BLOB, normal(3, 4)]),
    Case("second_bottom_is_scalar", "scale_param { axis: 3 }", [BLOB, normal()]),
    Rejects("trailing_axes_do_not_align", "", [BLOB, normal(4, 5)], "shape-mismatch", mentions="(4, 5)"),
    Rejects("too_many_axes", "scale_param { axis: 2 num_axes: 3 }", [BLOB], "bad-axis"),
    Rejects("negative_count", "scale_param { num_axes: -2 }", [BLOB], "bad-axis"),
]

BIAS = [
    Case("channels", "", [normal(2, 19, 3, 5)]),
    Case("starts_at_0", "", [normal(2, 3)], params="fillers"),
    Case("two_axes_in_place", "bias_param { num_axes: 2 }", [BLOB], in_place=True),
    Case("scalar", "bias_param { num_axes: 0 }", [BLOB]),
    Case("second_bottom", "bias_param { axis: -2 }", [BLOB, normal(4, 5)]),
    Rejects("second_bottom_too_long", "bias_param { axis: 3 }", [BLOB, normal(5, 2)], "shape-mismatch"),
    Rejects("axis_out_of_range", "bias_param { axis: 4 }", [BLOB], "bad-axis"),
]

PRELU = [
    Case("each_channel", "", [distinct(2, 19, 3, 5)]),
    Case("starts_at_a_quarter", "", [distinct(2, 67)], params="fillers"),
    Case("shared_slope_is_a_scalar", "prelu_param { channel_shared: true }", [distinct(2, 3, 4)]),
    Case("in_place_with_negative_slopes", "", [distinct(2, 3, 2, 2)], params=[normal(mean=-3)], in_place=True),
    Case("slope_applies_at_0", "", [literal([[0, 1, -1], [2, 0, 0]])], not_smooth="the kink"),
    Rejects("no_channels", "", [normal(4)], "bad-axis"),
]

# Every way for three bottoms to tie.
TIES = [literal([1, 1, 0, 1, 2]), literal([1, 1, 1, 0, 1]), literal([1, 0, 1, 1, 2])]
WITH_ZEROS = [literal([0, 2, 0, 3]), literal([4, 0, 0, 5])]

ELTWISE = [
    Case("sum", "", [normal(2, 19, 3, 5)] * 2),
    Case("coefficients", eltwise("coeff: [1, -1, 0.5]"), [normal(2, 67)] * 3),
    Case("product", eltwise("operation: PROD"), [BLOB] * 3),
    Case("product_with_zeros", eltwise("operation: PROD"), WITH_ZEROS),
    Case("unstable_product", eltwise("operation: PROD stable_prod_grad: false"), [BLOB] * 2),
    Case(
        "unstable_product_with_zeros",
        eltwise("operation: PROD stable_prod_grad: false"),
        WITH_ZEROS,
        expected=Expected("Caffe divides by 0", lambda a, b: a * b, lambda dy, a, b: [dy * b, dy * a]),
    ),
    Case("maximum", eltwise("operation: MAX"), [BLOB] * 3),
    Case("ties_go_to_bottom_1_then_0", eltwise("operation: MAX"), TIES, not_smooth="ties"),
    Case("maximum_ignores_coeff", eltwise("operation: MAX coeff: [2, -1]"), [BLOB] * 2, warns=["ignored-field"]),
    *(
        Case(
            f"{operation.lower()}_in_place",
            eltwise(f"operation: {operation}"),
            [BLOB] * 2,
            in_place=True,
            warns=["unsafe-in-place"],
            expected=SameAs("in place, Caffe loses the first bottom"),
        )
        for operation in ("SUM", "MAX", "PROD")
    ),
    Rejects("never_broadcasts", "", [normal(4, 1), normal(4)], "shape-mismatch", mentions="(4, 1) and (4)"),
    Rejects("too_few_coefficients", eltwise("coeff: 1"), [BLOB] * 2, "bad-coeff"),
    Rejects("coefficients_of_a_product", eltwise("operation: PROD coeff: [1, 2]"), [BLOB] * 2, "bad-coeff"),
    Rejects("one_bottom", "", [BLOB], "wrong-bottom-count"),
]

CASES = {"Scale": SCALE, "Bias": BIAS, "PReLU": PRELU, "Eltwise": ELTWISE}
