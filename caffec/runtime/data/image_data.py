"""The ImageData layer: image files named by a list."""

from collections.abc import Callable
from typing import Any

import numpy as np

from caffec.ir.types import Array, Shape
from caffec.log import logger
from caffec.runtime.data.draws import Seeds
from caffec.runtime.data.images import MAX_SIDE, Color, resize
from caffec.runtime.data.lists import ImageList, ListedImage
from caffec.runtime.data.loader import Batch, BatchReader, Workers
from caffec.runtime.data.order import RecordOrder
from caffec.runtime.data.stream import ImageReader, RecordStream, warn_ignored
from caffec.runtime.data.transform import BLOCK, Transform, warn_misplaced


def check_sides(reader: BatchReader, stem: str) -> None:
    sides = (getattr(reader.param, f"{stem}_height"), getattr(reader.param, f"{stem}_width"))
    if any(sides) and not all(0 < side <= MAX_SIDE for side in sides):
        text = f"needs {stem}_height and {stem}_width together, each from 1 to {MAX_SIDE}"
        raise reader.layer.problem("bad-resize", text, reader.block, f"{stem}_height")


class _ListReader(ImageReader):
    block = "image_data_param"

    def open(self, seeds: Seeds) -> list[Shape]:
        warn_misplaced(self.layer, self.block, "scale")
        warn_ignored(self.layer, BLOCK, ["force_color", "force_gray"], f"set is_color in {self.block}")
        check_sides(self, "new")
        self._transform = Transform(self.layer, self.dtype)
        self._list = ImageList(self.param.source, self.param.root_folder)
        logger.info("A total of %d images.", len(self._list.entries))
        self._order = RecordOrder(len(self._list.entries), self.param.shuffle, self.param.rand_skip)

        [first] = self._entries([0], seeds)
        return [self._transform.output_shape(self._image(first).shape, self._list.name(first)), ()]

    def epoch_start(self, number: int, seeds: Seeds) -> int:
        return self._order.epoch_start(number, seeds)

    def _entries(self, numbers: list[int], seeds: Seeds) -> list[ListedImage]:
        return [self._list.entries[place] for place in self._order.places(numbers, seeds)]

    def _image(self, entry: ListedImage) -> Array:
        _, pixels = self._list.read(entry, Color.BGR if self.param.is_color else Color.GRAY)
        if self.param.new_height:
            pixels = resize(pixels, self.param.new_height, self.param.new_width)
        return pixels.transpose(2, 0, 1)

    def load(self, numbers: Array, seeds: Seeds, workers: Workers) -> Batch:
        entries = self._entries(numbers.tolist(), seeds)
        images = workers.map(self._image, entries)
        transform: Callable[..., Any] = self._transform.as_bytes if self.sends_bytes else self._transform
        data = transform(images, numbers, seeds.current, workers, lambda index: self._list.name(entries[index]))
        return [data, np.array([entry.label for entry in entries], self.dtype)]


class ImageData(RecordStream):
    reader_type = _ListReader
