"""The losses other than SoftmaxWithLoss."""

import numpy as np

from tests.conformance import Case, Expected, Rejects, fixed, labels, literal, normal, positive, uniform
from tests.conformance.cases.wiring import layer

SCORES = [normal(5, 4), labels(5, classes=4)]
PAIRS = [normal(8, 3, scale=0.5), normal(8, 3, scale=0.5), labels(8, classes=2)]
GUARDED = "Caffe adds 1e-4 to the distance in the gradient alone"
SOME_IGNORED = [normal(3, 2, 4), fixed(literal([1, 0, -1, 0.5, 1], 3, 2, 4))]
MATRIX = fixed(positive(1, 1, 4, 4))
MAPS = [normal(2, 4, 3, 2), labels(2, 3, 2, classes=4), MATRIX]


def infogain(name, bottoms, fields="", tops="y", **settings):
    """Caffe aborts if `force_backward` reaches the matrix, so a param for each score collects the gradient."""
    text = layer("Bias", "x0", "scores", "bias_param { axis: 0 num_axes: -1 }")
    text += layer("InfogainLoss", "scores x1 x2", tops, fields)
    return Case(name, text, bottoms, force_backward=False, reshaped="the scores are a param", **settings)


CASES = {
    "EuclideanLoss": [
        Case("half_the_squares_per_item", "loss_weight: 0.3", [normal(3, 5, 2), normal(3, 5, 2)], top_shapes=[()]),
        Case("column_against_list", "", [normal(4, 1), normal(4)]),
        Case(
            "five_axes",
            "",
            [normal(2, 3, 2, 2, 2), normal(2, 3, 2, 2, 2)],
            expected=Expected("Caffe aborts", lambda a, b: np.sum((a - b) ** 2) / 4),
        ),
        Rejects("other_item_size", "", [normal(2, 3), normal(2, 4)], "shape-mismatch"),
        Rejects("other_batch_size", "", [normal(2, 3), normal(3, 2)], "shape-mismatch"),
        Rejects("no_axes", "", [normal(), normal()], "shape-mismatch"),
    ],
    "ContrastiveLoss": [
        Case("plain", "loss_weight: 2 contrastive_loss_param { margin: 1.5 }", PAIRS, not_smooth=GUARDED),
        Case("legacy_version", "contrastive_loss_param { margin: 1.5 legacy_version: true }", PAIRS),
        Case(
            "labels_are_truncated_and_nonzero_is_similar",
            "",
            [normal(4, 2, 1, 1, scale=0.2), normal(4, 2, 1, 1, scale=0.2), fixed(literal([2, -1, 0.5, 0]))],
            not_smooth=GUARDED,
        ),
        Case(
            "pairs_that_nearly_coincide",
            "",
            [literal([[0, 0], [1e-4, 0]]), literal(0, 2, 2), fixed(literal([0, 0]))],
            not_smooth=GUARDED,
        ),
        Rejects("too_few_labels", "", [normal(3, 2), normal(3, 2), labels(2, classes=2)], "shape-mismatch"),
    ],
    "HingeLoss": [
        Case("one_against_all", "loss_weight: 0.5", SCORES),
        Case("l2", "hinge_loss_param { norm: L2 }", SCORES),
        Case("classes_span_all_later_axes", "", [normal(3, 2, 3), labels(3, 1, classes=6)]),
        Rejects("label_out_of_range", "", [normal(2, 3), literal([0, 3])], "index-out-of-range", mentions="3"),
    ],
    "MultinomialLogisticLoss": [
        Case("takes_probabilities", "loss_weight: 2", [uniform(5, 4, low=0.1), labels(5, classes=4)]),
        Case("floors_at_1e_minus_20", "", [literal([[0, 1]]), fixed(literal([0]))], not_smooth="it is at the floor"),
        Rejects("label_out_of_range", "", [positive(2, 3), literal([0, -1])], "index-out-of-range"),
    ],
    "SigmoidCrossEntropyLoss": [
        Case("divides_by_the_batch_size", "loss_weight: 0.7", [normal(3, 5, 2), fixed(uniform(3, 10))]),
        Case("large_logits", "", [literal([[-200, -30, 0, 30, 200]]), fixed(literal([[1, 0, 1, 0, 1]]))]),
        *(
            Case(name, f"loss_param {{ ignore_label: -1 {setting} }}", SOME_IGNORED)
            for name, setting in {
                "ignore_label": "",
                "valid": "normalization: VALID",
                "full": "normalization: FULL",
                "none": "normalization: NONE",
                "old_normalize": "normalize: true",
            }.items()
        ),
        Case(
            "all_ignored", "loss_param { ignore_label: 0 normalization: VALID }", [normal(2, 3), fixed(uniform(2, 3))]
        ),
        Rejects("other_count", "", [normal(2, 3), normal(2, 2)], "shape-mismatch"),
    ],
    "InfogainLoss": [
        infogain("applies_softmax_itself", [*SCORES, MATRIX], "loss_weight: 2"),
        infogain("ignore_label", MAPS, "loss_param { ignore_label: 1 }"),
        infogain("batch_size", MAPS, "loss_param { ignore_label: 1 normalization: BATCH_SIZE }"),
        infogain("last_axis", [normal(2, 3, 4), labels(2, 3, classes=4), MATRIX], "infogain_loss_param { axis: -1 }"),
        infogain(
            "floors_at_1e_minus_20",
            [literal([[0, 80, 1, 2]]), fixed(literal([0])), MATRIX],
            not_smooth="it is at the floor",
        ),
        Case("second_top_is_the_probabilities", "loss_weight: [1, 0]", [*SCORES, MATRIX], tops=2, backward=False),
        Rejects("no_matrix", "", SCORES, "missing-field"),
        Rejects("missing_file", 'infogain_loss_param { source: "absent.binaryproto" }', SCORES, "unreadable-file"),
        Rejects("matrix_of_another_size", "", [*SCORES, positive(3, 3)], "shape-mismatch"),
        Rejects("label_out_of_range", "", [normal(1, 4), literal([4]), MATRIX], "index-out-of-range"),
    ],
}
