"""The data layers that pair each image with a map of labels: those of SegNet, HED and DeepLab."""

import re
from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from caffec.diagnostics import Diagnostic, Span, quoted
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers.forks.edges import keeps_soft_labels
from caffec.log import logger
from caffec.proto import enum_name
from caffec.runtime.data.draws import Purpose, Seeds, draw
from caffec.runtime.data.image_data import check_sides
from caffec.runtime.data.images import Color, decode_image, read_file, resize
from caffec.runtime.data.lists import path_prefix, read_list
from caffec.runtime.data.loader import Batch, BatchReader, Workers
from caffec.runtime.data.order import RecordOrder
from caffec.runtime.data.stream import RecordStream, warn_ignored
from caffec.runtime.data.transform import BLOCK, Transform, warn_misplaced

_MAX_SCALE_FACTOR = 16


class _Entry(NamedTuple):
    line: int
    image: str
    labels: str


def _read_entries(path: str, needs_labels: bool) -> list[_Entry]:
    source, entries = read_list(path, "list of images and label maps"), []
    for number, line in enumerate(source.text.split("\n"), 1):
        # Only a tab can set off paths that have spaces.
        paths = line.split() if len(line.split()) <= 2 else [each.strip() for each in line.strip().split("\t")]
        if len(paths) == 2 or (paths and not needs_labels):
            entries.append(_Entry(number, paths[0], paths[-1]))
        elif paths:
            advice = "each line is an image's path, then a space or a tab, then its label map's"
            message = f"line {number} of {quoted(path)} does not have two paths"
            raise Diagnostic("bad-list", message, Span(source, number, 1, len(line)), help=advice)
    return entries


class _PairReader(BatchReader):
    """A third top has the height and width of each image as it is stored, as far as the first top holds them."""

    _needs_labels = True

    def open(self, seeds: Seeds) -> list[Shape]:
        warn_ignored(self.layer, BLOCK, ["force_color", "force_gray"], f"set is_color in {self.block}")
        check_sides(self, "new")
        self._transform = Transform(self.layer, self.dtype)
        self._label_transform = self._transform.for_labels()
        self._entries = _read_entries(self.param.source, self._needs_labels)
        self._prefix = path_prefix(self.param.root_folder, self._entries[0].image)
        self._order = RecordOrder(len(self._entries), self.param.shuffle, self.param.rand_skip)
        logger.info("A total of %d images.", len(self._entries))
        return [top.shape[1:] for top in self.load(np.zeros(1, np.int64), seeds, Workers())]

    def epoch_start(self, number: int, seeds: Seeds) -> int:
        return self._order.epoch_start(number, seeds)

    def load(self, numbers: Array, seeds: Seeds, workers: Workers) -> Batch:
        entries = [self._entries[place] for place in self._order.places(numbers.tolist(), seeds)]

        def prepared(index: int) -> tuple[Array, Array, Shape]:
            entry = entries[index]
            stored = self._read(entry, entry.image, "image", Color.BGR if self.param.is_color else Color.GRAY)
            labels = self._read_labels(entry, stored.shape[:2])
            image, labels = self._prepare(stored, labels, numbers[index : index + 1], seeds.current, name(index))
            return image.transpose(2, 0, 1), labels.transpose(2, 0, 1), stored.shape[:2]

        def name(index: int) -> str:
            return f"the image {quoted(self._prefix + entries[index].image)}"

        images, labels, sizes = zip(*workers.map(prepared, range(len(entries))), strict=True)
        data = self._transform(images, numbers, seeds.current, workers, name)
        return [
            data,
            self._label_transform(labels, numbers, seeds.current, workers, name),
            np.minimum(sizes, data.shape[2:]).astype(data.dtype)[:, None, None],
        ]

    def _read(self, entry: _Entry, path: str, what: str, color: Color) -> Array:
        try:
            return decode_image(read_file(self._prefix + path, what, self.folder), f"the {what} {quoted(path)}", color)
        except Diagnostic as problem:
            problem.notes = (*problem.notes, f"listed on line {entry.line} of {quoted(self.param.source)}")
            raise

    def _read_labels(self, entry: _Entry, size: Shape) -> Array:
        return self._read(entry, entry.labels, "label map", Color.GRAY)

    @abstractmethod
    def _prepare(self, image: Array, labels: Array, number: Array, seed: int, name: str) -> tuple[Array, Array]:
        """What the fork does to a pair before `transform_param` applies."""


def _require_size(labels: Array, size: Shape, name: str) -> None:
    if labels.shape[:2] != size:
        message = f"{name} needs a label map of {shape_text(size)}, but has one of {shape_text(labels.shape[:2])}"
        raise Diagnostic("mixed-sizes", message)


class _ClassMapReader(_PairReader):
    block = "dense_image_data_param"

    def open(self, seeds: Seeds) -> list[Shape]:
        param, transform = self.param, self.layer.message.transform_param
        warn_ignored(self.layer, self.block, ["mean_file"], f"move it to {BLOCK}")
        check_sides(self, "crop")
        if param.mirror and transform.mirror:
            raise self.layer.problem("conflicting-fields", "sets mirror twice", BLOCK, "mirror", help="keep one")
        if param.crop_height and transform.crop_size:
            raise self.layer.problem("conflicting-fields", "has both crop_height and crop_size", BLOCK, "crop_size")
        factor, is_cropped = param.label_divide_factor, param.crop_height or transform.crop_size
        if factor == 0 or (factor > 1 and is_cropped) or 0 < min(param.new_height, param.new_width) < factor:
            message = "needs a label_divide_factor from 1 to the images' size, and 1 if it crops"
            raise self.layer.problem("bad-resize", message, self.block, "label_divide_factor")
        return super().open(seeds)

    def _prepare(self, image: Array, labels: Array, number: Array, seed: int, name: str) -> tuple[Array, Array]:
        param, factor = self.param, self.param.label_divide_factor
        if param.new_height:
            size = (param.new_height, param.new_width)
            image, labels = _resized(image, labels, size, tuple(side // factor for side in size))
        height, width = image.shape[:2]
        _require_size(labels, (height // factor, width // factor), name)
        if param.mirror and draw(seed, Purpose.MIRROR, number, 2)[0]:
            image, labels = image[:, ::-1], labels[:, ::-1]
        if not param.crop_height:
            return image, labels
        if param.crop_height > height or param.crop_width > width:
            text = f"crops {param.crop_height} by {param.crop_width}, but {name} is only {height} by {width}"
            raise self.layer.problem("crop-too-large", text, self.block, "crop_height")
        [top] = draw(seed, Purpose.CROP_ROW, number, height - param.crop_height + 1)
        [left] = draw(seed, Purpose.CROP_COLUMN, number, width - param.crop_width + 1)
        window = np.s_[top : top + param.crop_height, left : left + param.crop_width]
        return image[window], labels[window]


class _EdgeMapReader(_PairReader):
    block = "image_data_param"

    def open(self, seeds: Seeds) -> list[Shape]:
        warn_misplaced(self.layer, self.block, "scale")
        self._is_soft = keeps_soft_labels(self.layer)
        return super().open(seeds)

    def _prepare(self, image: Array, labels: Array, number: Array, seed: int, name: str) -> tuple[Array, Array]:
        _require_size(labels, image.shape[:2], name)
        if self.param.new_height:
            image, labels = (resize(each, self.param.new_height, self.param.new_width) for each in (image, labels))
        strength = labels / 255
        return image, strength if self._is_soft else strength.round()


class _PaddedMapReader(_PairReader):
    """An image that is smaller than the crop is padded with the mean, and its labels with the ignored one."""

    block = "image_data_param"

    def open(self, seeds: Seeds) -> list[Shape]:
        warn_misplaced(self.layer, self.block, "scale")
        self._factors = list(self.layer.message.transform_param.scale_factors)
        if not all(0 < factor <= _MAX_SCALE_FACTOR for factor in self._factors):
            message = f"needs scale_factors above 0 and at most {_MAX_SCALE_FACTOR}"
            raise self.layer.problem("bad-resize", message, BLOCK, "scale_factors")
        self._kind = enum_name(self.param, "label_type")
        self._needs_labels = self._kind != "NONE"
        return super().open(seeds)

    def _read_labels(self, entry: _Entry, size: Shape) -> Array:
        if self._kind == "PIXEL":
            return super()._read_labels(entry, size)
        if self._kind == "IMAGE" and not re.fullmatch("[0-9]{1,7}", entry.labels):
            message = f"line {entry.line} of {quoted(self.param.source)} has {quoted(entry.labels)} for a class"
            raise Diagnostic("bad-list", message, help="for label maps, set `label_type: PIXEL`")
        return np.full((*size, 1), int(entry.labels) if self._kind == "IMAGE" else self.param.ignore_label, np.float32)

    def _prepare(self, image: Array, labels: Array, number: Array, seed: int, name: str) -> tuple[Array, Array]:
        if self.param.new_height:
            image, labels = _resized(image, labels, (self.param.new_height, self.param.new_width))
        _require_size(labels, image.shape[:2], name)
        if self._factors:
            factor = np.float32(self._factors[draw(seed, Purpose.RANDOM_RESIZE, number, len(self._factors))[0]])
            image, labels = _resized(image, labels, tuple(max(int(side * factor), 1) for side in image.shape[:2]))
        margins = [(0, max(self._transform.crop_size - side, 0)) for side in image.shape[:2]] + [(0, 0)]
        if min(image.shape[:2]) >= self._transform.crop_size:
            return image, labels
        self._transform.check_mean_values(image.shape[2])
        mean = self._transform.mean_values.ravel() if len(self._transform.mean_values) else 0
        padding = np.pad(np.zeros(image.shape, bool), margins, constant_values=True)
        labels = np.pad(labels.astype(self.dtype), margins, constant_values=self.param.ignore_label)
        return np.where(padding, mean, np.pad(image, margins)), labels


def _resized(image: Array, labels: Array, size: Shape, label_size: Shape | None = None) -> tuple[Array, Array]:
    """Classes must not be blended."""
    label_height, label_width = label_size or size
    return resize(image, size[0], size[1]), resize(labels, label_height, label_width, "INTER_NEAREST")


class DenseImageData(RecordStream):
    reader_type = _ClassMapReader


class ImageLabelmapData(RecordStream):
    reader_type = _EdgeMapReader


class ImageSegData(RecordStream):
    reader_type = _PaddedMapReader
