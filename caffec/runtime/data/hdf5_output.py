"""The HDF5Output layer: appends its two bottoms to the datasets `data` and `label` of a file."""

import os
from collections.abc import Sequence
from typing import Any

from caffec.diagnostics import quoted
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
    """The file is touched only by a forward, so compiling loses nothing, and it is complete after each."""

    def __init__(self, layer: Layer, context: HostContext) -> None:
        super().__init__(layer, context)
        self._path = str(layer.message.hdf5_output_param.file_name)
        if self._path and context.rank:
            self._path += f".rank{context.rank}"
        self._folder = os.getcwd()
        self._rows = 0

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
        import h5py

        self._check_rows([bottom.shape for bottom in bottoms])
        batches = [bottom.reshape(_stored_shape(bottom.shape)) for bottom in bottoms]
        try:
            with h5py.File(os.path.join(self._folder, self._path), "r+" if self._rows else "w") as file:
                parts = zip(_DATASETS, self.layer.message.bottom, batches, strict=True)
                datasets = [self._dataset(file, *part) for part in parts]
                for dataset, batch in zip(datasets, batches, strict=True):
                    dataset.resize(self._rows + len(batch), axis=0)
                    dataset[self._rows :] = batch
        except OSError as error:
            text = f"cannot write {quoted(self._path)}: {os.strerror(error.errno) if error.errno else error}"
            raise self.layer.problem("cannot-write", text, *_FIELD) from None
        self._rows += len(batches[0])
        return []

    def _dataset(self, file: Any, name: str, blob: str, batch: Array) -> Any:
        row = batch.shape[1:]
        if not self._rows:
            chunk = (max(1, _CHUNK_BYTES // max(1, batch[:1].nbytes)), *row) if batch.size else True
            file.create_dataset(name, (0, *row), batch.dtype, maxshape=(None, *row), chunks=chunk)
            file[name].attrs["blob"] = blob
        if name not in file or len(file[name]) < self._rows or file[name].maxshape[0] is not None:
            text = f"cannot append to {quoted(self._path)}, which no longer holds its first {self._rows} rows"
            raise self.layer.problem("cannot-write", text, *_FIELD)
        if file[name].shape[1:] != row:
            text = f"cannot append rows of {shape_text(row)} to rows of {shape_text(file[name].shape[1:])}"
            raise self.layer.problem("mixed-sizes", text, *_FIELD)
        return file[name]

    def position(self) -> dict[str, Any]:
        return {"rows": self._rows}

    def seek(self, position: dict[str, Any]) -> None:
        self._rows = saved_count(self.layer, position, "rows")
