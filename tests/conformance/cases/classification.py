"""Softmax, SoftmaxWithLoss and Accuracy."""

import numpy as np

from tests.conformance import Case, Expected, Rejects, distinct, fixed, labels, literal, normal

NAN = float("nan")
MASTER_TIES = "Caffe 1.0 lets the highest index win a tie"
SCORES = normal(3, 4)
MAPS = [normal(2, 4, 3, 5), labels(2, 1, 3, 5, classes=4)]


def classes(*numbers):
    return fixed(literal(list(numbers)))


def loss_and_probabilities(x, label):
    p = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    return -np.log(p[np.arange(len(x)), label.astype(int)]).mean(), p


def scored(name, text, bottoms, **fields):
    return Case(name, text, bottoms, backward=False, phase="TEST", **fields)


SOFTMAX = [
    Case("channels", "", [normal(2, 19, 3, 5)]),
    Case("rows_in_place", "", [normal(3, 67)], in_place=True, phase="TEST"),
    Case("last_axis", "softmax_param { axis: -1 }", [normal(2, 3, 5)]),
    Case("first_axis", "softmax_param { axis: 0 }", [normal(5)]),
    Case("large_scores", "", [normal(3, 4, mean=500)]),
    Rejects("axis_out_of_range", "softmax_param { axis: 2 }", [SCORES], "bad-axis", mentions="(3, 4)"),
]

SOFTMAX_WITH_LOSS = [
    Case("rows", "", [normal(5, 67), labels(5, classes=67)], top_shapes=[()]),
    Case("maps_with_a_weight", "loss_weight: 0.3", MAPS),
    *(
        Case(f"normalization_{mode.lower()}", f"loss_param {{ ignore_label: 2 normalization: {mode} }}", MAPS)
        for mode in ("VALID", "FULL", "BATCH_SIZE", "NONE")
    ),
    Case("old_normalize_false", "loss_param { ignore_label: 2 normalize: false }", MAPS),
    Case("old_normalize_true", "loss_param { ignore_label: 2 normalize: true }", MAPS),
    Case("normalization_beats_normalize", "loss_param { normalize: false normalization: NONE }", MAPS),
    Case(
        "batch_is_all_axes_before_the_classes",
        "softmax_param { axis: 2 } loss_param { normalization: BATCH_SIZE }",
        [normal(2, 3, 4, 5), labels(2, 3, 5, classes=4)],
    ),
    Case("ignored_label_out_of_range", "loss_param { ignore_label: 255 }", [SCORES, classes(1, 255, 0)]),
    Case("ignored_label_is_negative", "loss_param { ignore_label: -1 }", [SCORES, classes(-1, 3, 0)]),
    Case("all_ignored", "loss_param { ignore_label: 1 }", [SCORES, classes(1, 1, 1)]),
    Case("labels_are_truncated", "", [SCORES, classes(1.9, -0.5, 3.2)]),
    Case("unnamed_top", "", [SCORES, classes(0, 3, 1)], tops=0),
    Case("tops_out_at_87", "", [literal([[0, 200]]), classes(0)], not_smooth="the gradient ignores the floor"),
    Case(
        "second_top_is_the_probabilities",
        "",
        [SCORES, classes(0, 3, 1)],
        tops=2,
        expected=Expected("Caffe aborts", loss_and_probabilities),
    ),
    Rejects(
        "label_too_large", "", [SCORES, classes(0, 4, 1)], "index-out-of-range", mentions="4, outside the range 0 to 3"
    ),
    Rejects("negative_label", "", [SCORES, classes(0, -1, 1)], "index-out-of-range", mentions="-1"),
    Rejects("nan_label", "", [SCORES, classes(0, NAN, 1)], "index-out-of-range"),
    Rejects("one_hot_labels", "", [SCORES, labels(3, 4, classes=2)], "shape-mismatch", mentions="needs 3 labels"),
    Rejects("transposed_labels", "", [normal(2, 4, 3), labels(3, 2, classes=4)], "shape-mismatch"),
]

ACCURACY = [
    scored("top_1", "", [distinct(40, 3), labels(40, classes=3)], top_shapes=[()]),
    scored("top_k", "accuracy_param { top_k: 25 }", [distinct(20, 67), labels(20, classes=67)]),
    scored("maps_by_class", "accuracy_param { ignore_label: 2 top_k: 2 }", MAPS, tops=2),
    scored("last_axis", "accuracy_param { axis: -1 }", [distinct(4, 5, 3), labels(4, 5, classes=3)]),
    scored("absent_class_scores_0", "", [distinct(30, 4), labels(30, classes=3)], tops=2, top_shapes=[(), (4,)]),
    scored(
        "tie_counts_against_the_label",
        "",
        [literal([[1, 1, 1], [0, 2, 2], [2, 2, 0], [0, 0, 1]]), classes(2, 2, 0, 2)],
        expected=Expected(MASTER_TIES, [0.25]),
    ),
    scored(
        "tie_within_top_k",
        "accuracy_param { top_k: 2 }",
        [literal([[1, 1, 1], [2, 2, 0]]), classes(2, 0)],
        expected=Expected(MASTER_TIES, [0.5]),
    ),
    scored(
        "all_ignored",
        "accuracy_param { ignore_label: 1 }",
        [SCORES, classes(1, 1, 1)],
        expected=Expected("Caffe 1.0 gives NaN", [0]),
    ),
    scored(
        "nan_is_never_correct",
        "accuracy_param { top_k: 2 }",
        [literal([[NAN, 0, 0], [3, NAN, 0], [NAN, NAN, NAN], [3, 0, 0]]), classes(0, 0, 0, 0)],
        expected=Expected("Caffe can count it as correct", [0.25]),
    ),
    Rejects("top_k_above_the_classes", "accuracy_param { top_k: 5 }", [SCORES, classes(0, 1, 2)], "bad-top-k"),
    Rejects("label_too_large", "", [SCORES, classes(0, 9, 1)], "index-out-of-range", mentions="9"),
    Rejects("too_few_labels", "", [SCORES, classes(0, 1)], "shape-mismatch"),
]

CASES = {"Softmax": SOFTMAX, "SoftmaxWithLoss": SOFTMAX_WITH_LOSS, "Accuracy": ACCURACY}
