"""BlobProto, Caffe's stored array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffec.formats import wire
from caffec.formats.files import FilePath, reading_message
from caffec.ir.types import Array

_LEGACY_AXES = (1, 2, 3, 4)
_DATA, _DIFF, _SHAPE, _DOUBLE_DATA, _DOUBLE_DIFF = 5, 6, 7, 8, 9
_DIM = 1
_DTYPES: dict[int, np.dtype[Any]] = {_DATA: np.dtype("<f4"), _DOUBLE_DATA: np.dtype("<f8")}
# NVCaffe stores plain bytes and their type. OpenCV's half-precision face detector is such a file.
_RAW_TYPE, _RAW_DATA = 10, 12
_RAW_DTYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
_MAX_AXES = 32
_MAX_ELEMENTS = 2**40


@dataclass(frozen=True, eq=False)
class StoredBlob:
    """An array from a file: float32 or float64, and usually a view of the file's bytes, so maybe unaligned.

    A `legacy` blob was saved as num, channels, height and width, whatever its real number of axes.
    """

    array: Array
    legacy: bool = False

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether Caffe would load this into a blob of that shape."""
        padding = (1,) * (len(_LEGACY_AXES) - len(shape)) if self.legacy else ()
        return bool(self.array.shape == (*padding, *shape))


def read_blob_file(path: FilePath) -> StoredBlob:
    """Read a .binaryproto, such as a mean image."""
    with reading_message(path, "binaryproto") as data:
        return decode_blob(data)


def decode_blob(message: memoryview, where: str = "") -> StoredBlob:
    """`where` places the blob in its file for an error message, as in ` in layer "conv1"`."""
    legacy_sizes: dict[int, int] = {}
    dims: list[int] = []
    pieces: dict[int, list[Array]] = {_DATA: [], _DOUBLE_DATA: []}
    raw_type, raw = 0, None
    for field in wire.fields(message):
        if field.number in _LEGACY_AXES and field.kind == wire.VARINT:
            legacy_sizes[field.number] = field.integer
        elif field.number == _SHAPE and field.kind == wire.LENGTH:
            dims += _decode_dims(field.data)
        elif field.number in pieces and field.kind != wire.VARINT:
            pieces[field.number].append(_decode_values(field, _DTYPES[field.number]))
        elif field.number == _RAW_TYPE and field.kind == wire.VARINT:
            raw_type = field.integer
        elif field.number == _RAW_DATA and field.kind == wire.LENGTH:
            raw = field
    shape = tuple(legacy_sizes.get(axis, 0) for axis in _LEGACY_AXES) if legacy_sizes else tuple(dims)
    if len(shape) > _MAX_AXES or math.prod(size or 1 for size in shape) > _MAX_ELEMENTS:
        raise wire.Malformed(f"has a blob of impossible shape{where}")
    found = pieces[_DOUBLE_DATA] or pieces[_DATA] or [_decode_raw(raw, raw_type)]
    values = found[0] if len(found) == 1 else np.concatenate(found)
    if values.size != math.prod(shape):
        raise wire.Malformed(
            f"has a blob{where} with {values.size} values, where its shape {shape} needs {math.prod(shape)}"
        )
    return StoredBlob(values.reshape(shape), legacy=bool(legacy_sizes))


def _decode_dims(shape: memoryview) -> list[int]:
    dims = []
    for field in wire.fields(shape):
        if field.number == _DIM and field.kind == wire.VARINT:
            dims.append(field.integer)
        position = 0
        while field.number == _DIM and position < len(field.data):
            size, position = wire.read_varint(field.data, position)
            dims.append(size)
    return dims


def _decode_raw(field: wire.WireField | None, kind: int) -> Array:
    if field is None:
        return np.empty(0, np.float32)
    if kind not in _RAW_DTYPES:
        raise wire.Malformed("has a blob whose values are not floats")
    values = _decode_values(field, np.dtype(_RAW_DTYPES[kind]))
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def _decode_values(field: wire.WireField, dtype: np.dtype[Any]) -> Array:
    if field.kind == wire.LENGTH and len(field.data) % dtype.itemsize == 0:
        return np.frombuffer(field.data, dtype)
    if wire.FIXED_SIZES.get(field.kind) == dtype.itemsize:
        return np.frombuffer(field.data, [("tag", np.uint8), ("value", dtype)])["value"].copy()
    raise wire.Malformed("has a blob whose values are not whole floats")


def encode_blob(array: Array, diff: Array | None = None, legacy: bool = False) -> wire.Chunks:
    """A BlobProto whose values, when they are already contiguous floats, are views of the arrays."""
    data_field, diff_field = (_DOUBLE_DATA, _DOUBLE_DIFF) if array.dtype == np.float64 else (_DATA, _DIFF)
    chunks: wire.Chunks = []
    if legacy:
        padded = (1,) * (len(_LEGACY_AXES) - array.ndim) + array.shape
        for axis, size in zip(_LEGACY_AXES, padded, strict=True):
            chunks += wire.integer_field(axis, size)
    for number, values in ((data_field, array), (diff_field, diff)):
        if values is not None and values.size:
            flat = np.ascontiguousarray(values, _DTYPES[data_field]).reshape(-1)
            chunks += wire.nested_field(number, [flat.view(np.uint8).data])
    if array.ndim and not legacy:
        chunks += wire.nested_field(_SHAPE, wire.nested_field(_DIM, list(map(wire.varint, array.shape))))
    return chunks


def read_numbered_datasets(group: Any) -> dict[int, Array]:
    """The arrays that an HDF5 group holds under the names 0, 1, 2..., as Caffe stores lists of blobs."""
    import h5py

    arrays = {}
    for name in group:
        if str(name).isdecimal() and isinstance(dataset := group[name], h5py.Dataset):
            arrays[int(name)] = np.asarray(dataset, np.float64 if dataset.dtype == np.float64 else np.float32)
    return arrays
