"""Layers that move, rank, sum or look up elements."""

from tests.conformance import Case, Expected, Rejects, distinct, labels, literal, normal
from tests.conformance.cases.wiring import layer

X = [normal(2, 6, 3, 4)]
# Caffe aborts if `force_backward` reaches indices or a selector, so a learned layer in front asks for gradients.
LEARNED = layer("Bias", "x0", "learned")
FILTER = LEARNED + layer("Filter", "learned x1 x2", "a b") + layer("EuclideanLoss", "a b", "y")


def reshape(dims, settings=""):
    return f"reshape_param {{ shape {{ dim: {dims} }} {settings} }}"


def argmax(name, settings, shape, top_shape):
    return Case(name, f"argmax_param {{ {settings} }}", [distinct(*shape)], top_shapes=[top_shape], backward=False)


def embed(settings=""):
    return f"embed_param {{ input_dim: 5 num_output: 7 {settings} }}"


def dummy(settings):
    return f"dummy_data_param {{ {settings} }}"


CASES = {
    "Flatten": [
        Case("default", "", X, top_shapes=[(2, 72)]),
        Case("axis_0", "flatten_param { axis: 0 }", X, top_shapes=[(144,)]),
        Case("middle_axes", "flatten_param { axis: -3 end_axis: -2 }", X, top_shapes=[(2, 18, 4)]),
        Case("no_axes_add_one", "flatten_param { axis: 2 end_axis: 1 }", X, top_shapes=[(2, 6, 1, 3, 4)]),
        Rejects("end_before_start", "flatten_param { axis: 3 end_axis: 1 }", X, "bad-axis"),
    ],
    "Reshape": [
        Case("copy_and_infer", reshape([0, -1, 0, 2]), X, top_shapes=[(2, 12, 3, 2)]),
        Case("one_axis", reshape([2, 3], "axis: 1 num_axes: 1"), X, top_shapes=[(2, 2, 3, 3, 4)]),
        Case("axis_minus_1_is_after_the_last", reshape([1], "axis: -1"), X, top_shapes=[(2, 6, 3, 4, 1)]),
        Case("copies_count_from_axis", reshape([0, -1], "axis: -4"), X, top_shapes=[(2, 6, 12)]),
        Case("insert_an_axis", reshape([1], "num_axes: 0"), X, top_shapes=[(1, 2, 6, 3, 4)]),
        Case("to_no_axes", "", [normal(1, 1)], top_shapes=[()], reshaped=[(1,)]),
        Rejects("wrong_count", reshape([5, 5]), X, "shape-mismatch"),
        Rejects("indivisible", reshape([-1, 5]), X, "shape-mismatch"),
        Rejects("two_inferred", reshape([-1, -1]), X, "bad-shape"),
        Rejects("nothing_to_copy", reshape([0, 0, 0, 0, 0]), X, "bad-shape"),
        Rejects("too_many_axes", reshape([-1], "axis: 2 num_axes: 3"), X, "bad-axis"),
    ],
    "Slice": [
        Case("equal_parts", "", X, tops=3, top_shapes=[(2, 2, 3, 4)] * 3),
        Case(
            "points_are_positions",
            "slice_param { axis: -1 slice_point: [1, 3] }",
            X,
            tops=3,
            top_shapes=[(2, 6, 3, 1), (2, 6, 3, 2), (2, 6, 3, 1)],
        ),
        Case("slice_dim", "slice_param { slice_dim: 0 slice_point: 1 }", X, tops=2),
        Case("one_top", "", X),
        Rejects("indivisible", "", X, "bad-slice", tops=4),
        Rejects("too_few_points", "slice_param { slice_point: 2 }", X, "bad-slice", tops=3),
        Rejects("point_past_the_end", "slice_param { slice_point: 7 }", X, "bad-slice", tops=2),
        Rejects("axis_and_slice_dim", "slice_param { axis: 1 slice_dim: 1 }", X, "conflicting-fields", tops=2),
    ],
    "Tile": [
        Case("repeats_whole_blocks", "tile_param { tiles: 3 }", X, top_shapes=[(2, 18, 3, 4)]),
        Case("first_axis", "tile_param { axis: 0 tiles: 2 }", X),
        Case("last_axis", "tile_param { axis: -1 tiles: 2 }", X),
        Rejects("no_tiles", "", X, "missing-field"),
    ],
    "Silence": [
        Case(
            "swallows_outputs_and_gradients",
            layer("Slice", "x0", "a b") + layer("Silence", "a x1", "") + layer("TanH", "b", "y"),
            [normal(2, 4), labels(2, classes=3)],
            top_shapes=[(2, 2)],
        )
    ],
    "Reduction": [
        Case("default_gives_no_axes", "", X, top_shapes=[()]),
        Case("asum", "reduction_param { operation: ASUM axis: 1 coeff: 0.5 }", X, top_shapes=[(2,)]),
        Case("sumsq", "reduction_param { operation: SUMSQ axis: -1 }", X, top_shapes=[(2, 6, 3)]),
        Case("mean", "reduction_param { operation: MEAN axis: 2 coeff: -3 }", X, top_shapes=[(2, 6)]),
        Rejects("axis_past_the_last", "reduction_param { axis: 4 }", X, "bad-axis"),
    ],
    "ArgMax": [
        argmax("default", "", (3, 7), (3, 1, 1)),
        argmax("indices_then_values", "top_k: 3 out_max_val: true", (2, 3, 2, 2), (2, 2, 3, 1)),
        argmax("axis", "axis: 1 top_k: 2", (2, 5, 3), (2, 2, 3)),
        argmax("axis_with_values_alone", "axis: -1 top_k: 2 out_max_val: true", (2, 3, 5), (2, 3, 2)),
        Case("ties_go_to_the_highest_index", "argmax_param { top_k: 3 }", [literal([[1, 5, 5, 1]])], backward=False),
        Rejects("top_k_too_large", "argmax_param { axis: 0 top_k: 3 }", X, "bad-top-k"),
        Rejects("top_k_0", "argmax_param { top_k: 0 }", X, "bad-top-k"),
    ],
    "BatchReindex": [
        Case(
            "repeats_add_their_gradients",
            layer("Bias", "x0", "learned", "bias_param { axis: 0 num_axes: -1 }")
            + layer("BatchReindex", "learned x1", "y"),
            [normal(4, 3, 2), labels(7, classes=3)],
            force_backward=False,
            reshaped=[(4, 3, 2), (2,)],
        ),
        Rejects("index_out_of_range", "", [normal(2, 3), literal([0, 2])], "index-out-of-range", mentions="2"),
        Rejects("indices_not_a_list", "", [normal(2, 3), labels(2, 1, classes=2)], "shape-mismatch"),
    ],
    "Embed": [
        Case("has_a_bias", embed(), [labels(4, 3, classes=5)], top_shapes=[(4, 3, 7)], force_backward=False),
        Case("no_bias", embed("bias_term: false"), [labels(9, classes=5)], force_backward=False),
        Rejects(
            "index_too_large", embed(), [literal([1, 5])], "index-out-of-range", mentions="5, outside the range 0 to 4"
        ),
        Rejects("negative_index", embed(), [literal([-1])], "index-out-of-range", mentions="-1"),
        Rejects("no_input_dim", "embed_param { num_output: 2 }", [literal([0])], "missing-field"),
    ],
    "Parameter": [
        Case("is_its_blob", "parameter_param { shape { dim: [2, 3] } }", top_shapes=[(2, 3)]),
        Case("starts_at_0", "parameter_param { shape { dim: 3 } }", params="fillers"),
        Rejects("negative_size", "parameter_param { shape { dim: -1 } }", error="bad-shape"),
    ],
    "Filter": [
        Case(
            "keeps_what_is_not_0",
            "",
            [normal(4, 3, 2), normal(4), literal([[1], [0], [-0.5], [2]])],
            tops=2,
            top_shapes=[(3, 3, 2), (3,)],
            backward=False,
        ),
        Case("keeps_nothing", "", [normal(2, 3), literal([0, 0])], top_shapes=[(0, 3)], backward=False),
        Case("trains", FILTER, [normal(4, 3), normal(4, 3), literal([1, 0, 0, 1])], force_backward=False),
        Case(
            "empty_batch_has_no_loss",
            FILTER,
            [normal(2, 3), normal(2, 3), literal([0, 0])],
            force_backward=False,
            expected=Expected("Caffe divides by the batch size", [0], [[0, 0, 0]]),
        ),
        Rejects("wide_selector", "", [normal(2, 3), normal(2, 2)], "shape-mismatch"),
        Rejects("other_batch_size", "", [normal(2, 3), normal(3)], "shape-mismatch"),
        Rejects("a_top_for_the_selector", "", [normal(2, 3), normal(2)], "wrong-top-count", tops=2),
    ],
    "DummyData": [
        Case("zeros_by_default", dummy("shape { dim: [2, 3] }"), tops=2, top_shapes=[(2, 3)] * 2, backward=False),
        Case(
            "old_sizes_and_a_filler_each",
            dummy(
                "num: 2 channels: [3, 1] height: 1 width: [2, 4] data_filler { value: 1.5 } data_filler { value: -2 }"
            ),
            tops=2,
            top_shapes=[(2, 3, 1, 2), (2, 1, 1, 4)],
            backward=False,
        ),
        Rejects("no_shape", "", error="bad-count"),
        Rejects("old_sizes_incomplete", dummy("num: 2 channels: 3"), error="bad-count", mentions="height"),
        Rejects("both_kinds_of_size", dummy("num: 2 shape { dim: 2 }"), error="conflicting-fields"),
        Rejects("two_fillers_for_one_top", dummy("shape { } data_filler { } data_filler { }"), error="bad-count"),
    ],
}
