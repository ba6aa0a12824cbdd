"""The HDF5Data layer: rows of the datasets that are named after its tops, read as they are needed."""

import os
from typing import Any

import numpy as np

from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.ir.types import Array, Shape, shape_text
from caffec.log import logger
from caffec.runtime.data.draws import Purpose, permutation
from caffec.runtime.data.lists import read_list
from caffec.runtime.data.prefetch import Batch
from caffec.runtime.data.stream import RecordStream

# For each dataset. A compressed chunk holds many rows, and shuffling would otherwise unpack it for each.
_CHUNK_CACHE = {"rdcc_nbytes": 256 << 20, "rdcc_nslots": 100_003, "rdcc_w0": 0}


class _Table:
    """One open file: its datasets, which have the same number of rows."""

    def __init__(self, folder: str, path: str, names: list[str]) -> None:
        import h5py

        self.path = path
        try:
            self.file = h5py.File(os.path.join(folder, path), "r", **_CHUNK_CACHE)
        except OSError as error:
            raise self._problem(f"cannot be read: {os.strerror(error.errno) if error.errno else error}") from None
        self._datasets = [self.file.get(name) for name in names]
        for name, dataset in zip(names, self._datasets, strict=True):
            if not isinstance(dataset, h5py.Dataset):
                help = suggest(name, self.file) or "it holds: " + ", ".join(map(quoted, self.file))
                raise self._problem(f"has no dataset {quoted(name)}", help)
            if dataset.dtype.kind not in "biuf" or not dataset.shape:
                raise self._problem(f"has a dataset {quoted(name)} that is not an array of numbers")
            if len(dataset) != len(self._datasets[0]):
                first = f"{len(self._datasets[0])} in {quoted(names[0])}"
                raise self._problem(f"has {len(dataset)} rows in {quoted(name)}, but {first}")
        self.rows = len(self._datasets[0])
        self.row_shapes: list[Shape] = [dataset.shape[1:] for dataset in self._datasets]

    def _problem(self, fault: str, help: str | None = None) -> Diagnostic:
        return Diagnostic("bad-hdf5", f"the HDF5 file {quoted(self.path)} {fault}", help=help)

    def read(self, rows: Array) -> list[Array]:
        first, last = int(rows.min()), int(rows.max())
        selection: Any
        if last - first < 2 * len(rows):
            selection, places = slice(first, last + 1), rows - first
        else:
            selection, places = np.unique(rows, return_inverse=True)
        try:
            return [dataset[selection][places] for dataset in self._datasets]
        except OSError as error:
            raise self._problem(f"cannot be read: {error}") from None


class HDF5Data(RecordStream):
    block = "hdf5_data_param"
    _table: _Table | None = None

    def open(self) -> list[Shape]:
        if self.layer.message.HasField("transform_param"):
            text = "cannot have a transform_param, because HDF5Data does not transform"
            raise self.layer.problem("unused-transform", text, "transform_param", help="use a Scale or Power layer")
        lines = [line.strip() for line in read_list(self.param.source, "list of HDF5 files").text.split("\n")]
        # Caffe splits at every space; a line that names a file as it stands is left whole.
        self._paths = [path for line in lines for path in ([line] if os.path.isfile(line) else line.split())]
        logger.info("Number of HDF5 files: %d", len(self._paths))
        self._shapes = self._open_file(0).row_shapes
        self._row_counts: Array | None = None
        self._shuffled: tuple[int, int] | None = None
        return self._shapes

    def _open_file(self, index: int) -> _Table:
        if self._table is None or self._table.path != self._paths[index]:
            self._close_file()
            self._table = _Table(self.folder, self._paths[index], list(self.layer.message.top))
        return self._table

    def _close_file(self) -> None:
        if self._table:
            self._table.file.close()
            self._table = None

    def _count_rows(self) -> Array:
        counts = []
        for index, path in enumerate(self._paths):
            table = self._open_file(index)
            for name, shape, first in zip(self.layer.message.top, table.row_shapes, self._shapes, strict=True):
                if shape != first:
                    raise Diagnostic(
                        "mixed-sizes",
                        f"the rows of {quoted(name)} are {shape_text(shape)} in {quoted(path)}, "
                        f"but {shape_text(first)} in {quoted(self._paths[0])}",
                    )
            counts.append(table.rows)
        if not any(counts):
            raise Diagnostic("bad-hdf5", f"the files in {quoted(self.param.source)} hold no rows")
        return np.array(counts)

    def _locate(self, number: int, counts: Array) -> tuple[int, int, int]:
        """The epoch and the file that hold a record, and the number of that file's first record."""
        epoch, place = divmod(number, int(counts.sum()))
        order = np.arange(len(counts))
        if self.param.shuffle:
            order = permutation(self.context.seed, Purpose.FILE_ORDER, len(counts), epoch)
        ends = counts[order].cumsum()
        turn = int(ends.searchsorted(place, side="right"))
        file = int(order[turn])
        return epoch, file, number - place + int(ends[turn] - counts[file])

    def load(self, numbers: Array) -> Batch:
        if self._row_counts is None:
            self._row_counts = self._count_rows()
        tops = [np.empty((len(numbers), *shape), self.context.dtype) for shape in self._shapes]
        done = 0
        while done < len(numbers):
            epoch, file, first = self._locate(int(numbers[done]), self._row_counts)
            count = int(self._row_counts[file])
            rows = numbers[done : numbers.searchsorted(first + count)] - first
            if self.param.shuffle:
                if self._shuffled != (epoch, file):
                    self._order = permutation(self.context.seed, Purpose.RECORD_ORDER, count, epoch, file)
                    self._shuffled = (epoch, file)
                rows = self._order[rows]
            for top, values in zip(tops, self._open_file(file).read(rows), strict=True):
                top[done : done + len(rows)] = values
            done += len(rows)
        return tops

    def close(self) -> None:
        super().close()
        self._close_file()
