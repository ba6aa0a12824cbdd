"""Activations other than ReLU, PReLU and Dropout."""

import numpy as np

from tests.conformance import Case, Expected, Rejects, SameAs, distinct, literal, normal, positive

NEW = "it is newer than Caffe 1.0"
WRONG_IN_PLACE = SameAs("Caffe's gradient is wrong in place")
X, POSITIVE = [distinct(2, 19, 3)], [positive(2, 19, 3)]
EXTREMES = [literal([-200, -90, -20, -1, 0, 1, 20, 90, 200])]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def power(settings):
    return f"power_param {{ {settings} }}"


CASES = {
    "AbsVal": [
        Case("plain", "", X),
        Case("slope_at_0_is_0", "", [literal([-1, 0, 2])], not_smooth="the kink is the point"),
    ],
    "BNLL": [
        Case("plain", "", X),
        Case("does_not_overflow", "", EXTREMES),
        Case("in_place", "", X, in_place=True, expected=WRONG_IN_PLACE),
    ],
    "Clip": [
        Case("plain", "clip_param { min: -0.9 max: 0.6 }", X, expected=Expected(NEW, lambda x: x.clip(-0.9, 0.6))),
        Case(
            "gradient_passes_at_both_bounds",
            "clip_param { min: -1 max: 2 }",
            [literal([-3, -1, 0, 2, 3])],
            expected=Expected(NEW, [[-1, -1, 0, 2, 2]], lambda dy, x: dy * [0, 1, 1, 1, 0]),
            not_smooth="the kinks are the point",
        ),
        Rejects("no_bounds", "", X, "missing-field"),
        Rejects("min_above_max", "clip_param { min: 1 max: 0 }", X, "bad-range"),
    ],
    "ELU": [
        Case("plain", "", X),
        Case("in_place", "elu_param { alpha: 0.3 }", X, in_place=True),
        Case("negative_alpha", "elu_param { alpha: -0.5 }", X),
        Case("slope_at_0_is_alpha", "elu_param { alpha: 0.5 }", EXTREMES, not_smooth="it has a kink at 0"),
    ],
    "Exp": [
        Case("base_defaults_to_e", "", X),
        Case("affine", "exp_param { base: 2 scale: -1.5 shift: 0.5 }", X, in_place=True),
        Case("shift_with_base_e", "exp_param { shift: 1 }", X),
        Rejects("base_0", "exp_param { base: 0 }", X, "bad-base"),
    ],
    "Log": [
        Case("base_defaults_to_e", "", POSITIVE),
        Case("affine", "log_param { base: 10 scale: 3 shift: 0.5 }", POSITIVE),
        Case("in_place", "log_param { shift: 1 }", POSITIVE, in_place=True, expected=WRONG_IN_PLACE),
        Rejects("base_1", "log_param { base: 1 }", X, "bad-base"),
        Rejects("negative_base", "log_param { base: -2 }", X, "bad-base"),
    ],
    "Power": [
        Case("general", power("power: 0.37 scale: 0.83 shift: 1.4"), POSITIVE),
        Case("default_is_identity", "", X),
        Case("square", power("power: 2 scale: 0.5 shift: -1"), X),
        Case("root", power("power: 0.5"), POSITIVE),
        Case("reciprocal", power("power: -1"), POSITIVE),
        Case("cube_of_negatives", power("power: 3 shift: -3"), X),
        Case("power_0_is_1", power("power: 0"), [literal([-1, 0, 2])]),
        Case("scale_0_is_constant", power("power: 2 scale: 0 shift: 3"), X),
        Case("in_place", power("scale: -2 shift: 1"), X, in_place=True, expected=WRONG_IN_PLACE),
        Case(
            "cube_at_0",
            power("power: 3"),
            [literal([-1, 0, 2])],
            expected=Expected("Caffe's gradient is NaN at 0", [[-1, 0, 8]], lambda dy, x: dy * [3, 0, 12]),
        ),
    ],
    "Sigmoid": [
        Case("plain", "sigmoid_param { engine: CAFFE }", X),
        Case("saturates", "", EXTREMES, in_place=True),
    ],
    "Swish": [
        Case("plain", "", X, expected=Expected(NEW, lambda x: x * sigmoid(x))),
        Case("beta", "swish_param { beta: 1.5 }", EXTREMES, expected=Expected(NEW, lambda x: x * sigmoid(1.5 * x))),
    ],
    "TanH": [
        Case("plain", "tanh_param { engine: CAFFE }", X),
        Case("saturates", "", EXTREMES, in_place=True),
        Case("near_0", "", [normal(20, scale=1e-5)]),
    ],
    "Threshold": [
        Case("default_is_0", "", X, backward=False),
        Case("is_strict", "threshold_param { threshold: 0.5 }", [literal([0.25, 0.5, 0.75])], backward=False),
    ],
}
