"""The WindowData layer: random object and background boxes, each warped to a square."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.ir.types import Array, Shape, shape_text
from caffec.log import logger
from caffec.runtime.data.draws import Purpose, Seeds, draw
from caffec.runtime.data.images import Color, decode_image, read_file, resize
from caffec.runtime.data.loader import Batch, BatchReader, Workers
from caffec.runtime.data.stream import RecordStream, warn_ignored
from caffec.runtime.data.transform import BLOCK, Transform, warn_misplaced
from caffec.runtime.data.window_file import read_window_file

_CHANNELS = 3
_NOT_FOR_WINDOWS = ("resize_param", "noise_param", "crop_h", "crop_w")


@dataclass(frozen=True)
class _Stretch:
    """Along one axis: the pixels `first` to `last` of the image fill `length` of the crop, from `offset`."""

    first: int
    last: int
    offset: int
    length: int


def _round(value: Any) -> int:
    """Halves go away from zero, as in C."""
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))


class _WindowReader(BatchReader):
    block = "window_data_param"

    def open(self, seeds: Seeds) -> list[Shape]:
        warn_misplaced(self.layer, self.block)
        warn_ignored(self.layer, BLOCK, ["scale"], f"move it to {self.block}")
        warn_ignored(self.layer, BLOCK, ["force_color", "force_gray", *_NOT_FOR_WINDOWS], "remove it")
        self._transform = Transform(self.layer, self.dtype)
        self._size = self._transform.crop_size
        self._check_fields()
        self._mean = self._central_mean()
        self._file = read_window_file(self.param.source, self.param.root_folder)
        logger.info("Number of images: %d", len(self._file.paths))
        self._sort_windows()
        self._cache: dict[str, bytes] = {}
        return [(_CHANNELS, self._size, self._size), ()]

    def _check_fields(self) -> None:
        if self._size <= 2 * self.param.context_pad:
            text = f"needs a crop_size in {BLOCK} of more than twice its context_pad"
            raise self.layer.problem("bad-crop", text, BLOCK, "crop_size")
        if not 0 <= self.param.fg_fraction <= 1:
            raise self.layer.problem("bad-fraction", "needs an fg_fraction from 0 to 1", self.block, "fg_fraction")
        if self.param.crop_mode not in ("warp", "square"):
            text = f'takes the crop_mode {quoted(self.param.crop_mode)} as "warp"; the other mode is "square"'
            warn(self.layer.problem("ignored-field", text, self.block, "crop_mode"))

    def _central_mean(self) -> Array:
        shape = (_CHANNELS, self._size, self._size)
        mean = self._transform.mean_image
        if mean is None:
            self._transform.check_mean_values(_CHANNELS)
            values = self._transform.mean_values
            return np.broadcast_to(values if len(values) else np.zeros((), values.dtype), shape)
        # Caffe takes the offset on both axes from the width.
        offset = max(0, mean.shape[2] - self._size) // 2
        central = mean[:, offset : offset + self._size, offset : offset + self._size]
        if central.shape != shape:
            text = f"has a mean of shape {shape_text(mean.shape)}, which does not cover {shape_text(shape)}"
            raise self.layer.problem("mean-shape", text, BLOCK, "mean_file")
        return central

    def _sort_windows(self) -> None:
        overlaps, source = self._file.overlaps, quoted(self.param.source)
        is_object = overlaps >= self.param.fg_threshold
        self._objects = np.flatnonzero(is_object)
        self._backgrounds = np.flatnonzero(~is_object & (overlaps < self.param.bg_threshold))
        self._backgrounds_per_step = self.step - int(np.float32(self.step) * np.float32(self.param.fg_fraction))
        if self._backgrounds_per_step < self.step and not len(self._objects):
            raise Diagnostic("no-windows", f"no window in {source} has an overlap of fg_threshold or more")
        if self._backgrounds_per_step and not len(self._backgrounds):
            raise Diagnostic("no-windows", f"no window in {source} has an overlap below bg_threshold")
        unlabelled = self._file.images[is_object & (self._file.labels <= 0)]
        if len(unlabelled):
            image = quoted(self._file.paths[unlabelled[0]])
            raise Diagnostic("bad-window-file", f"in {source}, a foreground window of {image} has a class below 1")

    def load(self, numbers: Array, seeds: Seeds, workers: Workers) -> Batch:
        is_object = numbers % self.step >= self._backgrounds_per_step
        windows = np.empty(len(numbers), np.intp)
        for slots, pool in ((is_object, self._objects), (~is_object, self._backgrounds)):
            windows[slots] = pool[draw(seeds.current, Purpose.WINDOW, numbers[slots], len(pool))]
        flips = self._transform.mirrored(numbers, seeds.current)

        data = np.zeros((len(numbers), *self._mean.shape), self.dtype)
        images = self._file.images[windows]

        def warp_windows(image: int) -> None:
            path = self._file.paths[image]
            pixels = self._read(path)
            for slot in np.flatnonzero(images == image):
                self._warp(data[slot], pixels, path, self._file.boxes[windows[slot]].tolist(), flips[slot])

        workers.map(warp_windows, np.unique(images).tolist())
        return [data, np.where(is_object, self._file.labels[windows], 0).astype(data.dtype)]

    def _read(self, path: str) -> Array:
        data = self._cache.get(path) or read_file(path, "image", self.folder)
        if self.param.cache_images:
            self._cache[path] = data
        return decode_image(data, f"the image {quoted(path)}", Color.BGR)

    def _warp(self, target: Array, pixels: Array, path: str, box: list[int], flip: bool) -> None:
        x1, y1, x2, y2 = box
        height, width, _ = pixels.shape
        square = self.param.crop_mode == "square"
        if square or self.param.context_pad:
            longer = max(x2 - x1, y2 - y1) + 1 if square else None
            x = self._with_context(x1, x2, longer, width, flip)
            y = self._with_context(y1, y2, longer, height, False)
        else:
            x, y = _Stretch(x1, x2, 0, self._size), _Stretch(y1, y2, 0, self._size)
        inside = 0 <= x.first <= x.last < width and 0 <= y.first <= y.last < height
        if not inside or min(x.length, y.length) <= 0:
            message = f"the window {x1} {y1} {x2} {y2} lies outside {quoted(path)}, {width} wide and {height} high"
            raise Diagnostic("bad-window-file", message)

        patch = resize(pixels[y.first : y.last + 1, x.first : x.last + 1], y.length, x.length).transpose(2, 0, 1)
        area = np.s_[:, y.offset : y.offset + y.length, x.offset : x.offset + x.length]
        target[area] = ((patch[..., ::-1] if flip else patch) - self._mean[area]) * self.param.scale

    def _with_context(self, first: int, last: int, side: int | None, limit: int, flip: bool) -> _Stretch:
        """Grow the box so that context_pad surrounds it in the crop. What falls outside the image stays 0."""
        # The precision decides which way a pixel rounds.
        real = self.dtype.type
        growth = real(self._size) / real(self._size - 2 * self.param.context_pad)
        centre = real(first + (last - first + 1) / 2)
        reach = real((side or last - first + 1) / 2) * growth
        first, last = _round(centre - reach), _round(centre + reach)
        scale = real(self._size) / real(last - first + 1)
        before, after = max(0, -first), max(0, last - limit + 1)
        first, last = first + before, last - after
        offset = _round(real(after if flip else before) * scale)
        return _Stretch(first, last, offset, min(_round(real(last - first + 1) * scale), self._size - offset))


class WindowData(RecordStream):
    reader_type = _WindowReader
