"""Layers from forks, held to results recorded outside caffec. tests/forks/recorded_cases.py has more cases."""

from tests.conformance import Case, RecordedFrom, distinct, fixed, labels, literal, normal, positive

PYTORCH = RecordedFrom("PyTorch 2.13")
ONNX_RUNTIME = RecordedFrom("ONNX Runtime's RoiAlign")
CAFFE_WINDOWS = RecordedFrom("happynear/caffe-windows at 967eedf")
CAFFE_FACE = RecordedFrom("ydwen/caffe-face at 48ff38e")
SPHEREFACE = RecordedFrom("wy1iu/sphereface at f20b130")
HED = RecordedFrom("s9xie/hed at 912632b")
RCF = RecordedFrom("yun-liu/RCF at fc9e0f9")
SEGNET = RecordedFrom("alexgkendall/caffe-segnet at 344c113")
DECONVNET = RecordedFrom("HyeonwooNoh/caffe at d9e8494")
PSPNET = RecordedFrom("hszhao/PSPNet at 798bdc9")
INTEL = RecordedFrom("intel/caffe at 44d5363")
PVANET = RecordedFrom("sanghoon/caffe at 6068dd0")
CTPN = RecordedFrom("tianzhi0549/CTPN at f77ec9e")
CAFFE_LSTM = RecordedFrom("junhyukoh/caffe-lstm at 598d454")
CAFFE_OCR = RecordedFrom("senlinuc/caffe_ocr at 81642f6")
WARPCTC_CAFFE = RecordedFrom("xmfbit/warpctc-caffe at 3e47d1f")
C3D = RecordedFrom("facebookarchive/C3D at 71336a2")
YOLO = RecordedFrom("eric612/MobileNet-YOLO at 69b4441")

WIDE = normal(2, 19, scale=4)
BLOB, VOLUME = normal(2, 4, 4, 6), distinct(2, 2, 5, 6, 7)
FEATURES, CLASSES = normal(6, 5), labels(6, classes=4)
# Inside, a single point, overhanging, outside, and with its corners swapped.
ROIS = fixed(literal([[0, 2, 3, 11, 7], [1, 5, 5, 5, 5], [1, -7, -3, 20, 10], [0, 60, 60, 70, 70], [1, 9, 6, 2, 1]]))
PIXELS = [normal(2, 3, 2, 4), labels(2, 1, 2, 4, classes=3)]
EDGES = [normal(2, 1, 3, 4), fixed(literal([0, 0, 1, 0, 0.5, 0, 1], 2, 1, 3, 4))]
FORKS_RULE = "the fork's rule is not the true gradient"
ANNEALED = "base: 3 gamma: 0.5 power: 2 lambda_min: 0.01 iteration: 2"

CASES = {
    "HardSigmoid": [
        Case("pytorch", "hardsigmoid_param { alpha: 0.16666667 }", [WIDE], in_place=True, expected=PYTORCH),
    ],
    "HardSwish": [Case("all_three_parts", "", [WIDE], in_place=True, expected=PYTORCH)],
    "Mish": [Case("far_from_zero", "", [normal(2, 19, scale=15)], in_place=True, expected=PYTORCH)],
    "Flip": [Case("both_ways", "flip_param { flip_height: true }", [BLOB], expected=CAFFE_WINDOWS)],
    "Normalize": [
        Case("with_its_norm", "normalize_param { bp_norm: true }", [FEATURES], tops=2, expected=CAFFE_WINDOWS),
    ],
    "L2Normalize": [Case("whole_items", "", [BLOB], expected=C3D)],
    "ChannelScale": [Case("by_position", "", [BLOB, positive(2, 1, 4, 6)], expected=CAFFE_WINDOWS)],
    "InnerProduct": [
        Case(
            "normalized_weights",
            "inner_product_param { num_output: 4 normalize: true }",
            [FEATURES],
            expected=CAFFE_WINDOWS,
            not_smooth=FORKS_RULE,
        )
    ],
    "LabelSpecificAdd": [
        Case(
            "annealed",
            "label_specific_add_param { bias_base: 0 bias_gamma: -0.1 bias_min: -0.4 iteration: 1 }",
            [FEATURES, CLASSES],
            tops=2,
            passes=3,
            expected=CAFFE_WINDOWS,
        )
    ],
    "CenterLoss": [
        Case(
            "with_an_absent_class",
            "center_loss_param { num_output: 5 } loss_weight: 0.5",
            [FEATURES, CLASSES],
            expected=CAFFE_FACE,
            not_smooth=FORKS_RULE,
        )
    ],
    "MarginInnerProduct": [
        Case(
            "quadruple",
            f"margin_inner_product_param {{ num_output: 4 type: QUADRUPLE {ANNEALED} }}",
            [normal(12, 2), labels(12, classes=4)],
            tops=2,
            passes=2,
            expected=SPHEREFACE,
            not_smooth=FORKS_RULE,
        )
    ],
    "SigmoidCrossEntropyLoss": [Case("rcf", "loss_param { balance: RCF }", EDGES, expected=RCF)],
    "SoftmaxWithLoss": [
        Case(
            "class_weights",
            "loss_param { weight_by_label_freqs: true ignore_label: 1 class_weighting: [0.5, 9, 3] }",
            PIXELS,
            expected=SEGNET,
        )
    ],
    "Unpooling": [
        Case(
            "by_a_mask",
            "unpooling_param { kernel_size: 2 stride: 2 unpool_size: 4 }",
            [normal(2, 3, 2, 2), fixed(literal([5, 2, 8, 15], 2, 3, 2, 2))],
            expected=DECONVNET,
            reshaped=[(3, 3, 2, 2)] * 2,
        )
    ],
    "EltwiseAccuracy": [
        Case(
            "two_guesses",
            "eltwise_accuracy_param { top_k: 2 ignore_label: 1 }",
            PIXELS,
            backward=False,
            expected=DECONVNET,
        )
    ],
    "SegAccuracy": [
        Case(
            "with_absent_classes",
            "seg_accuracy_param { ignore_label: [1, 2] reset: false }",
            [normal(2, 9, 3, 4), labels(2, 1, 3, 4, classes=6)],
            passes=2,
            backward=False,
            expected=PSPNET,
        )
    ],
    "SmoothL1LossOHEM": [
        Case(
            "fixed_divisor",
            "loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 7 } loss_weight: 1",
            [BLOB, BLOB, labels(2, 4, 4, 6, classes=2)],
            expected=INTEL,
        )
    ],
    "SoftmaxWithLossOHEM": [
        Case("each_loss", "loss_weight: [1, 0, 0]", PIXELS, tops=3, backward=False, expected=INTEL),
    ],
    "ROIAlign": [
        Case(
            "adaptive",
            "roi_align_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 sampling_ratio: 0 }",
            [BLOB, ROIS],
            expected=ONNX_RUNTIME,
        )
    ],
    "Reorg": [Case("darknet", "reorg_param { stride: 2 }", [BLOB], expected=YOLO)],
    "Transpose": [Case("as_in_ctpn", "transpose_param { dim: [3, 2, 0, 1] }", [BLOB], expected=CTPN)],
    "Reverse": [Case("in_time", "", [normal(5, 2, 3)], expected=CTPN)],
    "Lstm": [
        Case(
            "three_streams",
            "lstm_param { num_output: 4 }",
            [normal(5, 3, 2)],
            expected=PYTORCH,
            reshaped=[(6, 2, 2)],
        )
    ],
    "Pooling": [
        Case(
            "a_value_for_each_axis",
            "pooling_param { kernel_size: [3, 2, 3] stride: 2 pad: 1 pad: 0 pad: 1 }",
            [VOLUME],
            expected=PYTORCH,
        )
    ],
    "Pooling3D": [
        Case(
            "padded_mean",
            "pooling3d_param { pool: AVE kernel_size: 3 kernel_depth: 2 stride: 2 temporal_stride: 2 pad: 1 }",
            [VOLUME],
            expected=C3D,
        )
    ],
}

EXEMPT = {
    **dict.fromkeys(
        ["DenseImageData", "ImageLabelmapData", "ImageSegData"], "runs on the host, and is tested in tests/forks"
    ),
    **dict.fromkeys(
        [
            *("BoxAnnotatorOHEM", "Proposal", "RegionLoss", "Yolov3", "YoloDetectionOutput", "Yolov3DetectionOutput"),
            *("CtcLoss", "WarpCTCLoss", "CTCGreedyDecoder", "LabelsequenceAccuracy"),
        ],
        "runs on the host whatever the engine, and has its cases in tests/forks/recorded_cases.py",
    ),
    **dict.fromkeys(
        ["AutoCrop", "ContinuationIndicator", "Convolution3D", "NdConvolution", "NdPooling"],
        "has the ops of a layer that is here, or a constant; tests/forks holds it to its meaning",
    ),
}
