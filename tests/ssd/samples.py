"""Small annotated data sets, written into the working folder, and a small SSD that reads them."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from caffec import proto
from tests.data.samples import make, write_records

CORNERS = ("xmin", "ymin", "xmax", "ymax")
DISTORTION = """distort_param { brightness_prob: 0.5 brightness_delta: 32 contrast_prob: 0.5 contrast_lower: 0.5
    contrast_upper: 1.5 hue_prob: 0.5 hue_delta: 18 saturation_prob: 0.5 saturation_lower: 0.5 saturation_upper: 1.5
    random_order_prob: 0.5 }"""
GEOMETRY = "mirror: true expand_param { prob: 0.5 max_expand_ratio: 3 }"
RESIZE = "resize_param { height: 24 width: 24 interp_mode: [LINEAR, AREA, NEAREST, CUBIC, LANCZOS4] }"
SAMPLERS = """batch_sampler { max_sample: 1 max_trials: 1 }
    batch_sampler { sampler { min_scale: 0.3 min_aspect_ratio: 0.5 max_aspect_ratio: 2 }
                    sample_constraint { min_jaccard_overlap: 0.1 } max_sample: 2 max_trials: 20 }"""


def image_file(pixels, form="png", **settings):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, form, **settings)
    return file.getvalue()


def record(pixels, objects=(), **fields):
    """`pixels` are red first. Each object is a label and four corners."""
    datum = {"data": image_file(pixels), "encoded": True, "channels": 3} | fields
    message = proto.new("AnnotatedDatum", datum=datum, type="BBOX")
    for label, *box in objects:
        message.annotation_group.add(group_label=label).annotation.add(bbox=dict(zip(CORNERS, box, strict=True)))
    return message.SerializeToString()


def write_patches(count=7):
    """Black images of several sizes. Each has a white patch of label 1, and every other one a second box."""
    records = []
    for number in range(count):
        height, width = 40 + 4 * number, 64
        pixels = np.zeros((height, width, 3), np.uint8)
        pixels[height // 4 : height * 3 // 4, 8:40] = 255
        records.append(record(pixels, [(1, 0.125, 0.25, 0.625, 0.75), *[(2, 0.7, 0.1, 0.9, 0.5)] * (number % 2)]))
    write_records(records)


def data_text(transform=RESIZE, samplers="", batch=4, more=""):
    return f"""type: "AnnotatedData" top: "data" top: "label" data_param {{ source: "db" batch_size: {batch} {more} }}
        transform_param {{ {transform} }} annotated_data_param {{ {samplers} }}"""


def annotated_data(*settings, phase="TRAIN", **context):
    return make(data_text(*settings), phase, **context)


def head(name, outputs):
    return f"""
        layer {{ name: "{name}" type: "Convolution" bottom: "data" top: "{name}_map"
                 convolution_param {{ num_output: {outputs} kernel_size: 8 stride: 8
                                      weight_filler {{ type: "xavier" }} }} }}
        layer {{ name: "{name}_last" type: "Permute" bottom: "{name}_map" top: "{name}_last"
                 permute_param {{ order: [0, 2, 3, 1] }} }}
        layer {{ name: "{name}_flat" type: "Flatten" bottom: "{name}_last" top: "{name}" }}"""


def write_ssd(classes=3, saving="", solver=""):
    augmented = data_text(f"scale: 0.004 {RESIZE} {GEOMETRY} {DISTORTION}", SAMPLERS)
    plain = data_text("scale: 0.004 resize_param { height: 24 width: 24 }", "batch_sampler {}", 2)
    common = f"num_classes: {classes} code_type: CENTER_SIZE"
    Path("net.prototxt").write_text(f"""
        layer {{ name: "data" {augmented} include {{ phase: TRAIN }} }}
        layer {{ name: "data" {plain} include {{ phase: TEST }} }}
        {head("loc", 4)} {head("conf", classes)}
        layer {{ name: "priors" type: "PriorBox" bottom: ["loc_map", "data"] top: "priors"
                 prior_box_param {{ min_size: 12 }} }}
        layer {{ name: "loss" type: "MultiBoxLoss" bottom: ["loc", "conf", "priors", "label"] top: "loss"
                 propagate_down: [true, true, false, false]
                 multibox_loss_param {{ {common} }} include {{ phase: TRAIN }} }}
        layer {{ name: "found" type: "DetectionOutput" bottom: ["loc", "conf", "priors"] top: "found"
                 detection_output_param {{ {common} save_output_param {{ {saving} }} }} include {{ phase: TEST }} }}
        layer {{ name: "eval" type: "DetectionEvaluate" bottom: ["found", "label"] top: "eval"
                 detection_evaluate_param {{ num_classes: {classes} }} include {{ phase: TEST }} }}""")
    Path("solver.prototxt").write_text(f"""
        net: "net.prototxt" base_lr: 0.001 momentum: 0.9 lr_policy: "fixed" max_iter: 8 snapshot: 4 random_seed: 3
        snapshot_prefix: "ssd" test_iter: 2 test_interval: 3 eval_type: "detection" {solver}""")
