"""SSD's AnnotatedData layer: AnnotatedDatum records, which are images with the boxes of their objects."""

import math
from typing import NamedTuple

import numpy as np

from caffec import proto
from caffec.diagnostics import Diagnostic
from caffec.ir.net import Layer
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
from caffec.runtime.data.yolo_data import ROW_WIDTH, ROWS, SizeSchedule, wants_yolo_rows, yolo_rows

# The layers with these blocks read the ground truth as their last bottom.
_READERS = ("multibox_loss_param", "detection_evaluate_param", "yolov3_param", "region_loss_param")


class _Sample(NamedTuple):
    # Resized, as (channels, height, width).
    image: Array
    # The height and width that `objects` refers to, which are those before resizing.
    size: Shape
    objects: Array
    # Of the whole image, for records without boxes.
    label: int


def _reader_settings(layer: Layer) -> list[Message]:
    """Those of the layers that read the ground truth, as `label_fault` takes them."""
    blocks = [
        getattr(each.message, block)
        for block in _READERS
        for each in with_block(layer, block)
        if each.message.bottom[-1:] == layer.message.top[1:]
    ]
    # YOLO's `num_class` does not count the background.
    return [
        proto.new("DetectionEvaluateParameter", num_classes=min(each.num_class + 1, 2**31))
        if hasattr(each, "num_class")
        else each
        for each in blocks
    ]


def _truth_shape(layer: Layer, images: int, objects: int) -> Shape:
    return (images, 1, ROWS, ROW_WIDTH) if wants_yolo_rows(layer) else (1, 1, max(objects, 1), TRUTH_WIDTH)


class _AnnotatedReader(DatabaseBatches):
    def open(self, seeds: Seeds) -> list[Shape]:
        first = self._open_database()
        transforms = self._transform.for_boxes()
        if self.batch_size > 1 and any(each.resizing and each.resizing.mode == "FIT_SMALL_SIZE" for each in transforms):
            text = "needs a batch_size of 1 for FIT_SMALL_SIZE, which gives each image its own size"
            raise self.layer.problem("bad-resize", text, BLOCK, "resize_param", "resize_mode")
        self._augmentations = [Augmentation(self.layer, each) for each in transforms]
        self._schedule = SizeSchedule(self.layer)
        self._is_for_yolo = wants_yolo_rows(self.layer)
        self._readers = _reader_settings(self.layer)

        name, record = self._parse(first)
        self._warn_if_raw(record.datum)
        self._has_boxes = record.HasField("type") or self.layer.message.annotated_data_param.HasField("anno_type")
        self._is_color = record.datum.channels == 3 or len(self._transform.mean_values) == 3
        self._is_color = self._is_color or self._pixels(record.datum, name).shape[2] == 3
        height, width, channels = self._pixels(record.datum, name).shape
        rows = _truth_shape(self.layer, self.batch_size, len(self._objects(record, name)))
        self._label_shape = rows if self._has_boxes else (self.batch_size, 1, 1, 1)
        return [self._transform.output_shape((channels, height, width), name)]

    def top_shapes(self, shapes: list[Shape]) -> list[Shape]:
        return [*super().top_shapes(shapes), self._label_shape]

    def load(self, numbers: Array, seeds: Seeds, workers: Workers) -> Batch:
        records, seed = self._records(numbers, seeds), seeds.current
        augmentation = self._augmentations[self._schedule.choose(int(numbers[0]) // self.step, seed)]
        samples = workers.map(
            lambda i: self._sample(augmentation, records[i], int(numbers[i]), seed), range(len(records))
        )
        images = [sample.image for sample in samples]
        data, places = augmentation.transform.assemble(
            images, numbers, seed, workers, lambda index: record_name(records[index][0], self.param.source)
        )
        if not self._has_boxes:
            return [data, np.array([sample.label for sample in samples], data.dtype).reshape(-1, 1, 1, 1)]
        objects = [
            augmentation.follow(sample.objects, sample.size, sample.image.shape[1:], data.shape[2:], place)
            for sample, place in zip(samples, places or [(0, 0, False)] * len(samples), strict=True)
        ]
        if self._is_for_yolo:
            return [data, yolo_rows(self.layer, objects).astype(data.dtype)]
        rows = [[index, *row] for index, own in enumerate(objects) for row in own.tolist()]
        return [data, np.array(rows or [[-1] * TRUTH_WIDTH], data.dtype)[None, None]]

    def _sample(self, augmentation: Augmentation, stored: Record, number: int, seed: int) -> _Sample:
        name, record = self._parse(stored)
        pixels, objects = self._pixels(record.datum, name), self._objects(record, name)
        if len(self.layer.tops) > 1 and not self._has_boxes and (len(objects) or not record.datum.HasField("label")):
            message = f"{name} has no label for the whole image, and the first record has no annotation type"
            raise Diagnostic("bad-record", message, help="for boxes, add `anno_type: BBOX` to annotated_data_param")
        pixels, objects = augmentation(pixels, objects, number, seed, name)
        image = augmentation.transform.prepare(pixels.transpose(2, 0, 1), number, seed, name)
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
        return [first, _truth_shape(self.layer, math.prod(first[:1]), 1)][: len(self.layer.tops)]
