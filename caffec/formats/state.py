"""Solver states: Caffe's four fields, and what else an exact resume needs, kept where Caffe does not look."""

from __future__ import annotations

import io
import json
import os
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from caffec.diagnostics import Diagnostic, quoted
from caffec.formats import files, wire
from caffec.formats.blobs import decode_blob, encode_blob, read_numbered_datasets
from caffec.formats.files import FilePath
from caffec.ir.types import Array
from caffec.system.names import decode_name, encode_name

_ITERATION, _LEARNED_NET, _HISTORY, _CURRENT_STEP, _EXTRA = 1, 2, 3, 4, 50_000
_EXTRA_DATASET = "caffec_extra"
_EXTRA_VERSION = 1
_ARRAY_KEY = "$array"
_MAX_COUNT = 2**31 - 1


@dataclass(eq=False)
class SolverSnapshot:
    """`extra` holds JSON values and NumPy arrays, nested freely. It is empty in a state that Caffe wrote.

    History arrays from old files have four axes whatever their parameter has, so match them by size.
    """

    iteration: int
    learned_net: str
    current_step: int
    history: list[Array]
    extra: dict[str, Any] = field(default_factory=dict)


def read_state(path: FilePath) -> SolverSnapshot:
    """The format is recognised by content."""
    if files.is_hdf5(path):
        with files.reading_hdf5(path, "solver state") as file:
            return _read_hdf5(file, path)
    with files.reading_message(path, "solver state") as data:
        return _decode(data, path)


def write_state(path: FilePath, snapshot: SolverSnapshot, hdf5: bool = False) -> None:
    if hdf5:
        with files.writing_hdf5(path) as file:
            _write_hdf5(file, snapshot)
        return
    chunks = wire.integer_field(_ITERATION, snapshot.iteration)
    chunks += wire.text_field(_LEARNED_NET, snapshot.learned_net)
    # `extra` comes early and `current_step` last, so that a cut between any two fields can be told.
    chunks += wire.nested_field(_EXTRA, [_pack_extra(snapshot.extra)])
    for array in snapshot.history:
        chunks += wire.nested_field(_HISTORY, encode_blob(array))
    chunks += wire.integer_field(_CURRENT_STEP, snapshot.current_step)
    files.write_message(path, chunks)


def _not_a_state(path: FilePath) -> Diagnostic:
    return Diagnostic(
        "not-a-state",
        f"{quoted(os.fspath(path))} is not a solver state; it looks like a caffemodel",
        help="give the .solverstate to resume, or pass this file to -weights to fine-tune from it",
    )


def _decode(state: memoryview, path: FilePath) -> SolverSnapshot:
    fields = list(wire.fields(state))
    counts = {each.number: each.integer for each in fields if each.kind == wire.VARINT}
    nested = {each.number: each.data for each in fields if each.kind == wire.LENGTH}
    if _ITERATION not in counts:
        raise _not_a_state(path)
    # The oldest states have no `current_step`; they end with their history.
    if _CURRENT_STEP not in counts and (_EXTRA in nested or _HISTORY not in nested):
        raise wire.Truncated
    if _HISTORY in counts or max(counts[_ITERATION], counts.get(_CURRENT_STEP, 0)) > _MAX_COUNT:
        raise wire.Malformed("is not a solver state")
    try:
        extra = _unpack_extra(nested[_EXTRA], path) if _EXTRA in nested else {}
    except ValueError:
        raise wire.Malformed("is damaged") from None
    return SolverSnapshot(
        counts[_ITERATION],
        wire.text(nested[_LEARNED_NET]) if _LEARNED_NET in nested else "",
        counts.get(_CURRENT_STEP, 0),
        [decode_blob(each.data).array for each in fields if each.number == _HISTORY],
        extra,
    )


def _read_hdf5(file: Any, path: FilePath) -> SolverSnapshot:
    if "data" in file and "iter" not in file:
        raise _not_a_state(path)
    history = read_numbered_datasets(file["history"])
    return SolverSnapshot(
        int(np.asarray(file["iter"]).item()),
        decode_name(file["learned_net"][()]) if "learned_net" in file else "",
        int(np.asarray(file["current_step"]).item()),
        [history[position] for position in range(len(history))],
        _unpack_extra(file[_EXTRA_DATASET][()].data, path) if _EXTRA_DATASET in file else {},
    )


def _write_hdf5(file: Any, snapshot: SolverSnapshot) -> None:
    file["iter"] = np.array([snapshot.iteration], np.int32)
    file["current_step"] = np.array([snapshot.current_step], np.int32)
    # Caffe reads a C string, so the terminator must be stored.
    learned_net = encode_name(snapshot.learned_net)
    file["learned_net"] = np.array(learned_net, f"S{len(learned_net) + 1}")
    history = file.create_group("history")
    for position, array in enumerate(snapshot.history):
        history[str(position)] = array
    file[_EXTRA_DATASET] = np.frombuffer(_pack_extra(snapshot.extra), np.uint8)


def _pack_extra(extra: dict[str, Any]) -> bytes:
    """A line of JSON, then in .npy format each array that it refers to, then a checksum of both."""
    arrays: list[Array] = []

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(np.asarray(value))
        return {_ARRAY_KEY: len(arrays) - 1}

    packed = io.BytesIO()
    packed.write(json.dumps({"version": _EXTRA_VERSION, "values": extra}, default=set_aside).encode() + b"\n")
    for array in arrays:
        np.save(packed, array, allow_pickle=False)
    return packed.getvalue() + _checksum(packed.getvalue())


def _unpack_extra(packed: memoryview, path: FilePath) -> dict[str, Any]:
    if packed[-4:] != _checksum(packed[:-4]):
        raise ValueError("the checksum of caffec's part of the state is wrong")
    stream = io.BytesIO(packed)
    line = stream.readline()
    if json.loads(line)["version"] > _EXTRA_VERSION:
        message = f"the solver state {quoted(os.fspath(path))} was written by a newer release of caffec"
        raise Diagnostic("newer-state", message, help="upgrade caffec, or fine-tune from its caffemodel")

    def restore(value: dict[str, Any]) -> Any:
        return np.load(stream, allow_pickle=False) if list(value) == [_ARRAY_KEY] else value

    return dict(json.loads(line, object_hook=restore)["values"])


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
