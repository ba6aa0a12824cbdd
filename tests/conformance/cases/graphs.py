"""The rules that join layers into a net: writing in place, sharing, loss weights, and where gradients go."""

import numpy as np

from tests.conformance import Case, Expected, Rejects, SameAs, distinct, labels, literal, normal, positive
from tests.conformance.cases.wiring import layer

ROWS, IMAGE = [normal(4, 3)], [distinct(2, 3, 4, 4)]
TWO = [normal(4, 3), normal(4, 3)]
BLOCKED = "the gradient is cut off on purpose"
BIAS = "scale_param { bias_term: true }"


def dense(bottom, top, fields="", outputs=3, settings=""):
    return layer(
        "InnerProduct", bottom, top, f"inner_product_param {{ num_output: {outputs} {settings} }} {fields}", top
    )


def chain(steps, in_place):
    """A learned layer, then the steps: each a type, perhaps followed by a space and its fields."""
    text, bottom = layer("Bias", "x0", "y", "bias_param { axis: -1 }", "first"), "y"
    for index, step in enumerate(steps):
        kind, _, fields = step.partition(" ")
        top = bottom if in_place else f"y{index}"
        text, bottom = text + layer(kind, bottom, top, fields, f"step{index}"), top
    return text


def right_in_caffe(name, *steps, **settings):
    return Case(name, chain(steps, in_place=True), IMAGE, **settings)


def wrong_in_caffe(name, *steps, bottoms=IMAGE, **settings):
    apart = SameAs("Caffe gets this wrong in place", chain(steps, in_place=False))
    return Case(name, chain(steps, in_place=True), bottoms, expected=apart, **settings)


def then_dropout(kind, function):
    def check(y, x, bias):
        kept = y != 0
        assert 0 < kept.mean() < 1
        np.testing.assert_allclose(y[kept], 2 * function(x + bias)[kept])

    oracle = Expected("Caffe's gradient is wrong, and its random numbers are its own", check=check)
    return Case(f"{kind.lower()}_then_dropout", chain([kind, "Dropout"], in_place=True), IMAGE, expected=oracle)


def eltwise_in_place(operation, **settings):
    fields = f"eltwise_param {{ operation: {operation} }}"
    apart = SameAs("Caffe loses the first input, or its gradient", layer("Eltwise", "x0 x1", "y", fields))
    return Case(
        f"eltwise_{operation.lower()}", layer("Eltwise", "x0 x1", "x0", fields), TWO, expected=apart, **settings
    )


UNSAFE = {"warns": ["unsafe-in-place"]}
IN_PLACE = [
    right_in_caffe("batch_norm_scale_relu", "BatchNorm", f"Scale {BIAS}", "ReLU"),
    right_in_caffe("folded_for_inference", "BatchNorm", f"Scale {BIAS}", "ReLU", "Dropout", phase="TEST"),
    wrong_in_caffe("relu_then_batch_norm", "ReLU", "BatchNorm"),
    wrong_in_caffe("relu_then_scale", "ReLU", f"Scale {BIAS}"),
    wrong_in_caffe("relu_with_negative_slope", "ReLU relu_param { negative_slope: -0.5 }"),
    wrong_in_caffe("power_log_bnll", "BNLL", "Power power_param { power: 2 shift: 1 }", "Log"),
    wrong_in_caffe("mvn", "MVN mvn_param { across_channels: true }"),
    wrong_in_caffe("pooling", "Pooling pooling_param { kernel_size: 3 pad: 1 }", **UNSAFE),
    wrong_in_caffe("lrn", "LRN lrn_param { local_size: 3 }", **UNSAFE),
    wrong_in_caffe("inner_product", "InnerProduct inner_product_param { num_output: 3 }", bottoms=ROWS, **UNSAFE),
    Case(
        "lrn_then_scale",
        layer("LRN", "x0", "y") + layer("Scale", "y", "y"),
        IMAGE,
        expected=SameAs("Caffe's gradient is wrong", layer("LRN", "x0", "a") + layer("Scale", "a", "y")),
    ),
    then_dropout("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
    then_dropout("TanH", np.tanh),
    then_dropout("ELU", lambda x: np.where(x > 0, x, np.expm1(x))),
    eltwise_in_place("SUM", **UNSAFE),
    eltwise_in_place("MAX", **UNSAFE),
    eltwise_in_place("PROD", **UNSAFE),
    Case(
        "constant_dummy_data_is_fresh_each_pass",
        layer("DummyData", "", "y", "dummy_data_param { shape { dim: 2 } data_filler { value: 1 } }")
        + layer("Power", "y", "y", "power_param { scale: 2 }"),
        passes=3,
        backward=False,
        expected=Expected("Caffe gives 2, then 4, then 8", [[2, 2]]),
    ),
    Rejects("after_another_reader", layer("TanH", "x0", "a") + layer("ReLU", "x0", "x0"), ROWS, "duplicate-top"),
    Rejects("name_reused", layer("TanH", "x0", "a") + layer("ReLU", "a", "x0"), ROWS, "duplicate-top"),
]


def through(kind, fields=""):
    """An in-place ReLU on a top that is its bottom's storage, between two other readers of that bottom."""
    before, view = layer("Exp", "x0", "before"), layer(kind, "x0", "view", fields)
    text = before + view + layer("ReLU", "view", "view") + layer("Sigmoid", "x0", "later")
    apart = before + layer("ReLU", "x0", "a") + layer(kind, "a", "view", fields) + layer("Sigmoid", "a", "later")
    warns = ["shared-storage"]
    return [
        Case(f"{kind.lower()}_forward", text, IMAGE, backward=False, warns=warns),
        Case(
            kind.lower(), text, IMAGE, expected=SameAs("Caffe's gradient is not that of its values", apart), warns=warns
        ),
    ]


SHARED_STORAGE = [
    *through("Flatten"),
    *through("Reshape", "reshape_param { shape { dim: [0, 0, -1] } }"),
    *through("Split"),
    *through("Slice"),
    Case(
        "flatten_of_reshape_keeps_the_gradient",
        layer("Reshape", "x0", "a", "reshape_param { shape { dim: [0, 0, -1] } }") + layer("Flatten", "a", "y"),
        IMAGE,
        expected=SameAs("Caffe loses the gradient between the two", layer("Flatten", "x0", "y")),
    ),
]

NAMES = 'param { name: "w" } param { name: "b" }'
SHARED_PARAMS = [
    Case("side_by_side", dense("x0", "a", NAMES) + dense("x1", "b", NAMES), TWO),
    Case("one_after_the_other", dense("x0", "a", NAMES) + layer("TanH", "a", "a") + dense("a", "b", NAMES), ROWS),
    Case(
        "permissive_compares_counts",
        dense("x0", "a", 'param { name: "w" }', 2) + dense("a", "b", 'param { name: "w" share_mode: PERMISSIVE }'),
        ROWS,
    ),
    Case(
        "tied_by_transposing",
        dense("x0", "a", 'param { name: "w" }', 2) + dense("a", "b", 'param { name: "w" }', settings="transpose: true"),
        ROWS,
    ),
    Case(
        "owner_initialises",
        dense("x0", "a", NAMES, settings="weight_filler { value: 1 }")
        + dense("a", "b", NAMES, settings="weight_filler { value: 5 }"),
        ROWS,
        params="fillers",
    ),
    Rejects("strict_compares_shapes", dense("x0", "a", NAMES, 2) + dense("a", "b", NAMES), ROWS, "bad-sharing"),
    Rejects(
        "multipliers_disagree",
        dense("x0", "a", 'param { name: "w" decay_mult: 1 }') + dense("a", "b", 'param { name: "w" decay_mult: 0 }'),
        ROWS,
        "bad-sharing",
    ),
]

CUT = dense("x0", "a") + dense("x1", "b") + layer("EuclideanLoss", "a b", "y", "propagate_down: [true, false]")
GRADIENT_FLOW = [
    Case("propagate_down", CUT, TWO, force_backward=False, not_smooth=BLOCKED),
    Case("force_backward_overrides_propagate_down", CUT, TWO),
    Case(
        "propagate_down_on_one_branch_of_a_split",
        dense("x0", "a") + dense("a", "b", "propagate_down: false") + dense("a", "c"),
        ROWS,
        force_backward=False,
        not_smooth=BLOCKED,
    ),
    Case(
        "frozen_layer_passes_gradients_on",
        dense("x0", "a") + dense("a", "b", "param { lr_mult: 0 } param { lr_mult: 0 }"),
        ROWS,
        force_backward=False,
    ),
    Case("force_backward_reaches_frozen_params", dense("x0", "a", "param { lr_mult: 0 }"), ROWS),
    Case(
        "branch_without_a_loss",
        dense("x0", "a") + dense("a", "b") + layer("Silence", "b", "") + layer("TanH", "a", "y"),
        ROWS,
        force_backward=False,
    ),
    Rejects(
        "propagate_down_too_short", layer("Eltwise", "x0 x1", "y", "propagate_down: false"), TWO, "bad-propagate-down"
    ),
]

UNNAMED_LOSS = layer("EuclideanLoss", "x0 x1", "", name="unnamed")
UNWEIGHTED = layer("EuclideanLoss", "x0 x1", "a", "loss_weight: 0")
DOUBLED = layer("Power", "a", "y", "power_param { scale: 2 }")
REAL_LOSS = dense("x0", "a") + layer("SoftmaxWithLoss", "a x1", "y")
LOSS_WEIGHTS = [
    Case("on_any_top", layer("TanH", "x0", "y", "loss_weight: -0.5"), ROWS),
    Case("one_for_each_top", layer("Slice", "x0", "a b c", "loss_weight: [2, 0, 0.5]"), ROWS),
    Case("on_a_top_that_is_read", dense("x0", "a", "loss_weight: 0.5") + layer("TanH", "a", "y"), ROWS),
    Case("automatic_top", UNNAMED_LOSS, TWO, top_shapes=[]),
    Case("automatic_top_with_a_weight", layer("EuclideanLoss", "x0 x1", "", "loss_weight: 3"), TWO, top_shapes=[]),
    Case(
        "weighted_loss_that_is_read_counts_once",
        layer("EuclideanLoss", "x0 x1", "a", "loss_weight: 3") + DOUBLED,
        TWO,
        expected=SameAs(
            "Caffe moves the weight to a Split, and then reports the loss with the default weight as well",
            layer("EuclideanLoss", "x0 x1", "b", "loss_weight: 3", "weighted") + UNWEIGHTED + DOUBLED,
        ),
    ),
    Case(
        "loss_that_is_read_keeps_its_default_weight",
        layer("EuclideanLoss", "x0 x1", "a") + DOUBLED,
        TWO,
        expected=SameAs(
            "Caffe overwrites the weight",
            UNNAMED_LOSS + UNWEIGHTED + DOUBLED,
        ),
    ),
    Case(
        "silenced_loss_keeps_its_default_weight",
        layer("EuclideanLoss", "x0 x1", "a") + layer("Silence", "a", ""),
        TWO,
        expected=SameAs("Caffe zeroes the weight", UNNAMED_LOSS),
    ),
    Case(
        "on_an_in_place_scale",
        layer("Scale", "x0", "x0", "loss_weight: 1"),
        ROWS,
        params=[literal(2, 3)],
        passes=2,
        expected=SameAs("Caffe's gradient compounds", layer("Scale", "x0", "y", "loss_weight: 1")),
    ),
    Case(
        "hinge_loss_of_weight_0_adds_nothing",
        REAL_LOSS + layer("HingeLoss", "a x1", "hinge", "loss_weight: 0") + layer("Silence", "hinge", ""),
        [normal(4, 3), labels(4, classes=3)],
        force_backward=False,
        expected=SameAs("Caffe leaks scratch values into the gradient", REAL_LOSS),
    ),
    Rejects("too_few", layer("Slice", "x0", "a b c", "loss_weight: [1, 1]"), ROWS, "bad-loss-weights"),
]

GAIN = 'python_param { module: "tests.compiler.user_layers" layer: "Gain" param_str: "1" }'
AS_SCALE = SameAs("the recording Caffe cannot import this layer", layer("Scale", "x0", "y", name="subject"))

CASES = {
    "in_place": IN_PLACE,
    "shared_storage": SHARED_STORAGE,
    "shared_params": SHARED_PARAMS,
    "gradient_flow": GRADIENT_FLOW,
    "loss_weights": LOSS_WEIGHTS,
    "Python": [
        Case("learns", GAIN, ROWS, params=[positive()], expected=AS_SCALE),
        Case("in_place", GAIN, ROWS, in_place=True, expected=AS_SCALE),
        Rejects("no_module", 'python_param { module: "absent_module" layer: "A" }', ROWS, "missing-module"),
    ],
}
