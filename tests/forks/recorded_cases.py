"""Host layers from forks, and settings that choose among ops that the conformance table runs. One engine runs these."""

import numpy as np

from tests.conformance import Case, Rejects, distinct, fixed, labels, literal, normal, positive, uniform
from tests.conformance.cases import recorded_forks as base
from tests.conformance.cases.recorded_forks import BLOB, CLASSES, EDGES, FEATURES, PIXELS, ROIS, VOLUME, WIDE

BIASES = "biases: [10, 14, 23, 27, 37, 58, 60, 50, 70, 90, 100, 80]"
V2_BIASES = "biases: [0.5, 0.6, 1, 2, 2, 1, 2, 2.5, 3, 3]"
V2_HEAD, V3_HEAD = normal(2, 40, 4, 4), normal(2, 24, 3, 4)
OBJECTS = [
    [[0, 0.3, 0.4, 0.5, 0.5], [2, 0.32, 0.42, 0.45, 0.55], [0, 0.31, 0.41, 0.5, 0.6], [1, 0.8, 0.9, 0.1, 0.15]],
    [[1, 0.6, 0.5, 0.7, 0.9], [2, 0.1, 0.2, 0.2, 0.3], [1, 0.55, 0.1, 0.8, 0.1], [0, 0, 0, 0, 0]],
]
TRUTH = fixed(literal(np.pad(OBJECTS, [(0, 0), (0, 296), (0, 0)])[:, None]))
RPN = [fixed(uniform(1, 12, 5, 6)), fixed(normal(1, 24, 5, 6, scale=0.4)), fixed(literal([[80, 96, 1.5, 2]]))]
ANCHORS = "ratio: [0.5, 1, 2.669] scale: [1, 3]"
HARDEST = [
    fixed(literal([[image, 0, 0, 9, 9] for image in (0, 1, 0, 0, 1, 2, 0, 1)], 8, 5, 1, 1)),
    *(fixed(each) for each in (distinct(8, 1, 1, 1), labels(8, 1, 1, 1, classes=5), positive(8, 4, 1, 1))),
]
STEPS = normal(7, 4, 5, scale=2)
# A repeat, one with padding, no label at all, and too many to fit.
TEXTS = fixed(literal([[1, 1, 2, 0, 0], [3, 0, 4, 0, 0], [0, 0, 0, 0, 0], [2, 2, 2, 2, 2]]))
PATHS = np.eye(4)[[[1, 1, 0, 1, 2], [0, 3, 3, 0, 0], [2, 0, 2, 2, 1]]]
READINGS = fixed(literal([[1, 1, 2], [3, 0, 0], [2, 1, 0]]))


def yolov3(name, settings="", mask=(3, 4, 5)):
    text = f"yolov3_param {{ num_class: 3 num: 3 {BIASES} mask: {list(mask)} thresh: 0.3 {settings} }} loss_weight: 2"
    return Case(name, text, [V3_HEAD, TRUTH], expected=base.YOLO)


def region(name, settings=""):
    text = f"region_loss_param {{ num_class: 3 {V2_BIASES} object_scale: 5 class_scale: 2 {settings} }}"
    return Case(name, text, [V2_HEAD, TRUTH], expected=base.YOLO)


def margin(kind):
    text = f"margin_inner_product_param {{ num_output: 4 type: {kind} {base.ANNEALED} }}"
    return Case(kind.lower(), text, [normal(12, 2), labels(12, classes=4)], tops=2, expected=base.SPHEREFACE)


def forward(name, text, bottoms, source, **fields):
    return Case(name, text, bottoms, backward=False, expected=source, **fields)


V3_OUTPUT = f"num_classes: 3 {BIASES} mask: [3, 4, 5, 0, 1, 2] anchors_scale: [32, 16]"
CASES = {
    "HardSigmoid": [
        Case("synopsys", "hard_sigmoid_param { beta: 0.25 }", [WIDE], expected=base.PYTORCH),
        Rejects("both_blocks", "hard_sigmoid_param {} hardsigmoid_param {}", [WIDE], "conflicting-fields"),
    ],
    "ReLU6": [
        Case("threshold", "relu6_param { threshold: 2.5 }", [WIDE], expected=base.PYTORCH),
        Rejects("no_room", "relu6_param { threshold: 0 }", [WIDE], "bad-range"),
    ],
    "ELU": [Case("selu", "elu_param { alpha: 1.6732632 lambda: 1.050701 }", [WIDE], expected=base.PYTORCH)],
    "Flip": [Case("width", "", [BLOB], expected=base.CAFFE_WINDOWS)],
    "Normalize": [
        Case(
            "l1", 'normalize_param { normalize_type: "L1" bp_norm: true }', [BLOB], tops=2, expected=base.CAFFE_WINDOWS
        ),
        Case("norm_without_gradient", "", [BLOB], tops=2, expected=base.CAFFE_WINDOWS),
        Rejects("unknown_norm", 'normalize_param { normalize_type: "L3" }', [BLOB], "bad-value"),
        Rejects("both_blocks", "normalize_param {} norm_param {}", [BLOB], "ambiguous-layer"),
    ],
    "ChannelScale": [
        Case(
            "backward_only",
            "channel_scale_param { do_forward: false do_backward_scale: false }",
            [FEATURES, positive(6, 1, 1, 1)],
            expected=base.CAFFE_WINDOWS,
        ),
        Rejects("too_few_scales", "", [BLOB, positive(2, 1)], "shape-mismatch"),
    ],
    "InnerProduct": [
        Rejects(
            "normalized_and_transposed",
            "inner_product_param { num_output: 2 normalize: true transpose: true }",
            [FEATURES],
            "conflicting-fields",
        )
    ],
    "LabelSpecificAdd": [
        Case("fixed", "label_specific_add_param { bias: -0.35 }", [FEATURES, CLASSES], expected=base.CAFFE_WINDOWS),
        Case(
            "testing",
            "label_specific_add_param { bias: -0.35 transform_test: true }",
            [FEATURES, CLASSES],
            phase="TEST",
            expected=base.CAFFE_WINDOWS,
        ),
    ],
    "CenterLoss": [
        Rejects("label_too_large", "center_loss_param { num_output: 2 }", [FEATURES, CLASSES], "index-out-of-range")
    ],
    "MarginInnerProduct": [margin("SINGLE"), margin("DOUBLE"), margin("TRIPLE")],
    "SigmoidCrossEntropyLoss": [
        Case("hed", "loss_param { balance: HED }", EDGES, expected=base.HED),
        Rejects("hed_ignores_nothing", "loss_param { balance: HED ignore_label: 2 }", EDGES, "conflicting-fields"),
    ],
    "SoftmaxWithLoss": [
        Rejects(
            "too_few_weights", "loss_param { weight_by_label_freqs: true class_weighting: 1 }", PIXELS, "shape-mismatch"
        )
    ],
    "SoftmaxWithLossOHEM": [Case("one_top", "", PIXELS, expected=base.INTEL)],
    "SmoothL1LossOHEM": [forward("each_loss", "loss_weight: [1, 0]", [BLOB, BLOB], base.INTEL, tops=2)],
    "BoxAnnotatorOHEM": [
        forward("three_images", "box_annotator_ohem_param { roi_per_img: 2 }", HARDEST, base.INTEL, tops=2),
        Rejects("no_quota", "", HARDEST, "missing-field", tops=2),
        Rejects("swapped", "box_annotator_ohem_param { roi_per_img: 2 }", HARDEST[::-1], "shape-mismatch", tops=2),
    ],
    "Proposal": [
        forward("full", f"proposal_param {{ {ANCHORS} post_nms_topn: 20 min_size: 8 }}", RPN, base.PVANET, tops=2),
        forward("fewer", f"proposal_param {{ {ANCHORS} pre_nms_topn: 40 nms_thresh: 0.3 }}", RPN, base.PVANET),
        Rejects("no_anchors", "", RPN, "missing-field"),
        Rejects("other_anchors", "proposal_param { ratio: 1 scale: 8 }", RPN, "shape-mismatch"),
    ],
    "ROIAlign": [
        Case(
            "two_samples",
            "roi_align_param { pooled_h: 3 pooled_w: 2 spatial_scale: 0.25 sampling_ratio: 2 }",
            [BLOB, ROIS],
            expected=base.ONNX_RUNTIME,
        ),
        Case(
            "in_the_block_of_roi_pooling",
            "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.5 }",
            [BLOB, ROIS],
            warns=["ambiguous-layer"],
            expected=base.ONNX_RUNTIME,
        ),
    ],
    "Reorg": [
        Case("reverse", "reorg_param { stride: 2 reverse: true }", [BLOB], expected=base.YOLO),
        Rejects("uneven", "reorg_param { stride: 2 }", [normal(1, 4, 3, 4)], "shape-mismatch"),
    ],
    "YoloDetectionOutput": [
        forward(
            "two_heads",
            f"yolo_detection_output_param {{ num_classes: 3 {V2_BIASES} confidence_threshold: 0.3 }}",
            [fixed(normal(1, 40, 4, 4)), fixed(normal(1, 40, 3, 3))],
            base.YOLO,
        )
    ],
    "Yolov3DetectionOutput": [
        forward(
            "two_heads",
            f"yolov3_detection_output_param {{ {V3_OUTPUT} confidence_threshold: 0.3 }}",
            [fixed(normal(1, 24, 2, 3)), fixed(normal(1, 24, 4, 6))],
            base.YOLO,
        ),
        forward(
            "nothing",
            f"yolov3_detection_output_param {{ {V3_OUTPUT} confidence_threshold: 1 }}",
            [fixed(V3_HEAD)] * 2,
            base.YOLO,
        ),
        Rejects("one_head_short", f"yolov3_detection_output_param {{ {V3_OUTPUT} }}", [V3_HEAD], "missing-field"),
        Rejects("other_classes", "yolov3_detection_output_param {}", [V3_HEAD] * 2, "shape-mismatch"),
    ],
    "RegionLoss": [region("rescored"), region("by_predicted_size", "rescore: 0 bias_match: 0")],
    "Yolov3": [
        yolov3("defaults"),
        yolov3("small_anchors", "iou_thresh: 0.2 label_smooth_eps: 0", mask=(0, 1, 2)),
        yolov3("focal", "use_focal_loss: true use_logic_gradient: true object_scale: 5 class_scale: 2 iou_thresh: 1"),
        yolov3("iou", "iou_loss: IOU iou_thresh: 0.1"),
        yolov3("giou", "iou_loss: GIOU iou_thresh: -0.5 max_delta: 0.3"),
        yolov3("diou", "iou_loss: DIOU iou_thresh: 0.1 accumulate: false"),
        yolov3("ciou", "iou_loss: CIOU iou_thresh: -0.5", mask=(0, 2, 4)),
        Rejects(
            "label_too_large",
            f"yolov3_param {{ num_class: 1 num: 4 {BIASES} mask: [0, 1, 2, 3] }}",
            [V3_HEAD, TRUTH],
            "index-out-of-range",
            mentions="label 2 in image 0",
        ),
        Rejects(
            "labels_for_ssd",
            f"yolov3_param {{ num_class: 3 num: 3 {BIASES} mask: [0, 1, 2] }}",
            [normal(1, 24, 2, 2), positive(1, 1, 5, 8)],
            "shape-mismatch",
        ),
    ],
    "Transpose": [Rejects("too_few_axes", "transpose_param { dim: [1, 0] }", [BLOB], "bad-axis")],
    "Reverse": [Case("inner_axis", "reverse_param { axis: 2 }", [BLOB], expected=base.CTPN)],
    "Lstm": [
        Case("clipped", "lstm_param { num_output: 3 clipping_threshold: 0.05 }", [normal(6, 1, 2)], expected=base.CTPN),
        Case(
            "flat_and_carried_over",
            "lstm_param { num_output: 3 }",
            [normal(6, 2), fixed(literal([1] * 6))],
            passes=2,
            expected=base.CAFFE_LSTM,
        ),
        # Across a restart, the fork's gradient for the hidden weights has a term too many.
        forward("restarted", "lstm_param { num_output: 3 }", [normal(4, 2), literal([0, 1, 0, 1])], base.CAFFE_LSTM),
        Case("flat_streams", "lstm_param { num_output: 3 batch_size: 2 }", [normal(6, 2)], expected=base.PYTORCH),
        Rejects("uneven_streams", "lstm_param { num_output: 3 batch_size: 4 }", [normal(6, 2)], "shape-mismatch"),
    ],
    "ContinuationIndicator": [
        forward("starts", "continuation_indicator_param { time_step: 3 batch_size: 2 }", [], base.WARPCTC_CAFFE)
    ],
    "CtcLoss": [
        Case(
            "last_is_blank",
            "ctc_loss_param { alphabet_size: 5 time_step: 6 blank_label: 4 } loss_weight: 3",
            [STEPS, TEXTS],
            expected=base.PYTORCH,
        ),
        Rejects("other_alphabet", "ctc_loss_param { alphabet_size: 4 }", [STEPS, TEXTS], "shape-mismatch"),
        Rejects("other_forks_blank", "ctc_loss_param { blank_index: 4 }", [STEPS, TEXTS], "conflicting-fields"),
    ],
    "WarpCTCLoss": [
        Case("first_is_blank", "", [STEPS, TEXTS], expected=base.PYTORCH),
        Rejects("label_too_large", "", [normal(7, 4, 4), TEXTS], "index-out-of-range"),
        Rejects("one_label_each", "", [STEPS, labels(4, classes=5)], "shape-mismatch"),
    ],
    "CTCGreedyDecoder": [
        forward("paths", "ctc_decoder_param { blank_index: -1 }", [fixed(STEPS)], base.CAFFE_OCR),
        forward("unmerged", "ctc_decoder_param { ctc_merge_repeated: false }", [fixed(STEPS)], base.CAFFE_OCR),
        forward("accuracies", "", [fixed(literal(PATHS.swapaxes(0, 1))), READINGS], base.CAFFE_OCR),
    ],
    "LabelsequenceAccuracy": [forward("two_of_three", "", [fixed(literal(PATHS)), READINGS], base.WARPCTC_CAFFE)],
    "Pooling": [
        Case("one_value", "pooling_param { kernel_size: 2 stride: 2 }", [VOLUME], expected=base.PYTORCH),
        Case(
            "intel",
            "pooling_param { pool: AVE kernel_size_3d: 3 stride_3d: [1, 2, 2] pad_3d: 1 }",
            [VOLUME],
            expected=base.PYTORCH,
        ),
        Case("whole_volume", "pooling_param { global_pooling: true }", [VOLUME], expected=base.PYTORCH),
        Rejects("two_values_for_three_axes", "pooling_param { kernel_size: [2, 2] }", [VOLUME], "bad-window"),
        Rejects("height_of_a_volume", "pooling_param { kernel_h: 2 kernel_w: 2 }", [VOLUME], "bad-window"),
        Rejects("mask_of_a_volume", "pooling_param { kernel_size: 2 }", [VOLUME], "bad-rank", tops=2),
    ],
    "NdPooling": [
        Case(
            "shapes",
            "pooling_param { kernel_shape { dim: [1, 2, 2] } stride_shape { dim: [1, 2, 2] } }",
            [VOLUME],
            expected=base.PYTORCH,
        ),
        Case("one_axis", "pooling_param { kernel_shape { dim: 3 } }", [distinct(2, 3, 7)], expected=base.PYTORCH),
    ],
    "Pooling3D": [
        Case("max", "pooling3d_param { kernel_size: 2 kernel_depth: 2 stride: 2 }", [VOLUME], expected=base.C3D),
        Rejects("images", "pooling3d_param { kernel_size: 2 kernel_depth: 2 }", [BLOB], "bad-rank"),
    ],
    "Convolution3D": [
        Case(
            "strided",
            "convolution3d_param { num_output: 3 kernel_size: 3 kernel_depth: 2 pad: 1 temporal_stride: 2 }",
            [VOLUME],
            expected=base.PYTORCH,
        )
    ],
    "NdConvolution": [
        Case(
            "shapes",
            "convolution_param { num_output: 3 kernel_shape { dim: [2, 3, 1] } pad_shape { dim: [1, 1, 0] } }",
            [VOLUME],
            expected=base.PYTORCH,
        )
    ],
}
