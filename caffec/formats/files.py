"""Opening Caffe's binary files, and saying what a file is when it is not what was wanted."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from caffec.diagnostics import Diagnostic, quoted, unreadable_file, warn
from caffec.formats import wire
from caffec.formats.atomic import FilePath as FilePath
from caffec.formats.atomic import replacing

_PROTOBUF_LIMIT = 2**31 - 1
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEAD_SIZE = 256
_FETCH_AGAIN = "download or copy it again"
# How other files start: the diagnostic's code, what the file is, and the way out.
_IMPOSTORS = {
    (b"<!doctype", b"<html", b"<?xml"): ("html-file", "a web page", "download the raw file, not its page"),
    (b"version https://git-lfs",): ("lfs-pointer", "a Git LFS pointer", "fetch the file with `git lfs pull`"),
    (b"\x1f\x8b", b"pk\x03\x04"): ("archive-file", "an archive", "unpack it first"),
    (b"\x93numpy",): ("numpy-file", "a NumPy array", "convert it with caffe.io.array_to_blobproto"),
}


def is_hdf5(path: FilePath) -> bool:
    with _reading(path), open(path, "rb") as file:
        return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE


@contextlib.contextmanager
def _reading(path: FilePath) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise unreadable_file(path, error) from None


@contextlib.contextmanager
def reading_message(path: FilePath, kind: str) -> Iterator[memoryview]:
    """Yield the file's bytes, and explain a failure to decode them. `kind` is "weights" or such."""
    with _reading(path):
        data = np.fromfile(path, np.uint8).data
    with decoding_message(data, path, kind):
        yield data


@contextlib.contextmanager
def decoding_message(data: memoryview, path: FilePath, kind: str) -> Iterator[None]:
    """Explain a failure to decode the bytes of the file named."""
    label = f"the {kind} file {quoted(os.fspath(path))}"
    head = bytes(data[:_HEAD_SIZE])
    if not head:
        raise Diagnostic("empty-file", f"{label} is empty", help=_FETCH_AGAIN)
    if not any(head):
        raise Diagnostic("zero-filled-file", f"{label} is filled with zeros", help=_FETCH_AGAIN)
    try:
        yield
    except wire.Malformed as error:
        raise _explain(label, head, error) from None


def _explain(label: str, head: bytes, error: wire.Malformed) -> Diagnostic:
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signatures, (code, what, help) in _IMPOSTORS.items():
        if start.startswith(signatures):
            return Diagnostic(code, f"{label} is {what}", help=help)
    # A short piece of a real file can be all letters: it starts with the net's name.
    if b":" in head and all(byte >= 0x20 or byte in b"\t\r\n" for byte in head):
        return Diagnostic("text-file", f"{label} is text, not binary", help="was a prototxt given in its place?")
    if isinstance(error, wire.Truncated):
        return Diagnostic("truncated-file", f"{label} is truncated or damaged: it {error}", help=_FETCH_AGAIN)
    return Diagnostic("damaged-file", f"{label} {error}", help=f"if it is the right file, {_FETCH_AGAIN}")


@contextlib.contextmanager
def reading_hdf5(path: FilePath, kind: str) -> Iterator[Any]:
    try:
        # Given a name, HDF5 would lock the file, and refuse one that this process has open with other settings.
        with open(path, "rb") as stream, _opened_after_flush(stream) as file:
            _refuse_outside_data(file, path, kind)
            yield file
    except Diagnostic:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise Diagnostic(
            "damaged-file",
            f"the HDF5 {kind} file {quoted(os.fspath(path))} is truncated or damaged",
            notes=[str(error)],
            help=_FETCH_AGAIN,
        ) from None


def _opened_after_flush(stream: BinaryIO) -> Any:
    """What the script has written through a handle that is still open counts as part of the file."""
    import h5py

    wanted = os.fstat(stream.fileno())
    # Any open object keeps its file open, also after the script has dropped the File.
    for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET):
        # Another thread, such as a data layer's, may have closed it since.
        with contextlib.suppress(ValueError, TypeError, RuntimeError, OSError):
            file = h5py.h5i.get_file_id(handle)
            on_disk = file.get_access_plist().get_driver() == h5py.h5fd.SEC2
            if on_disk and os.path.samestat(os.fstat(file.get_vfd_handle()), wanted):
                h5py.h5f.flush(file)
    return h5py.File(stream, "r")


def _refuse_outside_data(file: Any, path: FilePath, kind: str) -> None:
    """HDF5 can point into any file of this machine, whose bytes would then pass for weights."""
    import h5py

    links: list[tuple[bytes, int]] = []
    file.id.links.visit(lambda name, link: links.append((name, link.type)), info=True)
    for name, link_type in links:
        node = file[name] if link_type == h5py.h5l.TYPE_HARD else None
        stored_outside = isinstance(node, h5py.Dataset) and (node.external or node.is_virtual)
        if stored_outside or link_type == h5py.h5l.TYPE_EXTERNAL:
            entry = quoted(name.decode(errors="replace"))
            message = f"the HDF5 {kind} file {quoted(os.fspath(path))} takes {entry} from another file"
            raise Diagnostic("external-data", message, help="save it with all its data inside")


def write_message(path: FilePath, chunks: wire.Chunks) -> None:
    with replacing(path) as temporary, open(temporary, "wb") as file:
        file.writelines(chunks)
    if sum(map(len, chunks)) > _PROTOBUF_LIMIT:
        message = f"{quoted(os.fspath(path))} is over 2 GiB: caffec can read it, but Caffe cannot"
        warn(Diagnostic("too-large-for-caffe", message, help="use `snapshot_format: HDF5`"))


@contextlib.contextmanager
def writing_hdf5(path: FilePath) -> Iterator[Any]:
    import h5py

    # Built in memory, because the HDF5 library does not recover from a full disk.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        yield file
    with replacing(path) as temporary:
        temporary.write_bytes(image.getbuffer())
