"""What int8 costs trained nets: `python -m benchmarks.accuracy --corpus DIR --data DIR --photos DIR`.

LeNet is trained on Fashion-MNIST, calibrated on training images and scored on the test set. Each face detector is
calibrated on every other photo. On the rest, its boxes in int8 are scored against its own sure boxes in float32.
"""

import argparse
import gzip
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

import caffe
import caffec
from caffec.api import image_nets
from caffec.api.answers import Limits
from caffec.api.prediction import Prediction, Predictor
from caffec.formats.plan import Plan
from caffec.ir.types import Array
from caffec.runtime.data.preprocessing import Preprocessing, find_images, read_image

_ULTRA_LIGHT = "Linzaer__Ultra-Light-Fast-Generic-Face-Detector-1MB"
_MTCNN = "kpzhang93__MTCNN_face_detection_alignment"
_SAMPLES = 128
_SURE, _LISTED, _MATCHING_OVERLAP = 0.9, 0.3, 0.5

# Rows of left, top, right, bottom and score.
Boxes = Array


def both(net: Path, samples: Array, weights: Path | None = None) -> tuple[Plan, Plan]:
    weights = weights or net.with_suffix(".caffemodel")
    exact = caffec.compile(net, weights=weights, phase="TEST")
    (name,) = caffec.load(exact).inputs
    quantised = caffec.compile(net, weights=weights, precision="int8", calibrate={name: samples})
    print(f"{net.stem}: {quantised.report[0]}")
    return exact, quantised


def lenet(corpus: Path, data: Path, folder: Path) -> list[float]:
    def read(name: str, header: int) -> Array:
        return np.frombuffer(gzip.decompress((data / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

    (images, labels), (test_images, test_labels) = (
        (read(f"{stem}-images-idx3", 16).reshape(-1, 1, 28, 28) / 256, read(f"{stem}-labels-idx1", 8))
        for stem in ("train", "t10k")
    )
    net, training, weights = corpus / "BVLC__caffe/mnist/lenet.prototxt", folder / "net", folder / "lenet.caffemodel"
    training.write_text(
        net.read_text()
        + 'layer { name: "label" type: "Input" top: "label" input_param { shape { dim: 64 } } }'
        + 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip2" bottom: "label" top: "loss" }'
    )
    (folder / "solver").write_text(f'net: "{training}" base_lr: 0.01 lr_policy: "fixed" momentum: 0.9 random_seed: 1')
    solver = caffe.SGDSolver(folder / "solver")
    for rows in np.random.default_rng(0).integers(len(images), size=(4000, 64)):
        solver.net.blobs["data"].data[...], solver.net.blobs["label"].data[...] = images[rows], labels[rows]
        solver.step(1)
    solver.net.save(weights)
    found = (caffec.load(plan).run({"data": test_images})["prob"] for plan in both(net, images[:_SAMPLES], weights))
    return [float(np.mean(each.argmax(1) == test_labels)) for each in found]


def ultra_light(net: Path, samples: Sequence[str], photos: Sequence[str]) -> list[list[Boxes]]:
    settings, shape = Preprocessing.choose(None, 127, 1 / 128, "RGB"), (3, 240, 320)
    found = []
    for plan in both(net, settings.for_input(shape).read(samples).inputs):
        predictor = Predictor(plan, image_nets.read_layers(net), plan.options, settings, shape)
        predictions = (x for x in predictor.predict(photos, Limits(None, _LISTED)) if isinstance(x, Prediction))
        found.append([np.reshape([(*x.box, x.score) for x in each.answers], (-1, 5)) for each in predictions])
    return found


def mtcnn(folder: Path, samples: Sequence[str], photos: Sequence[str]) -> list[list[Boxes]]:
    """Each net is calibrated on what it is given in float32."""
    nets = [folder / f"det{number}.prototxt" for number in (1, 2, 3)]
    exact = [caffec.load(net, weights=net.with_suffix(".caffemodel")) for net in nets]
    seen: list[list[Array]] = [[], [], []]
    for path in samples:
        _cascade(path, lambda stage, x: seen[stage].append(x) or exact[stage].run({"data": x}))
    corners = np.concatenate([x[..., :48, :48] for x in seen[0] if min(x.shape[2:]) >= 48])
    pairs = map(both, nets, [corners, *map(np.concatenate, seen[1:])])
    cascades = [list(map(caffec.load, plans)) for plans in zip(*pairs, strict=True)]
    return [[_cascade(path, lambda i, x, each=each: each[i].run({"data": x})) for path in photos] for each in cascades]


def _cascade(path: str, run: Callable[[int, Array], dict[str, Array]]) -> Boxes:
    # The nets were trained on transposed RGB images.
    image = (read_image(path)[..., ::-1].swapaxes(0, 1) - np.float32(127.5)) / 128

    def planes(part: Array, height: int, width: int) -> Array:
        return cv2.resize(part, (width, height), interpolation=cv2.INTER_AREA).transpose(2, 0, 1)

    found, scale = [np.zeros((0, 5))], 0.5
    while min(image.shape[:2]) * scale >= 12:
        outputs = run(0, planes(image, *(int(size * scale) for size in image.shape[:2]))[None])
        cells = np.argwhere(outputs["prob1"][0, 1] > 0.6)
        scores, offsets = outputs["prob1"][0, 1, *cells.T], outputs["conv4-2"][0][:, *cells.T].T
        found.append(_suppressed(_moved(np.hstack([2 * cells, 2 * cells + 12]) / scale, offsets, scores), 0.5))
        scale *= 0.709
    boxes = _suppressed(np.concatenate(found), 0.7)
    for stage, side, blob, least, overlap in (1, 24, "conv5-2", 0.7, 0.7), (2, 48, "conv6-2", _LISTED, 0.3):
        centres, half = (boxes[:, :2] + boxes[:, 2:4]) / 2, (boxes[:, 2:4] - boxes[:, :2]).max(1, keepdims=True) / 2
        squares = np.hstack([centres - half, centres + half]).clip(0, image.shape[:2] * 2).round().astype(int)
        squares = squares[(squares[:, 2:] > squares[:, :2]).all(1)]
        if not len(squares):
            return np.zeros((0, 5))
        outputs = run(stage, np.stack([planes(image[a:c, b:d], side, side) for a, b, c, d in squares]))
        boxes = _moved(squares, outputs[blob], outputs["prob1"][:, 1])
        boxes = _suppressed(boxes[boxes[:, 4] > least], overlap)
    return boxes


def _moved(corners: Array, offsets: Array, scores: Array) -> Boxes:
    return np.column_stack([corners + offsets * np.tile(corners[:, 2:] - corners[:, :2], 2), scores])


def _overlaps(box: Array, boxes: Boxes) -> Array:
    shared = (np.minimum(box[2:4], boxes[:, 2:4]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)
    return shared / ((box[2:4] - box[:2]).prod() + (boxes[:, 2:4] - boxes[:, :2]).prod(1) - shared)


def _suppressed(boxes: Boxes, overlap: float) -> Boxes:
    kept, rest = [], boxes[np.argsort(-boxes[:, 4])]
    while len(rest):
        kept.append(rest[0])
        rest = rest[1:][_overlaps(rest[0], rest[1:]) <= overlap]
    return np.reshape(kept, (-1, 5))


def average_precision(found: Sequence[Boxes], truths: Sequence[Boxes]) -> float:
    """A box that matches one of which float32 is not sure counts neither way."""
    outcomes = []
    for boxes, truth in zip(found, truths, strict=True):
        taken = set()
        for box in boxes[np.argsort(-boxes[:, 4])]:
            overlaps = np.append(_overlaps(box, truth), _MATCHING_OVERLAP)
            best = int(overlaps.argmax())
            if best == len(truth) or truth[best, 4] >= _SURE:
                outcomes.append((box[4], best < len(truth) and best not in taken))
            taken.add(best)
    hits = np.array([hit for _, hit in sorted(outcomes, reverse=True)])
    precisions = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return float(precisions[hits].sum() / sum((truth[:, 4] >= _SURE).sum() for truth in truths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True, help="the folder of published models")
    parser.add_argument("--data", type=Path, required=True, help="the folder of Fashion-MNIST's four .gz files")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of photos with faces")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [("LeNet", "accuracy on 10,000 images", *lenet(args.corpus, args.data, Path(folder)))]
    photos = list(find_images([args.photos]))
    halves = photos[::2], photos[1::2]
    detectors = {x: ultra_light(args.corpus / _ULTRA_LIGHT / f"{x}.prototxt", *halves) for x in ("RFB-320", "slim-320")}
    for name, (exact, quantised) in (detectors | {"MTCNN": mtcnn(args.corpus / _MTCNN, *halves)}).items():
        measure = f"AP on {sum((boxes[:, 4] >= _SURE).sum() for boxes in exact)} faces"
        rows.append((name, measure, average_precision(exact, exact), average_precision(quantised, exact)))
    print("\n| Net | Measure | float32 | int8 |\n|---|---|---|---|")
    for name, measure, exact_score, score in rows:
        print(f"| {name} | {measure} | {exact_score:.2%} | {score:.2%} |")


if __name__ == "__main__":
    main()
