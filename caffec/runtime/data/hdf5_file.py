"""The rows of one HDF5 file: held in memory if it is of ordinary size, and else read on demand."""

import math
import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from caffec import system
from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.ir.types import Array, Shape
from caffec.runtime.data.draws import Purpose, permutation
from caffec.runtime.data.loader import Workers

# These decide the order of a large file's rows, so they count values and do not depend on the machine.
_MAX_WHOLE_VALUES = 1 << 29
_WINDOW_VALUES = 1 << 27
_MIN_WINDOW_BLOCKS = 8
_MIN_BLOCK_VALUES = 1 << 16
# A dataset this small, such as the labels, is held in memory even if its file is not.
_MAX_SMALL_VALUES = 1 << 24

# An interrupt is answered between reads.
_VALUES_PER_READ = 1 << 23


class HDF5File:
    """Datasets with the same number of rows.

    A chunk is unpacked whole to get at any row of it. So a large chunked file is read in blocks of whole chunks, and
    a window of blocks is kept in memory.
    """

    def __init__(self, folder: str, path: str, names: list[str]) -> None:
        import h5py

        self.path = path
        self._location = os.path.join(folder, path)
        with self._reading():
            file = h5py.File(self._location, "r")
            if h5py.h5f.get_obj_count(file.id, h5py.h5f.OBJ_FILE) > 1:
                # The script has it open too. What that has written must not count as a change later.
                file.flush()
            else:
                # A writer empties the file before it finds HDF5's lock, so the lock would only cost it its data.
                with suppress(OSError):
                    system.unlock(file.id.get_vfd_handle())
            self._version = self._current_version()
            # The file stays open for as long as one of these is an h5py dataset and not an array.
            self._columns: list[Any] = [file.get(name) for name in names]
            for name, dataset in zip(names, self._columns, strict=True):
                if not isinstance(dataset, h5py.Dataset):
                    help = suggest(name, file) or "it holds: " + ", ".join(map(quoted, file))
                    raise self._refusal(file, f"has no dataset {quoted(name)}", help)
                if dataset.dtype.kind not in "biuf" or not dataset.shape:
                    raise self._refusal(file, f"has a dataset {quoted(name)} that is not an array of numbers")
                if len(dataset) != len(self._columns[0]):
                    first = f"{len(self._columns[0])} in {quoted(names[0])}"
                    raise self._refusal(file, f"has {len(dataset)} rows in {quoted(name)}, but {first}")
        self.rows = len(self._columns[0])
        self.row_shapes: list[Shape] = [dataset.shape[1:] for dataset in self._columns]

    def _problem(self, fault: str, help: str | None = None) -> Diagnostic:
        return Diagnostic("bad-hdf5", f"the HDF5 file {quoted(self.path)} {fault}", help=help)

    def _refusal(self, file: Any, fault: str, help: str | None = None) -> Diagnostic:
        """The script may hold the error while it writes the file anew."""
        file.close()
        return self._problem(fault, help)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._problem(f"cannot be read: {os.strerror(error.errno) if error.errno else error}") from None

    def _current_version(self) -> tuple[int, int, int]:
        status = os.stat(self._location)
        return status.st_ino, status.st_size, status.st_mtime_ns

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        """HDF5 gives zeros for what lies past the end of a file that was emptied."""
        with self._reading():
            try:
                yield
            finally:
                if self._current_version() != self._version:
                    help = "write the new data under another name, or split it into files of at most 2 GiB"
                    raise self._problem("changed while it was being read", help)

    def load(self, dtype: np.dtype[Any], shuffle: bool, workers: Workers) -> None:
        """Read what is to be held in memory. This comes before `order` and `take`."""
        whole = sum(dataset.size for dataset in self._columns) <= _MAX_WHOLE_VALUES
        with self._unchanged():
            self._columns = [
                _read_rows(dataset, 0, self.rows, dtype, workers)
                if whole or dataset.size <= _MAX_SMALL_VALUES
                else dataset
                for dataset in self._columns
            ]
        on_disk = [column for column in self._columns if not isinstance(column, np.ndarray)]
        self._blocks: OrderedDict[int, list[Array]] = OrderedDict()
        self._block_rows = max((dataset.chunks[0] for dataset in on_disk if dataset.chunks), default=1)
        if self._block_rows > 1:
            row_values = sum(dataset.size for dataset in on_disk) // self.rows
            window_rows = max(1, _WINDOW_VALUES // row_values)
            # Tiny chunks are read several at a time. Tall ones are read in parts, so that a window mixes many.
            self._block_rows *= max(1, _MIN_BLOCK_VALUES // (self._block_rows * row_values))
            parts = math.ceil(self._block_rows * (_MIN_WINDOW_BLOCKS if shuffle else 1) / window_rows)
            self._block_rows = math.ceil(self._block_rows / parts)
            self._window_blocks = max(1, window_rows // self._block_rows) if shuffle else 1

    def order(self, seed: int, *occasion: int) -> Array:
        """The rows, shuffled. If they are read by the block, the blocks are dealt to windows, which go in turn."""
        rows = permutation(seed, Purpose.RECORD_ORDER, self.rows, *occasion)
        if self._block_rows == 1:
            return rows
        blocks = math.ceil(self.rows / self._block_rows)
        windows = permutation(seed, Purpose.BLOCK_ORDER, blocks, *occasion) % math.ceil(blocks / self._window_blocks)
        return rows[np.argsort(windows[rows // self._block_rows], kind="stable")]

    def take(self, rows: Array, targets: list[Array], workers: Workers) -> None:
        """Copy these rows of each dataset into its target."""
        on_disk = []
        for column, target in zip(self._columns, targets, strict=True):
            if isinstance(column, np.ndarray):
                target[...] = column[rows]
            else:
                on_disk.append((column, target))
        if on_disk:
            with self._unchanged():
                if self._block_rows == 1:
                    _take_scattered(rows, on_disk)
                else:
                    self._take_from_blocks(rows, on_disk, workers)

    def _take_from_blocks(self, rows: Array, on_disk: list[tuple[Any, Array]], workers: Workers) -> None:
        numbers, places = np.divmod(rows, self._block_rows)
        # In the order of their first use, so that a window is finished before the next one displaces it.
        for number in dict.fromkeys(numbers.tolist()):
            if number not in self._blocks:
                if len(self._blocks) == self._window_blocks:
                    self._blocks.popitem(last=False)
                first = number * self._block_rows
                last = min(first + self._block_rows, self.rows)
                self._blocks[number] = [_read_rows(data, first, last, top.dtype, workers) for data, top in on_disk]
            self._blocks.move_to_end(number)
            slots = np.flatnonzero(numbers == number)
            for block, (_, target) in zip(self._blocks[number], on_disk, strict=True):
                target[slots] = block[places[slots]]


def _take_scattered(rows: Array, on_disk: list[tuple[Any, Array]]) -> None:
    first, last = int(rows.min()), int(rows.max())
    selection: Any
    if last - first < 2 * len(rows):
        selection, places = slice(first, last + 1), rows - first
    else:
        selection, places = np.unique(rows, return_inverse=True)
    for dataset, target in on_disk:
        target[...] = dataset[selection][places]


def _read_rows(dataset: Any, first: int, last: int, dtype: np.dtype[Any], workers: Workers) -> Array:
    """In the file's own type if that takes less memory."""
    rows = np.empty(
        (last - first, *dataset.shape[1:]), dataset.dtype if dataset.dtype.itemsize < dtype.itemsize else dtype
    )
    chunk_rows = dataset.chunks[0] if dataset.chunks else 1
    step = chunk_rows * max(1, _VALUES_PER_READ // max(1, chunk_rows * rows[:1].size))
    for start in range(first - first % chunk_rows, last, step):
        workers.check_cancelled()
        begin, end = max(start, first), min(start + step, last)
        rows[begin - first : end - first] = dataset[begin:end]
    return rows
