"""The ImageData layer: image files named by a list."""

import numpy as np

from caffec.ir.types import Array, Shape
from caffec.log import logger
from caffec.runtime.data.draws import Purpose, Seeds, draw, permutation
from caffec.runtime.data.images import MAX_SIDE, Color, resize
from caffec.runtime.data.lists import ImageList, ListedImage
from caffec.runtime.data.loader import Batch, BatchReader, Workers
from caffec.runtime.data.stream import RecordStream, warn_ignored
from caffec.runtime.data.transform import BLOCK, Transform, warn_misplaced


class _ImageReader(BatchReader):
    block = "image_data_param"

    def open(self, seeds: Seeds) -> list[Shape]:
        warn_misplaced(self.layer, self.block, "scale")
        warn_ignored(self.layer, BLOCK, ["force_color", "force_gray"], f"set is_color in {self.block}")
        sides = (self.param.new_height, self.param.new_width)
        if any(sides) and not all(0 < side <= MAX_SIDE for side in sides):
            text = f"needs new_height and new_width together, each from 1 to {MAX_SIDE}"
            raise self.layer.problem("bad-resize", text, self.block, "new_height")
        self._transform = Transform(self.layer, self.dtype)
        self._list = ImageList(self.param.source, self.param.root_folder)
        logger.info("A total of %d images.", len(self._list.entries))
        self._shuffled: tuple[int, int] | None = None

        [first] = self._entries([0], seeds)
        return [self._transform.output_shape(self._image(first).shape, self._list.name(first)), ()]

    def _skip(self, seeds: Seeds) -> int:
        return int(draw(seeds.first, Purpose.SKIP, np.zeros(1), self.param.rand_skip)[0]) if self.param.rand_skip else 0

    def epoch_start(self, number: int, seeds: Seeds) -> int:
        return number - (number + self._skip(seeds)) % len(self._list.entries)

    def _entries(self, numbers: list[int], seeds: Seeds) -> list[ListedImage]:
        listed, skip, chosen = self._list.entries, self._skip(seeds), []
        for number in numbers:
            epoch, place = divmod(number + skip, len(listed))
            if self.param.shuffle:
                seed = seeds.of_epoch(number - place)
                if self._shuffled != (seed, epoch):
                    self._order = permutation(seed, Purpose.RECORD_ORDER, len(listed), epoch)
                    self._shuffled = (seed, epoch)
                place = int(self._order[place])
            chosen.append(listed[place])
        return chosen

    def _image(self, entry: ListedImage) -> Array:
        _, pixels = self._list.read(entry, Color.BGR if self.param.is_color else Color.GRAY)
        if self.param.new_height:
            pixels = resize(pixels, self.param.new_height, self.param.new_width)
        return pixels.transpose(2, 0, 1)

    def load(self, numbers: Array, seeds: Seeds, workers: Workers) -> Batch:
        entries = self._entries(numbers.tolist(), seeds)
        images = workers.map(self._image, entries)
        data = self._transform(images, numbers, seeds.current, workers, lambda index: self._list.name(entries[index]))
        return [data, np.array([entry.label for entry in entries], data.dtype)]


class ImageData(RecordStream):
    reader_type = _ImageReader
