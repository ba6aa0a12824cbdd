"""Writes a small SSD's train.prototxt and test.prototxt into the folder of its data: `python write_nets.py FOLDER`."""

import sys
from pathlib import Path
from typing import Any

import caffe
from caffe.model_libs import ConvBNLayer, CreateAnnotatedDataLayer, CreateMultiBoxHead, L, P

# With the background.
CLASSES = 4
PLAIN = {"mean_value": 45, "scale": 1 / 64, "resize_param": {"height": 64, "width": 64}}
AUGMENTED = PLAIN | {
    "mirror": True,
    "distort_param": {"brightness_prob": 0.5, "brightness_delta": 24, "hue_prob": 0.5, "hue_delta": 18},
    "expand_param": {"prob": 0.3, "max_expand_ratio": 1.3},
    "emit_constraint": {"emit_type": "CENTER"},
}
SAMPLERS = [
    {"max_sample": 1, "max_trials": 1},
    {
        "sampler": {"min_scale": 0.75, "min_aspect_ratio": 0.8, "max_aspect_ratio": 1.25},
        "sample_constraint": {"min_object_coverage": 0.9},
        "max_sample": 1,
        "max_trials": 20,
    },
]


def detector(data: Any) -> tuple[Any, list[Any]]:
    """The net up to its locations, scores and priors."""
    net = caffe.NetSpec()
    net.data, net.label = data
    source = "data"
    for number, (outputs, stride) in enumerate([(16, 2), (32, 2), (32, 2), (48, 1), (48, 1), (48, 2)], 1):
        ConvBNLayer(net, source, f"conv{number}", True, True, outputs, 3, 1, stride, moving_average_fraction=0.9)
        source = f"conv{number}"
    return net, CreateMultiBoxHead(
        net,
        from_layers=["conv5", "conv6"],
        num_classes=CLASSES,
        min_sizes=[20, 32],
        aspect_ratios=[1.6, 1.6],
        prior_variance=[0.1, 0.1, 0.2, 0.2],
        use_batchnorm=False,
        clip=False,
    )


def train_net(folder: Path) -> Any:
    source = str(folder / "train_lmdb")
    net, heads = detector(CreateAnnotatedDataLayer(source, 16, transform_param=AUGMENTED, batch_sampler=SAMPLERS))
    net.mbox_loss = L.MultiBoxLoss(*heads, net.label, num_classes=CLASSES, code_type=P.PriorBox.CENTER_SIZE)
    return net


def test_net(folder: Path) -> Any:
    data = CreateAnnotatedDataLayer(str(folder / "test_lmdb"), 20, train=False, transform_param=PLAIN)
    net, (locations, scores, priors) = detector(data)
    net.by_prior = L.Reshape(scores, shape={"dim": [0, -1, CLASSES]})
    net.probabilities = L.Softmax(net.by_prior, axis=2)
    net.flattened = L.Flatten(net.probabilities)
    net.detection_out = L.DetectionOutput(
        locations,
        net.flattened,
        priors,
        num_classes=CLASSES,
        code_type=P.PriorBox.CENTER_SIZE,
        detection_output_param={
            "confidence_threshold": 0.05,
            "nms_param": {"nms_threshold": 0.45, "top_k": 50},
            "keep_top_k": 20,
            "save_output_param": {
                "output_directory": str(folder / "results"),
                "output_format": "VOC",
                "label_map_file": str(folder / "labelmap.prototxt"),
                "name_size_file": str(folder / "test_name_size.txt"),
            },
        },
    )
    sizes = str(folder / "test_name_size.txt")
    net.detection_eval = L.DetectionEvaluate(net.detection_out, net.label, num_classes=CLASSES, name_size_file=sizes)
    return net


if __name__ == "__main__":
    home = Path(sys.argv[1])
    (home / "train.prototxt").write_text(str(train_net(home).to_proto()))
    (home / "test.prototxt").write_text(str(test_net(home).to_proto()))
