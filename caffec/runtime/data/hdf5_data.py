"""The HDF5Data layer: rows of the datasets that are named after its tops, from each of a list of files in turn."""

import os
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.types import Array, Shape, shape_text
from caffec.log import logger
from caffec.runtime.data.draws import Purpose, Seeds, permutation
from caffec.runtime.data.hdf5_file import HDF5File
from caffec.runtime.data.lists import read_list
from caffec.runtime.data.loader import Batch, BatchReader, Workers
from caffec.runtime.data.stream import RecordStream

_MAX_REMEMBERED_TURNS = 1024


class _Turn(NamedTuple):
    """One pass over one file."""

    epoch: int
    epoch_start: int
    # Its place in the epoch's order of files, and the number of its first record.
    place: int
    start: int


class _HDF5Reader(BatchReader):
    """Scripts rewrite files between rounds, so each is read just when Caffe reads it, and may have new rows.

    That is at setup for the first, and for any other in the forward that takes the last row before it. The only file
    of a list is never read again.
    """

    block = "hdf5_data_param"

    def open(self, seeds: Seeds) -> list[Shape]:
        if self.layer.message.HasField("transform_param"):
            text = "cannot have a transform_param, because HDF5Data does not transform"
            raise self.layer.problem("unused-transform", text, "transform_param", help="use a Scale or Power layer")
        lines = [line.strip() for line in read_list(self.param.source, "list of HDF5 files").text.split("\n")]
        # Caffe splits at every space; a line that names a file as it stands is left whole.
        self._paths = [path for line in lines for path in ([line] if os.path.isfile(line) else line.split())]
        logger.info("Number of HDF5 files: %d", len(self._paths))
        self._shapes: tuple[str, list[Shape]] | None = None
        # The file in use, with its epoch and index; and the order of its rows, with their seed, epoch and index.
        self._loaded: tuple[tuple[int, int], HDF5File] | None = None
        self._shuffled: tuple[tuple[int, int, int], Array] | None = None
        # The turns that lead up to the latest, each with the seed that ordered its epoch's files.
        self._turns = deque([(_Turn(0, 0, 0, 0), seeds.of_epoch(0))], _MAX_REMEMBERED_TURNS)
        file = self._file(self._turns[0][0], seeds, Workers())
        # Where the latest turn ends.
        self._end = file.rows
        return file.row_shapes

    def _open_file(self, index: int) -> HDF5File:
        file = HDF5File(self.folder, self._paths[index], list(self.layer.message.top))
        first_path, first_shapes = self._shapes = self._shapes or (file.path, file.row_shapes)
        for name, shape, first in zip(self.layer.message.top, file.row_shapes, first_shapes, strict=True):
            if shape != first:
                raise Diagnostic(
                    "mixed-sizes",
                    f"the rows of {quoted(name)} are {shape_text(shape)} in {quoted(file.path)}, "
                    f"but {shape_text(first)} in {quoted(first_path)}",
                )
        return file

    def _file_order(self, epoch: int, seed: int) -> Array:
        if self.param.shuffle and len(self._paths) > 1:
            return permutation(seed, Purpose.FILE_ORDER, len(self._paths), epoch)
        return np.arange(len(self._paths))

    def _file_index(self, turn: _Turn, seeds: Seeds) -> int:
        return int(self._file_order(turn.epoch, seeds.of_epoch(turn.epoch_start))[turn.place])

    def _file(self, turn: _Turn, seeds: Seeds, workers: Workers) -> HDF5File:
        index = self._file_index(turn, seeds)
        key = (turn.epoch if len(self._paths) > 1 else 0, index)
        if not self._loaded or self._loaded[0] != key:
            # The last file goes first, to make room.
            self._loaded = self._shuffled = None
            file = self._open_file(index)
            file.load(self.dtype, self.param.shuffle, workers)
            self._loaded = (key, file)
        return self._loaded[1]

    def _no_rows(self) -> Diagnostic:
        return Diagnostic("bad-hdf5", f"the files in {quoted(self.param.source)} hold no rows")

    def _counted_turn(self, number: int, seeds: Seeds) -> _Turn:
        """The turn that holds a record, if every file has always had the rows that it has now."""
        if self._loaded and len(self._paths) == 1:
            counts = np.array([self._loaded[1].rows])
        else:
            counts = np.array([self._open_file(index).rows for index in range(len(self._paths))])
        if not counts.any():
            raise self._no_rows()
        epoch, within = divmod(number, int(counts.sum()))
        epoch_start = number - within
        starts = np.append(0, counts[self._file_order(epoch, seeds.of_epoch(epoch_start))].cumsum())
        place = int(starts.searchsorted(within, side="right")) - 1
        return _Turn(epoch, epoch_start, place, epoch_start + int(starts[place]))

    def _latest_turn(self, number: int, seeds: Seeds) -> _Turn:
        """The turn that holds a record, or one shortly before it."""
        if number > self._end + self.step:
            self._turns.clear()
        while self._turns:
            turn, seed = self._turns[-1]
            if turn.start <= number and (not turn.place or seed == seeds.of_epoch(turn.epoch_start)):
                return turn
            self._turns.pop()
        return self._remember(self._counted_turn(number, seeds), seeds)

    def _remember(self, turn: _Turn, seeds: Seeds) -> _Turn:
        self._turns.append((turn, seeds.of_epoch(turn.epoch_start)))
        self._end = turn.start
        return turn

    def _reach(self, number: int, seeds: Seeds, workers: Workers) -> tuple[_Turn, HDF5File]:
        """The turn and the file that hold a record."""
        turn = self._latest_turn(number, seeds)
        while True:
            self._end = turn.start + self._file(turn, seeds, workers).rows
            if number < self._end:
                return turn, self._file(turn, seeds, workers)
            if turn.place + 1 < len(self._paths):
                turn = self._remember(turn._replace(place=turn.place + 1, start=self._end), seeds)
            elif self._end > turn.epoch_start:
                turn = self._remember(_Turn(turn.epoch + 1, self._end, 0, self._end), seeds)
            else:
                raise self._no_rows()

    def epoch_start(self, number: int, seeds: Seeds) -> int:
        return self._latest_turn(number, seeds).epoch_start if self.param.shuffle else number

    def can_prefetch(self, start: int) -> bool:
        return len(self._paths) == 1 or start + self.step < self._end

    def load(self, numbers: Array, seeds: Seeds, workers: Workers) -> Batch:
        tops: Batch = []
        done = 0
        while done < len(numbers):
            turn, file = self._reach(int(numbers[done]), seeds, workers)
            tops = tops or [np.empty((len(numbers), *shape), self.dtype) for shape in file.row_shapes]
            rows = numbers[done : numbers.searchsorted(self._end)] - turn.start
            if self.param.shuffle:
                key = (seeds.of_epoch(turn.epoch_start), turn.epoch, self._file_index(turn, seeds))
                if not self._shuffled or self._shuffled[0] != key:
                    self._shuffled = (key, file.order(*key))
                rows = self._shuffled[1][rows]
            file.take(rows, [top[done : done + len(rows)] for top in tops], workers)
            done += len(rows)
            del file
        # If the next file is bad, that is an error of the next batch, which tries it again.
        with suppress(Diagnostic):
            self._reach(self.next_start(numbers), seeds, workers)
        return tops


class HDF5Data(RecordStream):
    reader_type = _HDF5Reader
