"""Seeded experiments that run both in the SSD fork and in caffec, through pycaffe, in the working folder.

Run this file with the fork's Python to record it: `python experiments.py recorded.npz [CASES OF EACH KIND]`.
"""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import caffe
from caffe import model_libs

KINDS = {}


def experiment(count):
    def register(function):
        KINDS[function.__name__] = function, count
        return function

    return register


def pick(random, *choices):
    return choices[random.randint(len(choices))]


def flag(random, name, chance=0.3):
    return f"{name}: {str(random.rand() < chance).lower()}"


def net_text(layers, **inputs):
    shapes = " ".join(f"shape {{ dim: {list(array.shape)} }}" for array in inputs.values())
    tops = json.dumps(list(inputs))
    return f'layer {{ name: "in" type: "Input" top: {tops} input_param {{ {shapes} }} }} {layers}'


def open_net(text):
    Path("net.prototxt").write_text(text)
    return caffe.Net("net.prototxt", caffe.TEST)


def feed(net, **inputs):
    for name, array in inputs.items():
        net.blobs[name].reshape(*array.shape)
        net.blobs[name].data[...] = array


def priors(random):
    """Several shapes in each cell of a grid, so that many tie for a small object."""
    side = random.randint(3, 6)
    centres = (np.indices((side, side)).reshape(2, -1).T + 0.5) / side
    halves = np.array([[0.1, 0.1], [0.25, 0.12], [0.3, 0.3]])
    boxes = np.concatenate([centres[:, None] - halves, centres[:, None] + halves], 2).reshape(-1, 4)
    return np.float32([boxes, np.tile([0.1, 0.1, 0.2, 0.2], (len(boxes), 1))]).reshape(1, 2, -1)


def ground_truth(random, images, labels):
    rows = []
    for image in range(images):
        for _ in range(random.randint(image == 0, 5)):
            size = random.uniform(0.05, 0.6, 2)
            corner = random.rand(2) * (1 - size)
            rows.append([image, pick(random, *labels), 0, *corner, *(corner + size), random.rand() < 0.25])
    return np.float32(rows)[None, None]


def detections(random, truth, images, classes):
    """Near most objects, sometimes twice, and elsewhere too."""
    rows = [
        [*row[:2], 0, *(row[3:7] + random.normal(0, 0.03, 4))] for row in truth[0, 0] for _ in range(random.randint(3))
    ]
    rows += [[*row[:2], 0, *row[3:7]] for row in ground_truth(random, images, range(1, classes))[0, 0]]
    rows += [[image, 1, 0, 0.1, 0.1, 0.3, 0.3] for image in range(images)]
    rows = np.float32(rows)
    rows[:, 2] = random.rand(len(rows))
    return random.permutation(rows)[None, None]


def resize_param(random):
    mode = pick(random, "WARP", "FIT_SMALL_SIZE", "FIT_LARGE_SIZE_AND_PAD")
    return f"resize_mode: {mode} height: {random.randint(12, 20)} width: {random.randint(12, 20)}"


def write_sizes(random, count):
    Path("sizes.txt").write_text(
        "".join(f"{7 + n} {random.randint(40, 400)} {random.randint(40, 400)}\n" for n in range(count))
    )


@experiment(48)
def loss(random):
    mining = pick(random, "NONE", "MAX_NEGATIVE", "HARD_EXAMPLE")
    agnostic, shared = random.rand() < 0.15, mining != "NONE" or random.rand() < 0.5
    classes = 2 if agnostic else random.randint(2, 5)
    background = 0 if agnostic else pick(random, 0, 0, classes - 1)
    nms = f"nms_param {{ nms_threshold: 0.4 top_k: {pick(random, -1, 20)} }}"
    settings = [
        f"mining_type: {mining} num_classes: {classes} background_label_id: {background}",
        f"share_location: {str(shared).lower()} map_object_to_agnostic: {str(agnostic).lower()}",
        f"loc_loss_type: {pick(random, 'L2', 'SMOOTH_L1')} conf_loss_type: {pick(random, 'SOFTMAX', 'LOGISTIC')}",
        f"match_type: {pick(random, 'BIPARTITE', 'PER_PREDICTION')} overlap_threshold: {pick(random, 0.3, 0.5)}",
        f"code_type: {pick(random, 'CORNER', 'CENTER_SIZE', 'CORNER_SIZE')} loc_weight: {pick(random, 1, 0.25)}",
        f"neg_overlap: {pick(random, 0.2, 0.5)} neg_pos_ratio: {pick(random, 3, 0.7, 50)} sample_size: 15",
        *[flag(random, name) for name in ["encode_variance_in_target", "ignore_cross_boundary_bbox", "bp_inside"]],
        *[flag(random, name, 0.6) for name in ["use_prior_for_matching", "use_difficult_gt", "use_prior_for_nms"]],
        pick(random, "", "", nms),
    ]
    normalization = pick(random, "", "normalize: false", *(f"normalization: {x}" for x in ["FULL", "NONE", "VALID"]))
    parts = pick(random, "true, true", "true, true", "true, true", "false, true", "true, false")
    images, boxes = random.randint(1, 4), priors(random)
    count = boxes.shape[2] // 4
    inputs = {
        "loc": np.float32(random.normal(0, 0.5, (images, count * 4 * (1 if shared else classes)))),
        "conf": np.float32(random.normal(0, 2, (images, count * classes))),
        "priors": boxes,
        "label": ground_truth(random, images, [label for label in range(classes) if label != background]),
    }
    # A layer with weights comes first, so that the net's own rules send the gradients back.
    layers = "".join(
        f"""layer {{ name: "{name}1" type: "InnerProduct" bottom: "zero" top: "{name}1"
                     inner_product_param {{ num_output: {inputs[name].shape[1]} }} }}
            layer {{ name: "{name}2" type: "Eltwise" bottom: ["{name}", "{name}1"] top: "{name}2" }}"""
        for name in ["loc", "conf"]
    )
    layers += f"""
        layer {{ name: "loss" type: "MultiBoxLoss" bottom: ["loc2", "conf2", "priors", "label"] top: "loss"
                 propagate_down: [{parts}, false, false] loss_weight: 1.5 loss_param {{ {normalization} }}
                 multibox_loss_param {{ {" ".join(settings)} }} }}"""
    net = open_net(net_text(layers, zero=np.zeros((images, 1)), **inputs))
    feed(net, **inputs)
    value = net.forward()["loss"].copy()
    net.backward()
    return {"loss": value, "loc": net.blobs["loc2"].diff.copy(), "conf": net.blobs["conf2"].diff.copy()}


def evaluation(random, settings=""):
    settings += f" overlap_threshold: {pick(random, 0.3, 0.5, 0.7)} {flag(random, 'evaluate_difficult_gt', 0.5)}"
    return f"""layer {{ name: "eval" type: "DetectionEvaluate" bottom: ["found", "label"] top: "eval"
                        detection_evaluate_param {{ num_classes: 4 {settings} }} }}"""


@experiment(10)
def evaluate(random):
    write_sizes(random, 6)
    sizes = f'name_size_file: "sizes.txt" resize_param {{ {resize_param(random)} }}'
    layers = evaluation(random, pick(random, "", 'name_size_file: "sizes.txt"', sizes, sizes))
    net = open_net(net_text(layers, found=np.zeros((1, 1, 1, 7)), label=np.zeros((1, 1, 1, 8))))
    results = {}
    for batch in range(3):
        truth = ground_truth(random, 3, [1, 2, 3])
        feed(net, found=detections(random, truth, 3, 4), label=truth)
        results[f"batch {batch}"] = net.forward()["eval"].copy()
    return results


def log_of(action):
    with tempfile.TemporaryFile("w+") as file:
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            with contextlib.redirect_stderr(file):
                action()
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        file.seek(0)
        return file.read()


@experiment(9)
def mean_precision(random):
    truth = ground_truth(random, 12, [1, 2, pick(random, 2, 3)])
    inputs = {"found": detections(random, truth, 12, 3), "label": truth}
    Path("test.prototxt").write_text(net_text(evaluation(random), **inputs))
    Path("train.prototxt").write_text(net_text("", x=np.zeros(1)))
    Path("solver.prototxt").write_text(f"""
        train_net: "train.prototxt" test_net: "test.prototxt" test_iter: 1 test_interval: 1
        base_lr: 0 lr_policy: "fixed"
        eval_type: "detection" ap_version: "{pick(random, "11point", "MaxIntegral", "Integral")}"
        show_per_class_result: true""")
    solver = caffe.SGDSolver("solver.prototxt")
    feed(solver.test_nets[0], **inputs)
    lines = re.findall(r"(class\d: |Test net output #0: eval = )(.*)", log_of(lambda: solver.step(1)))
    return {start: np.float32(value) for start, value in lines}


@experiment(6)
def result_files(random):
    write_sizes(random, 5)
    names = ["none", "cat", "18"]
    Path("map.prototxt").write_text(
        "".join(f'item {{ name: "{x}" label: {n} display_name: "{x}" }}' for n, x in enumerate(names))
    )
    form, boxes = pick(random, "VOC", "COCO", "ILSVRC"), priors(random)
    layers = f"""
        layer {{ name: "found" type: "DetectionOutput" bottom: ["loc", "conf", "priors"] top: "found"
                 detection_output_param {{ num_classes: 3 code_type: CENTER_SIZE keep_top_k: 4 save_output_param {{
                     output_directory: "out/put" output_name_prefix: "det_" output_format: "{form}" num_test_image: 4
                     label_map_file: "map.prototxt" name_size_file: "sizes.txt"
                     resize_param {{ {resize_param(random)} }} }} }} }}"""
    count = boxes.shape[2] // 4
    net = open_net(net_text(layers, loc=np.zeros((2, count * 4)), conf=np.zeros((2, count * 3)), priors=boxes))
    for _ in range(2):
        feed(net, loc=random.normal(0, 1, (2, count * 4)), conf=random.rand(2, count * 3), priors=boxes)
        net.forward()
    results = {}
    for file in Path("out/put").iterdir():
        if form == "COCO":
            entries = json.loads(file.read_text())
            results["classes"] = np.array([repr(each["category_id"]) for each in entries])
            results[file.name] = np.float32([[each["image_id"], each["score"], *each["bbox"]] for each in entries])
        else:
            results[file.name] = np.array(file.read_text())
    return results


def convert(*words):
    command = os.environ.get("CONVERT_ANNOSET")
    if command:
        subprocess.run([command, *words], check=True, capture_output=True)
    else:
        from caffec.cli.main import main

        assert main(["convert_annoset", *words]) == 0


def write_data_set(random, form, images):
    """PPM files, which need no library. Some boxes reach outside their image."""
    Path("map.prototxt").write_text(
        'item { name: "no" label: 0 } item { name: "7" label: 1 } item { name: "9" label: 2 }'
    )
    for image in range(images):
        height, width = random.randint(16, 40, 2)
        pixels = random.randint(0, 256, (height, width, 3)).astype(np.uint8)
        Path(f"{image}.ppm").write_bytes(b"P6 %d %d 255\n" % (width, height) + pixels.tobytes())
        rows = ground_truth(random, 1, [1, 2])[0, 0]
        boxes = ((rows[:, 3:7] * 1.3 - 0.15) * [width, height, width, height]).round(0 if form == "xml" else 2)
        objects = [(int(row[1]), int(row[7]), box.tolist()) for row, box in zip(rows, boxes)]  # noqa: B905 (Python 3.8)
        corners = "<xmin>{:g}</xmin><ymin>{:g}</ymin><xmax>{:g}</xmax><ymax>{:g}</ymax>"
        elements = [
            f"<object><name>{5 + 2 * label}</name><difficult>{hard}</difficult>"
            f"<bndbox>{corners.format(*box)}</bndbox></object>"
            for label, hard, box in objects
        ]
        entries = [
            {"category_id": 5 + 2 * label, "iscrowd": hard, "bbox": [x, y, right - x, bottom - y]}
            for label, hard, (x, y, right, bottom) in objects
        ]
        texts = {
            "xml": f"<annotation>{''.join(elements)}</annotation>",
            "json": json.dumps({"image": {"height": int(height), "width": int(width)}, "annotation": entries}),
            "txt": "".join(f"{label} {' '.join(map(str, box))}\n" for label, _, box in objects),
        }
        Path(f"{image}.{form}").write_text(texts[form])
    Path("list.txt").write_text("".join(f"{image}.ppm {image}.{form}\n" for image in range(images)))


@experiment(16)
def data(random):
    """From annotation files to the tops of AnnotatedData, with all that involves no chance."""
    form = pick(random, "xml", "json", "txt")
    write_data_set(random, form, 2)
    resizing = pick(random, "", "--min_dim=30", "--max_dim=25", "--resize_height=21 --resize_width=26")
    flags = f"--anno_type=detection --label_type={form} --label_map_file=map.prototxt --encode_type=png {resizing}"
    convert(*flags.split(), "./", "list.txt", "db")
    filters = ["hist_eq", "inverse", "decolorize", "gauss_blur", "posterize", "erode", "clahe", "convert_to_hsv"]
    transform = [
        f"resize_param {{ {resize_param(random)} pad_mode: {pick(random, 'CONSTANT', 'MIRRORED', 'REPEAT_NEAREST')}",
        f"interp_mode: {pick(random, 'LINEAR', 'AREA', 'NEAREST')} {pick(random, '', 'pad_value: [1, 2, 3]')}",
        f"{pick(random, '', 'height_scale: 5 width_scale: 6')} }}",
        pick(random, "", "crop_size: 9", "crop_h: 8 crop_w: 11"),
        pick(random, "", "emit_constraint {}", "emit_constraint { emit_type: MIN_OVERLAP emit_overlap: 0.6 }"),
        pick(random, "", f"noise_param {{ {' '.join(flag(random, name) for name in filters)} }}"),
        "mean_value: [10, 20, 30] scale: 0.5",
    ]
    net = open_net(f"""
        layer {{ name: "data" type: "AnnotatedData" top: ["data", "label"] transform_param {{ {" ".join(transform)} }}
                 data_param {{ source: "db" backend: LMDB batch_size: {1 if "SMALL" in transform[0] else 2} }} }}""")
    return {f"{name} {batch}": top.copy() for batch in range(2) for name, top in net.forward().items()}


def outline(message):
    """What a message holds, whichever protobuf prints it."""
    if hasattr(message, "ListFields"):
        return sorted((field.name, outline(value)) for field, value in message.ListFields())
    if isinstance(message, (str, int, float)):
        return message
    return list(map(outline, message))


@experiment(30)
def generated_net(random):
    def flags(*names):
        return {name: bool(random.rand() < 0.5) for name in names}

    net = caffe.NetSpec()
    net.data, net.label = model_libs.CreateAnnotatedDataLayer(
        "db", transform_param={"resize_param": {"height": 3}}, anno_type=pick(random, None, 0), **flags("train")
    )
    body = pick(random, "ZFNet", "ZFNet", "VGGNet", "VGGNet", "VGGNet", "ResNet101", "ResNet152", "InceptionV3")
    classic = {"freeze_layers": ["conv1", "conv1_1"], **flags("need_fc", "fully_conv", "reduced", "dilated", "dropout")}
    settings = {
        "ZFNet": {**classic, **flags("need_fc8")},
        "VGGNet": {**classic, **flags("dilate_pool4")},
        "InceptionV3": flags("output_pred", "use_global_stats"),
    }
    getattr(model_libs, f"{body}Body")(net, "data", **settings.get(body, flags("use_pool5", "use_dilation_conv5")))
    lists = {
        "normalizations": [20, -1],
        "inter_layer_depth": [0, 8],
        "max_sizes": [[], [70, 90]],
        "aspect_ratios": [2, [2, 3]],
        "steps": [8, 16],
    }
    model_libs.CreateMultiBoxHead(
        net,
        num_classes=3,
        from_layers=[net.keys()[3], net.keys()[-1]],
        min_sizes=[30, [50, 60]],
        img_height=300,
        img_width=pick(random, 0, 300, 500),
        kernel_size=pick(random, 1, [1, 5]),
        lr_mult=2,
        conf_postfix="_voc",
        **flags("use_objectness", "use_batchnorm", "share_location", "flip", "clip"),
        **{name: value for name, value in lists.items() if random.rand() < 0.6},
    )
    return {"digest": np.array(hashlib.sha256(repr(outline(net.to_proto())).encode()).hexdigest()[:16])}


def run(kind, seed):
    return KINDS[kind][0](np.random.RandomState(seed))


def record(path, count=None):
    results = {}
    for kind, (_, usual) in KINDS.items():
        for seed in range(int(count or usual)):
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                results.update((f"{kind}/{seed}/{name}", array) for name, array in run(kind, seed).items())
    np.savez_compressed(path, **results)


if __name__ == "__main__":
    record(os.path.abspath(sys.argv[1]), *sys.argv[2:])
