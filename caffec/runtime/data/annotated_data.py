"""SSD's AnnotatedData layer: AnnotatedDatum records, which are images with the boxes of their objects."""

from typing import NamedTuple

import numpy as np

from caffec.diagnostics import Diagnostic
from caffec.ir.types import Array, Shape
from caffec.layers.forks.neighbours import with_block
from caffec.layers.forks.ssd.blobs import LABEL_ADVICE, TRUTH_WIDTH, label_fault
from caffec.proto import Message
from caffec.runtime.data.augmentation import BOX, OBJECT_WIDTH, Augmentation
from caffec.runtime.data.database_data import DatabaseBatches
from caffec.runtime.data.databases import Record
from caffec.runtime.data.datums import datum_array, parse_datums, record_name
from caffec.runtime.data.draws import Seeds
from caffec.runtime.data.images import Color, decode_image
from caffec.runtime.data.loader import Batch, Workers
from caffec.runtime.data.stream import RecordStream
from caffec.runtime.data.transform import BLOCK

# The layers with these blocks read the ground truth as their last bottom.
_READERS = ("multibox_loss_param", "detection_evaluate_param")


class _Sample(NamedTuple):
    # Resized, as (channels, height, width).
    image: Array
    # The height and width that `objects` refers to, which are those before resizing.
    size: Shape
    objects: Array
    # Of the whole image, for records without boxes.
    label: int


class _AnnotatedReader(DatabaseBatches):
    def open(self, seeds: Seeds) -> list[Shape]:
        first = self._open_database()
        resizing = self._transform.resizing
        if resizing and resizing.mode == "FIT_SMALL_SIZE" and self.batch_size > 1:
            text = "needs a batch_size of 1 for FIT_SMALL_SIZE, which gives each image its own size"
            raise self.layer.problem("bad-resize", text, BLOCK, "resize_param", "resize_mode")
        self._augmentation = Augmentation(self.layer, self._transform)
        self._readers = [
            getattr(each.message, block)
            for block in _READERS
            for each in with_block(self.layer, block)
            if each.message.bottom[-1:] == self.layer.message.top[1:]
        ]

        name, record = self._parse(first)
        self._warn_if_raw(record.datum)
        self._has_boxes = record.HasField("type") or self.layer.message.annotated_data_param.HasField("anno_type")
        self._is_color = record.datum.channels == 3 or len(self._transform.mean_values) == 3
        self._is_color = self._is_color or self._pixels(record.datum, name).shape[2] == 3
        height, width, channels = self._pixels(record.datum, name).shape
        labels = (1, max(1, len(self._objects(record, name))), TRUTH_WIDTH) if self._has_boxes else (1, 1, 1)
        return [self._transform.output_shape((channels, height, width), name), labels]

    def top_shapes(self, shapes: list[Shape]) -> list[Shape]:
        return [(self.batch_size, *shapes[0]), (1 if self._has_boxes else self.batch_size, *shapes[1])]

    def load(self, numbers: Array, seeds: Seeds, workers: Workers) -> Batch:
        records, seed = self._records(numbers, seeds), seeds.current
        samples = workers.map(lambda i: self._sample(records[i], int(numbers[i]), seed), range(len(records)))
        images = [sample.image for sample in samples]
        data, places = self._transform.assemble(
            images, numbers, seed, workers, lambda index: record_name(records[index][0], self.param.source)
        )
        if not self._has_boxes:
            return [data, np.array([sample.label for sample in samples], data.dtype).reshape(-1, 1, 1, 1)]
        rows = []
        for index, (sample, place) in enumerate(zip(samples, places or [(0, 0, False)] * len(samples), strict=True)):
            kept = self._augmentation.follow(sample.objects, sample.size, sample.image.shape[1:], data.shape[2:], place)
            rows += [[index, *row] for row in kept.tolist()]
        return [data, np.array(rows or [[-1] * TRUTH_WIDTH], data.dtype)[None, None]]

    def _sample(self, stored: Record, number: int, seed: int) -> _Sample:
        name, record = self._parse(stored)
        pixels, objects = self._pixels(record.datum, name), self._objects(record, name)
        if len(self.layer.tops) > 1 and not self._has_boxes and (len(objects) or not record.datum.HasField("label")):
            message = f"{name} has no label for the whole image, and the first record has no annotation type"
            raise Diagnostic("bad-record", message, help="for boxes, add `anno_type: BBOX` to annotated_data_param")
        pixels, objects = self._augmentation(pixels, objects, number, seed, name)
        image = self._transform.prepare(pixels.transpose(2, 0, 1), number, seed, name)
        return _Sample(image, pixels.shape[:2], objects, record.datum.label)

    def _parse(self, stored: Record) -> tuple[str, Message]:
        name = record_name(stored[0], self.param.source)
        [record] = parse_datums([stored], self.param.source, "AnnotatedDatum")
        if not record.HasField("datum"):
            advice = "make the database with convert_annoset; a Data layer reads those of convert_imageset"
            raise Diagnostic("bad-record", f"{name} is not an AnnotatedDatum", help=advice)
        return name, record

    def _pixels(self, datum: Message, name: str) -> Array:
        """Files are stored as they are, so a set of colour photographs has some that are gray or transparent."""
        if datum.encoded and self._color is Color.AS_STORED and self._is_color:
            return decode_image(datum.data, name, Color.BGR, turn=False)
        return datum_array(datum, name, self._color).transpose(1, 2, 0)

    def _objects(self, record: Message, name: str) -> Array:
        rows = []
        for group in record.annotation_group:
            for param in self._readers if group.annotation else ():
                if fault := label_fault(group.group_label, param):
                    raise Diagnostic("bad-label", f"{name} has an object with {fault}", help=LABEL_ADVICE)
            for each in group.annotation:
                box = each.bbox
                rows.append(
                    (group.group_label, each.instance_id, box.xmin, box.ymin, box.xmax, box.ymax, box.difficult)
                )
        objects = np.array(rows, np.float32).reshape(-1, OBJECT_WIDTH)
        if not np.isfinite(objects[BOX]).all():
            raise Diagnostic("bad-record", f"{name} has a box whose corners are not finite")
        return objects


class AnnotatedData(RecordStream):
    reader_type = _AnnotatedReader

    def assumed_shapes(self, first: Shape) -> list[Shape]:
        return [first, (1, 1, 1, TRUTH_WIDTH)][: len(self.layer.tops)]
