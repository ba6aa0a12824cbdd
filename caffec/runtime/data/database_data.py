"""The Data layer: Datum records from an LMDB or a LevelDB."""

import numpy as np

from caffec.ir.types import Array, Shape
from caffec.runtime.data.databases import DatabaseReader
from caffec.runtime.data.datums import datum_array, decode_records, parse_datums, record_name
from caffec.runtime.data.draws import Seeds
from caffec.runtime.data.images import Color
from caffec.runtime.data.loader import Batch, BatchReader, Workers
from caffec.runtime.data.stream import RecordStream, warn_ignored
from caffec.runtime.data.transform import BLOCK, Transform, warn_misplaced


class _DatumReader(BatchReader):
    block = "data_param"

    def open(self, seeds: Seeds) -> list[Shape]:
        warn_misplaced(self.layer, self.block, "scale")
        warn_ignored(self.layer, self.block, ["rand_skip"], "remove it")
        warn_ignored(self.layer, self.block, ["force_encoded_color"], f"set force_color in {BLOCK}")
        self._color = self._forced_color()
        self._transform = Transform(self.layer, self.dtype)
        self._database = DatabaseReader(self.param.source)

        [first] = self._database.read(0, 1)
        [datum] = parse_datums([first], self.param.source)
        if not datum.encoded and self._color is not Color.AS_STORED:
            warn_ignored(self.layer, BLOCK, ["force_color", "force_gray"], "it applies to encoded records only")
        name = record_name(first[0], self.param.source)
        return [self._transform.output_shape(datum_array(datum, name, self._color).shape, name), ()]

    def _forced_color(self) -> Color:
        param = self.layer.message.transform_param
        if param.force_color and param.force_gray:
            raise self.layer.problem("two-colors", "has both force_color and force_gray", BLOCK, "force_gray")
        if param.force_gray:
            return Color.GRAY
        return Color.BGR if param.force_color else Color.AS_STORED

    def load(self, numbers: Array, seeds: Seeds, workers: Workers) -> Batch:
        source = self.param.source
        # A database is read in order, so this passes over the other ranks' records too.
        records = self._database.read(int(numbers[0]), self.step)[:: self.step // self.batch_size]
        images, labels = decode_records(records, source, self._color, workers)
        data = self._transform(
            images, numbers, seeds.current, workers, lambda index: record_name(records[index][0], source)
        )
        return [data, np.array(labels, data.dtype)]


class DatabaseData(RecordStream):
    reader_type = _DatumReader
