"""DetectionOutput's `save_output_param`: the detections of a whole test set, in the files that benchmarks score."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caffec.diagnostics import quoted, warn
from caffec.formats.atomic import all_or_none, replacing, writing
from caffec.ir.net import Layer
from caffec.ir.types import Array
from caffec.layers.forks.ssd.boxes import to_pixels
from caffec.layers.forks.ssd.label_files import check_resize, read_image_sizes, read_label_map

_PATH = ("detection_output_param", "save_output_param")


class _Detection(NamedTuple):
    image: str
    label: int
    score: float
    # Left, top, width and height, in pixels to two places.
    box: list[float]

    def line(self, *label: int) -> str:
        left, top, width, height = map(int, self.box)
        return " ".join(map(str, [self.image, *label, f"{self.score:g}", left, top, left + width, top + height])) + "\n"


# From the detections and the classes' names: the ending of each file's name, and its text.
_Format = Callable[[list[_Detection], dict[int, str]], dict[str, str]]


def _voc(detections: list[_Detection], names: dict[int, str]) -> dict[str, str]:
    lines: dict[str, list[str]] = {name: [] for name in names.values()}
    for each in detections:
        lines[names[each.label]].append(each.line())
    return {f"{name}.txt": "".join(own) for name, own in lines.items()}


def _coco(detections: list[_Detection], names: dict[int, str]) -> dict[str, str]:
    def identifier(name: str) -> int | str:
        return int(name) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) else name

    entries = [
        {"image_id": identifier(image), "category_id": identifier(names[label]), "bbox": box, "score": score}
        for image, label, score, box in detections
    ]
    return {".json": "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n"}


def _ilsvrc(detections: list[_Detection], names: dict[int, str]) -> dict[str, str]:
    return {".txt": "".join(each.line(each.label) for each in detections)}


_FORMATS: dict[str, _Format] = {"VOC": _voc, "COCO": _coco, "ILSVRC": _ilsvrc}


class ResultFiles:
    """Gathers detections, and replaces the files each time that it has those of `num_test_image` images."""

    def __init__(self, layer: Layer) -> None:
        detector = layer.message.detection_output_param
        param = self._param = detector.save_output_param
        check_resize(layer, param, *_PATH)
        self._folder = Path(param.output_directory).absolute()
        self._sizes = read_image_sizes(param.name_size_file, layer.span(*_PATH, "name_size_file"))
        self._total = param.num_test_image or len(self._sizes)
        if not 0 < self._total <= len(self._sizes):
            message = f"is to save {self._total} images, but {quoted(param.name_size_file)} lists {len(self._sizes)}"
            raise layer.problem("bad-value", message, *_PATH, "num_test_image")
        known = {label: name for name, label in read_label_map(param.label_map_file)}
        self._names = {}
        for label in range(detector.num_classes):
            if label == detector.background_label_id:
                continue
            if label not in known:
                message = f"has {detector.num_classes} classes, but {quoted(param.label_map_file)} lacks label {label}"
                raise layer.problem("bad-label", message, *_PATH, "label_map_file")
            self._names[label] = known[label]
        # For each image since the files were last written, its rows of (label, score, left, top, right, bottom).
        self._pending: list[Array] = []

    def add(self, images: Sequence[Array]) -> None:
        """Take each image's rows of the layer's top."""
        for rows in images:
            if not self._pending:
                # So that a bad folder does not show only after the whole test.
                with writing(self._folder):
                    self._folder.mkdir(parents=True, exist_ok=True)
            self._pending.append(rows[:, 1:].astype(np.float32))
            if len(self._pending) >= self._total:
                self._write()

    def _write(self) -> None:
        detections, self._pending = list(self._detections()), []
        with all_or_none():
            for ending, text in _FORMATS[self._param.output_format](detections, self._names).items():
                with replacing(self._folder / (self._param.output_name_prefix + ending)) as file:
                    file.write_text(text, encoding="utf-8", errors="surrogateescape", newline="\n")

    def _detections(self) -> Iterator[_Detection]:
        for rows, size in zip(self._pending, self._sizes, strict=False):
            boxes = to_pixels(np.nan_to_num(rows[:, 2:]), size.height, size.width, self._param.resize_param)
            boxes[:, 2:] -= boxes[:, :2]
            rounded = np.floor((boxes * 100).astype(np.float64) + 0.5) / 100
            for (label, score), box in zip(rows[:, :2].tolist(), rounded.tolist(), strict=True):
                yield _Detection(size.name, int(label), score, box)

    def position(self) -> dict[str, Any]:
        rows = np.concatenate([np.empty((0, 6), np.float32), *self._pending])
        return {"counts": list(map(len, self._pending)), "rows": rows}

    def seek(self, position: dict[str, Any]) -> None:
        self._pending = np.split(np.reshape(position["rows"], (-1, 6)), np.cumsum(position["counts"], dtype=int))[:-1]


def open_result_files(layer: Layer) -> ResultFiles | None:
    """Published deploy nets name their authors' files here, so a net runs without them, and saves nothing."""
    param = layer.message.detection_output_param.save_output_param
    if not param.output_directory:
        return None
    faults = {
        field: f"its {field}, {quoted(getattr(param, field))}, does not exist"
        for field in ("label_map_file", "name_size_file")
        if not os.path.exists(getattr(param, field))
    }
    if param.output_format not in _FORMATS:
        faults["output_format"] = "its output_format is not VOC, COCO or ILSVRC"
    for field, fault in faults.items():
        warn(layer.problem("ignored-field", f"saves no detections, because {fault}", *_PATH, field))
        return None
    return ResultFiles(layer)
