"""The Data layer: Datum records from an LMDB or a LevelDB."""

from collections.abc import Callable
from typing import Any

import numpy as np

from caffec.diagnostics import Diagnostic
from caffec.ir.types import Array, Shape
from caffec.proto import Message
from caffec.runtime.data.databases import DatabaseReader, Record
from caffec.runtime.data.datums import datum_array, decode_records, label_sequence, parse_datums, record_name
from caffec.runtime.data.draws import Seeds
from caffec.runtime.data.images import Color
from caffec.runtime.data.loader import Batch, BatchReader, Workers
from caffec.runtime.data.order import RecordOrder
from caffec.runtime.data.stream import ImageReader, RecordStream, warn_ignored
from caffec.runtime.data.transform import BLOCK, Transform, warn_misplaced


class DatabaseBatches(BatchReader):
    """What Data and AnnotatedData share."""

    block = "data_param"

    def _open_database(self) -> Record:
        """Gives its first record."""
        warn_misplaced(self.layer, self.block, "scale")
        warn_ignored(self.layer, self.block, ["rand_skip"], "remove it")
        warn_ignored(self.layer, self.block, ["force_encoded_color"], f"set force_color in {BLOCK}")
        self._color = self._forced_color()
        self._transform = Transform(self.layer, self.dtype)
        self._database = DatabaseReader(self.param.source)
        # NVCaffe and Intel Caffe can shuffle.
        self._order = RecordOrder(len(self._database.keys), shuffle=True) if self.param.shuffle else None
        return self._database.read(0, 1)[0]

    def _forced_color(self) -> Color:
        param = self.layer.message.transform_param
        if param.force_color and param.force_gray:
            raise self.layer.problem("two-colors", "has both force_color and force_gray", BLOCK, "force_gray")
        if param.force_gray:
            return Color.GRAY
        return Color.BGR if param.force_color else Color.AS_STORED

    def _warn_if_raw(self, datum: Message) -> None:
        if not datum.encoded and self._color is not Color.AS_STORED:
            warn_ignored(self.layer, BLOCK, ["force_color", "force_gray"], "it applies to encoded records only")

    def epoch_start(self, number: int, seeds: Seeds) -> int:
        return self._order.epoch_start(number, seeds) if self._order else number

    def _records(self, numbers: Array, seeds: Seeds) -> list[Record]:
        if self._order:
            return self._database.pick(self._order.places(numbers.tolist(), seeds))
        # This passes over the other ranks' records too.
        return self._database.read(int(numbers[0]), self.step)[:: self.step // self.batch_size]


class _DatumReader(DatabaseBatches, ImageReader):
    def open(self, seeds: Seeds) -> list[Shape]:
        first = self._open_database()
        [datum] = parse_datums([first], self.param.source)
        self._warn_if_raw(datum)
        name = record_name(first[0], self.param.source)
        # In caffe_ocr's databases, a record has a label for each character.
        characters = len(label_sequence(first[1]))
        self._label_shape: Shape = (characters,) if characters > 1 else ()
        return [self._transform.output_shape(datum_array(datum, name, self._color).shape, name), self._label_shape]

    def load(self, numbers: Array, seeds: Seeds, workers: Workers) -> Batch:
        source, records = self.param.source, self._records(numbers, seeds)
        images, labels = decode_records(records, source, self._color, workers)
        transform: Callable[..., Any] = self._transform.as_bytes if self.sends_bytes else self._transform
        data = transform(images, numbers, seeds.current, workers, lambda index: record_name(records[index][0], source))
        return [data, np.array(self._label_sequences(records) if self._label_shape else labels, self.dtype)]

    def _label_sequences(self, records: list[Record]) -> list[list[int]]:
        sequences = [label_sequence(value) for _, value in records]
        for (key, _), sequence in zip(records, sequences, strict=True):
            if (len(sequence),) != self._label_shape:
                message = f"has {len(sequence)} labels, but the first record has {self._label_shape[0]}"
                raise Diagnostic("bad-record", f"{record_name(key, self.param.source)} {message}")
        return sequences


class DatabaseData(RecordStream):
    reader_type = _DatumReader
