"""Caffemodels, in every generation of the protobuf format and in HDF5."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from caffec.diagnostics import Diagnostic, quoted
from caffec.formats import files, wire
from caffec.formats.blobs import StoredBlob, decode_blob, encode_blob, read_numbered_datasets
from caffec.formats.files import FilePath
from caffec.ir.types import Array
from caffec.proto import Message, message_class


class _LayerFields(NamedTuple):
    """The numbers of the only fields that are read: forks of Caffe give the others meanings of their own."""

    name: int
    blobs: int
    older: int | None = None


_NET_NAME, _NET_V1_LAYERS, _NET_LAYERS = 1, 2, 100
_MODERN = _LayerFields(name=1, blobs=7)
_V1 = _LayerFields(name=4, blobs=6, older=1)
_V0 = _LayerFields(name=1, blobs=50)
_GENERATIONS = {_NET_LAYERS: _MODERN, _NET_V1_LAYERS: _V1}

_TRUE_NAME = "caffec_name"
_MAX_HDF5_BLOBS = 10_000


@dataclass(frozen=True, eq=False)
class StoredLayer:
    """A layer of a weights file, with or without blobs.

    HDF5 keeps a shared blob under its owner alone. Its layers are `owned_only`: a blob that the layer
    borrows is None, or missing from the end of the list.
    """

    name: str
    blobs: list[StoredBlob | None]
    owned_only: bool = False


class WeightsFile(NamedTuple):
    name: str
    layers: list[StoredLayer]


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """A layer to save. `owned` says, for each array, whether this layer is its first user; None means all."""

    message: Message
    arrays: Sequence[Array] = ()
    diffs: Sequence[Array] | None = None
    owned: Sequence[bool] | None = None


def read_weights(path: FilePath) -> list[StoredLayer]:
    """Every layer in the file. The format is recognised by content."""
    if files.is_hdf5(path):
        with files.reading_hdf5(path, "weights") as file:
            return _read_hdf5(file, path)
    with files.reading_message(path, "weights") as data:
        return _decode_net(data, path)


def decode_weights(data: memoryview, name: str) -> list[StoredLayer]:
    """Every layer in the bytes of a protobuf caffemodel."""
    with files.decoding_message(data, name, "weights"):
        return _decode_net(data, name)


def read_net_message(path: FilePath) -> Message:
    """The whole NetParameter of a protobuf caffemodel. Unlike `read_weights`, it can fail on forks."""
    from google.protobuf.message import DecodeError

    if files.is_hdf5(path):
        raise Diagnostic("hdf5-file", f"{quoted(os.fspath(path))} is HDF5, which holds weights but no net")
    with files.reading_message(path, "weights") as data:
        _decode_net(data, path)
        try:
            return message_class("NetParameter").FromString(bytes(data))
        except DecodeError:
            raise wire.Malformed("has layer settings that are damaged or come from a fork of Caffe") from None


def write_weights(path: FilePath, net_name: str, layers: Iterable[LayerWeights], hdf5: bool = False) -> None:
    if hdf5:
        with files.writing_hdf5(path) as file:
            _write_hdf5(file, list(layers))
        return
    chunks = wire.text_field(_NET_NAME, net_name)
    for layer in layers:
        chunks += wire.nested_field(_NET_LAYERS, _encode_layer(layer))
    files.write_message(path, chunks)


def _decode_net(net: memoryview, path: FilePath) -> list[StoredLayer]:
    fields = list(wire.fields(net))
    # A net starts with its name or a layer; a state and a mean both start with a number.
    if (fields[0].number, fields[0].kind) == (_NET_NAME, wire.VARINT):
        raise _not_weights(path)
    layers = [
        _decode_layer(field.data, _GENERATIONS[field.number])
        for field in fields
        if field.number in _GENERATIONS and field.kind == wire.LENGTH
    ]
    if not layers:
        raise wire.Malformed("holds no layers")
    return layers


def _not_weights(path: FilePath) -> Diagnostic:
    return Diagnostic(
        "not-weights",
        f"{quoted(os.fspath(path))} is not a caffemodel; it looks like a solver state or a mean file",
        help="give the .caffemodel here; to resume from a .solverstate, use -snapshot",
    )


def _decode_layer(layer: memoryview, numbers: _LayerFields) -> StoredLayer:
    name, blobs = "", []
    for field in wire.fields(layer):
        if field.kind != wire.LENGTH:
            continue
        if field.number == numbers.older:
            return _decode_layer(field.data, _V0)
        if field.number == numbers.name:
            name = wire.text(field.data)
        elif field.number == numbers.blobs:
            blobs.append(field.data)
    return StoredLayer(name, [decode_blob(blob, f" in layer {quoted(name)}") for blob in blobs])


def _encode_layer(layer: LayerWeights) -> wire.Chunks:
    settings = type(layer.message)()
    settings.CopyFrom(layer.message)
    settings.ClearField("blobs")
    chunks: wire.Chunks = [settings.SerializePartialToString()]
    for position, array in enumerate(layer.arrays):
        diff = layer.diffs[position] if layer.diffs else None
        chunks += wire.nested_field(_MODERN.blobs, encode_blob(array, diff))
    return chunks


def _read_hdf5(file: Any, path: FilePath) -> list[StoredLayer]:
    import h5py

    if not isinstance(file.get("data"), h5py.Group):
        if "history" in file:
            raise _not_weights(path)
        raise Diagnostic("not-weights", f'the HDF5 file {quoted(os.fspath(path))} has no group "data" of layers')
    layers = []

    def visit(key: str, node: Any) -> None:
        if not isinstance(node, h5py.Group):
            return
        arrays = read_numbered_datasets(node)
        count = max(arrays, default=-1) + 1
        if count > _MAX_HDF5_BLOBS:
            raise ValueError(f"layer {quoted(key)} has a blob numbered {count - 1}")
        name = json.loads(node.attrs[_TRUE_NAME]) if _TRUE_NAME in node.attrs else key
        blobs = [StoredBlob(arrays[index]) if index in arrays else None for index in range(count)]
        layers.append(StoredLayer(str(name), blobs, owned_only=True))

    # Caffe writes a layer "conv1/bn" as a group inside the group "conv1".
    file["data"].visititems(visit)
    return layers


def _write_hdf5(file: Any, layers: list[LayerWeights]) -> None:
    data = file.create_group("data")
    for layer, key in zip(layers, _group_names([layer.message.name for layer in layers]), strict=True):
        group = data.create_group(key)
        if key != layer.message.name:
            # Fixed length: the HDF5 library can crash on a damaged variable-length string.
            group.attrs[_TRUE_NAME] = np.bytes_(json.dumps(layer.message.name))
        for position, array in enumerate(layer.arrays):
            if layer.owned is None or layer.owned[position]:
                group[str(position)] = array
        for position, diff in enumerate(layer.diffs or ()):
            file.require_group("diff").require_group(key)[str(position)] = diff


def _group_names(names: list[str]) -> list[str]:
    """Each layer's own name if HDF5 allows it and it is free, else a stand-in that sorts in file order."""
    unused = set(names)
    taken = set(names)
    keys = []
    for position, name in enumerate(names):
        key = name.replace("/", "%2F").replace("\0", "%00")
        if key != name or name in ("", ".") or name not in unused:
            key += f"#{position:06d}"
            while key in taken:
                key += "#"
            taken.add(key)
        unused.discard(name)
        keys.append(key)
    return keys
