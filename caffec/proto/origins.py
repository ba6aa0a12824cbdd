"""Which fork a layer type or a field comes from, for those that caffec does not have."""

from typing import NamedTuple


class _Fork(NamedTuple):
    name: str
    layers: str
    # Besides the blocks that are named after its layers.
    fields: str = ""


_FORKS = (
    _Fork(
        "NVCaffe (NVIDIA/caffe)",
        "DetectNetTransformation L1Loss TRT",
        "detectnet_groundtruth_param detectnet_augmentation_param larc larc_policy larc_eta larc_turbo momentum_policy "
        "max_momentum momentum_power weight_decay_policy weight_decay_power max_weight_decay label_smoothing "
        "torch_pooling short_side forward_packing dataset_share_per_node",
    ),
    _Fork(
        "Intel Caffe (intel/caffe)",
        "BoxData EvalDetection MKLBatchNorm MnActivation SpatialDropout",
        "quantization_param random_resize_param random_aspect_ratio_param bn_stats_batch_size stats_batch_size "
        "use_weight_bias local_lr_auto local_gw_ratio disabled_update avg_include_pad bgr2rgb pixelshuffler multinode "
        "fusion_type label_smoothing min_height min_width",
    ),
    _Fork(
        "MobileNet-YOLO (eric612/MobileNet-YOLO)",
        "AssistedExcitation GaussianYolov3 LaneData SegmentationEvaluate YoloSeg",
        "gaussian_box single_class seg_scales softmax_tree class_map enable_classf_aug cvt_bgr2rgb",
    ),
    _Fork(
        "happynear/caffe-windows",
        "Arccos BatchContrastiveLoss ConfidencePenaltyLoss CorrelationLoss Cosine FCNAccuracy FocalLoss "
        "GeneralContrastiveLoss GeneralTripletLoss GlobalLSEMargin Gram Hotspot InnerDistance Insanity "
        "LargeMarginInnerProduct Local MovingNormalize MultiLabelImageData NCALoss Pairwise PredictBox "
        "SoftContrastiveLoss SoftTruncation SubRegion TripletLoss Truncation",
        "min_is_better normalize_type hard_ratio class_weight label_smooth_factor distance_type global_scale "
        "face_transform balance_class disable_mean disable_variance",
    ),
    _Fork(
        "C3D (facebookarchive/C3D)",
        "BlackHole Deconvolution3D VideoData",
        "kernel_depth temporal_pad temporal_stride new_length use_image show_data",
    ),
    _Fork("video-caffe (chuckcho/video-caffe)", "VideoData"),
    _Fork(
        "TSN (yjxiong/caffe)",
        "BatchReduction Gather Scatter SegData SyncBN VideoData",
        "fix_crop more_fix_crop is_flow max_distort multi_scale scale_ratios group_id",
    ),
    _Fork(
        "DeepLab (TheLegendAli/DeepLab-Context)",
        "DenseCRF DomainTransform MatRead MatWrite Padding",
        "hole strict_dim softmaxloss_param has_label",
    ),
    _Fork("DeconvNet (HyeonwooNoh/caffe)", "WindowSegData"),
    _Fork(
        "MS-CNN (zhaoweicai/mscnn)",
        "BboxAccuracy BoxOutput DecodeBBox DetectionAccuracy DetectionLoss ImageGtData ProposalTarget",
        "bbox_reg_param pad_ratio",
    ),
    _Fork("CRF-RNN (torrvision/crfasrnn)", "MultiStageMeanfield"),
    _Fork("OpenPose's training code (ZheC/Realtime_Multi-Person_Pose_Estimation)", "CPMData", "cpm_transform_param"),
    _Fork(
        "caffe_ocr (senlinuc/caffe_ocr)",
        "DenseBlock ReverseTime SoftmaxWithLossMultiLabel",
        "task_class_num add_noise noise_ratio output_delay update_global_stats",
    ),
    _Fork(
        "Synopsys Caffe (foss-for-synopsys-dwc-arc-processors/synopsys-caffe)",
        "HardTanh MaskRCNNProposal PyramidROIAlign ThresholdedReLU",
        "relu6 saturate input_scale output_scale",
    ),
)


def _key(name: str) -> str:
    """The same for `ImageSegData`, the old format's `IMAGE_SEG_DATA`, and `image_seg_data_param`."""
    return name.removesuffix("_param").replace("_", "").casefold()


def fork_of_layer(name: str) -> str | None:
    """`name` is a layer type in either format, or its block of settings."""
    return " or ".join(fork.name for fork in _FORKS if _key(name) in map(_key, fork.layers.split())) or None


def fork_of_field(name: str) -> str | None:
    named = " or ".join(fork.name for fork in _FORKS if name in fork.fields.split())
    return named or (fork_of_layer(name) if name.endswith("_param") else None)


def layer_advice(name: str) -> str | None:
    """What to tell someone whose net has this unknown layer type, if its fork is known."""
    fork = fork_of_layer(name)
    return fork and f"it comes from {fork}, and is not built in; a plugin can add it"
