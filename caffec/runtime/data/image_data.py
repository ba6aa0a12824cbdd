"""The ImageData layer: image files named by a list."""

import numpy as np

from caffec.ir.types import Array, Shape
from caffec.log import logger
from caffec.runtime.data.draws import Purpose, draw, permutation
from caffec.runtime.data.images import Color
from caffec.runtime.data.lists import ImageList, ListedImage
from caffec.runtime.data.prefetch import Batch
from caffec.runtime.data.resize import LONGEST_SIDE, resize
from caffec.runtime.data.stream import RecordStream, warn_ignored
from caffec.runtime.data.transform import BLOCK, Transform, warn_misplaced


class ImageData(RecordStream):
    block = "image_data_param"

    def open(self) -> list[Shape]:
        warn_misplaced(self.layer, self.block, "scale")
        warn_ignored(self.layer, BLOCK, ["force_color", "force_gray"], f"set is_color in {self.block}")
        sides = (self.param.new_height, self.param.new_width)
        if any(sides) and not all(0 < side <= LONGEST_SIDE for side in sides):
            text = f"needs new_height and new_width together, each from 1 to {LONGEST_SIDE}"
            raise self.layer.problem("bad-resize", text, self.block, "new_height")
        self._transform = Transform(self.layer, self.context)
        self._list = ImageList(self.param.source, self.param.root_folder)
        logger.info("A total of %d images.", len(self._list.entries))
        self._skip = int(draw(self.context.seed, Purpose.SKIP, np.zeros(1), self.param.rand_skip or 1)[0])
        self._epoch = -1

        first = self._entry(0)
        return [self._transform.output_shape(self._image(first).shape, self._list.name(first)), ()]

    def _entry(self, number: int) -> ListedImage:
        entries = self._list.entries
        epoch, place = divmod(number + self._skip, len(entries))
        if not self.param.shuffle:
            return entries[place]
        if epoch != self._epoch:
            self._order = permutation(self.context.seed, Purpose.RECORD_ORDER, len(entries), epoch)
            self._epoch = epoch
        return entries[int(self._order[place])]

    def _image(self, entry: ListedImage) -> Array:
        _, pixels = self._list.read(entry, Color.BGR if self.param.is_color else Color.GRAY)
        if self.param.new_height:
            pixels = resize(pixels, self.param.new_height, self.param.new_width)
        return pixels.transpose(2, 0, 1)

    def load(self, numbers: Array) -> Batch:
        entries = [self._entry(number) for number in numbers.tolist()]
        images = [self._image(entry) for entry in entries]
        data = self._transform(images, numbers, lambda index: self._list.name(entries[index]))
        return [data, np.array([entry.label for entry in entries], data.dtype)]
