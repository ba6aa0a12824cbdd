"""Each fork layer that OpenCV has, on random numbers."""

import numpy as np
import pytest

import caffec
from tests.reference.closeness import assert_close

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def corners(count, size):
    starts = RANDOM.uniform(0, 0.7 * size, (count, 2))
    return np.hstack([starts, starts + RANDOM.uniform(0.05 * size, 0.5 * size, (count, 2))]).astype(np.float32)


BLOB, IMAGE = normal(2, 12, 9, 14), normal(2, 3, 70, 110)
ROIS = np.hstack([np.zeros((200, 1), np.float32), corners(200, 100)])
PRIORS = np.float32([corners(300, 1), np.tile([0.1, 0.1, 0.2, 0.2], (300, 1))]).reshape(1, 2, -1)
SCORES = RANDOM.permutation(2400).astype(np.float32).reshape(2, -1) / 2400


def detector(settings, box_sets=1):
    fixed = "num_classes: 4 background_label_id: 0 confidence_threshold: 0.3"
    shared = f"share_location: {str(box_sets == 1).lower()}"
    bottoms = [normal(2, 1200 * box_sets) / 8, SCORES, PRIORS]
    return "DetectionOutput", f"detection_output_param {{ {fixed} {shared} {settings} }}", bottoms, []


# The type, its fields, its bottoms and its weights.
LAYERS = {
    "permute": ("Permute", "permute_param { order: [0, 2, 3, 1] }", [BLOB], []),
    "shuffle": ("ShuffleChannel", "shuffle_channel_param { group: 3 }", [BLOB], []),
    "relu6": ("ReLU6", "", [5 * BLOB], []),
    # OpenCV takes it at batch 1 only.
    "axpy": ("Axpy", "", [normal(1, 12, 1, 1), BLOB[:1], BLOB[1:]], []),
    "floor": ("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 ceil_mode: false }", [BLOB], []),
    "depthwise": (
        "ConvolutionDepthwise",
        "convolution_param { num_output: 12 kernel_size: 3 }",
        [BLOB],
        [normal(12, 1, 3, 3), normal(12)],
    ),
    "normalize_pixels": (
        "Normalize",
        "norm_param { across_spatial: false channel_shared: false }",
        [BLOB],
        [normal(12)],
    ),
    "normalize_images": ("Normalize", "norm_param { across_spatial: true channel_shared: true }", [BLOB], [normal(1)]),
    "interp": ("Interp", "interp_param { height: 20 width: 5 }", [BLOB], []),
    "interp_zoom": ("Interp", "interp_param { zoom_factor: 3 }", [BLOB], []),
    "priors": (
        "PriorBox",
        "prior_box_param { min_size: 30.4 max_size: 60.8 aspect_ratio: [2, 3] flip: true clip: true "
        "variance: [0.1, 0.1, 0.2, 0.2] }",
        [BLOB, IMAGE],
        [],
    ),
    "priors_with_steps": (
        "PriorBox",
        "prior_box_param { min_size: [8, 20] aspect_ratio: 2 flip: false clip: false "
        "variance: 0.3 step: 8 offset: 0.25 }",
        [BLOB, IMAGE],
        [],
    ),
    "roi_pooling": (
        "ROIPooling",
        "roi_pooling_param { pooled_h: 7 pooled_w: 6 spatial_scale: 0.25 }",
        [normal(1, 3, 20, 27), ROIS],
        [],
    ),
    "psroi_pooling": (
        "PSROIPooling",
        "psroi_pooling_param { spatial_scale: 0.25 output_dim: 3 group_size: 2 }",
        [normal(1, 12, 20, 27), ROIS],
        [],
    ),
    "centre_size": detector("code_type: CENTER_SIZE keep_top_k: 50 nms_param { nms_threshold: 0.45 top_k: 100 }"),
    "corner_clipped": detector("code_type: CORNER keep_top_k: 900 clip: 1 nms_param { nms_threshold: 0.3 }"),
    "box_for_each_class": detector("code_type: CENTER_SIZE keep_top_k: 80 nms_param { nms_threshold: 0.5 }", 4),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_opencv(name, cv2):
    kind, fields, bottoms, weights = LAYERS[name]
    inputs = " ".join(f'input: "x{index}"' for index in range(len(bottoms)))
    text = f'{inputs} layer {{ name: "y" type: "{kind}" {inputs.replace("input", "bottom")} top: "y" {fields} }}'
    results = []
    for dnn in (caffec.dnn, cv2.dnn):
        net = dnn.readNetFromCaffe(np.frombuffer(text.encode(), np.uint8))
        net.getLayer("y").blobs = weights
        # OpenCV's Axpy scales its third bottom. SENet's scales the second, as the corpus's upscaler confirms.
        swapped = kind == "Axpy" and dnn is cv2.dnn
        for index, bottom in enumerate([bottoms[0], *bottoms[:0:-1]] if swapped else bottoms):
            # Without this wrapper, OpenCV takes the last of three axes for an image's channels.
            net.setInput(cv2.Mat(bottom, wrap_channels=False), f"x{index}")
        results.append({"y": net.forward()})
    assert results[1]["y"].any()
    assert_close(*results, name)
