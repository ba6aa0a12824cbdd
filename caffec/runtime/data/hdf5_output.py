"""The HDF5Output layer: appends its two bottoms to the datasets `data` and `label` of a file."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.formats.files import writing_hdf5
from caffec.formats.hdf5_update import updating_hdf5
from caffec.formats.stopping import deferring_signals
from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers.host import HostContext, HostLayer
from caffec.runtime.data.stream import saved_count

_DATASETS = ("data", "label")
_FIELD = ("hdf5_output_param", "file_name")
_CHUNK_BYTES = 64 << 10


def _stored_shape(shape: Shape) -> Shape:
    """Caffe pads to four axes."""
    return shape + (1,) * (4 - len(shape))


class HDF5Output(HostLayer):
    """The first forward replaces the file, so compiling loses nothing. Each adds its whole batch or none of it."""

    def __init__(self, layer: Layer, context: HostContext) -> None:
        super().__init__(layer, context)
        self._path = str(layer.message.hdf5_output_param.file_name)
        if self._path and context.rank:
            self._path += f".rank{context.rank}"
        self._folder = os.getcwd()
        self._rows = 0
        # How many rows this object last left in the file. A resumed run has left none yet.
        self._written = 0

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if not self._path:
            raise self.layer.problem("missing-field", "needs a file_name in hdf5_output_param", *_FIELD)
        self._check_rows(bottoms)
        return []

    def _check_rows(self, bottoms: Sequence[Shape]) -> None:
        if len({_stored_shape(shape)[0] for shape in bottoms}) > 1:
            shapes = " and ".join(map(shape_text, bottoms))
            raise self.layer.problem("shape-mismatch", f"needs bottoms with equal numbers of rows, not {shapes}")

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        self._check_rows([bottom.shape for bottom in bottoms])
        batches = [bottom.reshape(_stored_shape(bottom.shape)) for bottom in bottoms]
        # A Ctrl-C must not come between the file's growing and the count's.
        with deferring_signals():
            with self._file(new=not self._rows) as file:
                for name, blob, batch in zip(_DATASETS, self.layer.message.bottom, batches, strict=True):
                    dataset = self._dataset(file, name, blob, batch)
                    dataset.resize(self._rows + len(batch), axis=0)
                    dataset[self._rows :] = batch
            self._rows = self._written = self._rows + len(batches[0])
        return []

    @contextlib.contextmanager
    def _file(self, new: bool) -> Iterator[Any]:
        """Whatever goes wrong in the block is told as this layer's problem."""
        path = os.path.join(self._folder, self._path)
        try:
            with writing_hdf5(path) if new else updating_hdf5(path) as file:
                yield file
        except Diagnostic as problem:
            raise self.layer.problem(problem.code, problem.message, *_FIELD, help=problem.help) from None

    def _dataset(self, file: Any, name: str, blob: str, batch: Array) -> Any:
        row = batch.shape[1:]
        if not self._rows:
            chunk = (max(1, _CHUNK_BYTES // max(1, batch[:1].nbytes)), *row) if batch.size else True
            file.create_dataset(name, (0, *row), batch.dtype, maxshape=(None, *row), chunks=chunk)
            file[name].attrs["blob"] = blob
        if name not in file or len(file[name]) < self._rows or file[name].maxshape[0] is not None:
            text = f"cannot append to {quoted(self._path)}, which no longer holds its first {self._rows} rows"
            raise Diagnostic("cannot-write", text)
        if file[name].shape[1:] != row:
            text = f"cannot append rows of {shape_text(row)} to rows of {shape_text(file[name].shape[1:])}"
            raise Diagnostic("mixed-sizes", text)
        return file[name]

    def position(self) -> dict[str, Any]:
        return {"rows": self._rows}

    def seek(self, position: dict[str, Any]) -> None:
        """Going back over its own batches takes them out of the file. A resumed run does that at its first forward."""
        self._rows = saved_count(self.layer, position, "rows")
        if self._rows >= self._written:
            return
        try:
            with self._file(new=False) as file:
                for dataset in (file[name] for name in _DATASETS if name in file):
                    if len(dataset) > self._rows and dataset.maxshape[0] is None:
                        dataset.resize(self._rows, axis=0)
            self._written = self._rows
        except Diagnostic as problem:
            # The failure that is being undone is the one to report, and the next forward drops these rows.
            warn(problem)
