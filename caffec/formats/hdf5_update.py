"""Changing an HDF5 file in place, all or nothing.

The HDF5 library does not recover from a failed write: it leaves the file damaged, and can crash. So it writes to
memory, and its changes reach the file only once there is room for them.
"""

from __future__ import annotations

import contextlib
import io
import os
import shutil
from collections.abc import Iterator
from typing import Any

from caffec import system
from caffec.diagnostics import Diagnostic, quoted
from caffec.formats.atomic import FilePath, check_replaceable, replacing, writing
from caffec.formats.stopping import deferring_signals

_PAGE_BYTES = 16 << 10


@contextlib.contextmanager
def updating_hdf5(path: FilePath) -> Iterator[Any]:
    """Yield the open h5py file. The cost is that of the changes, unless a reader has the file open."""
    check_replaceable(path)
    with writing(path), open(path, "r+b", buffering=0) as original, contextlib.ExitStack() as stack:
        # These are the locks that HDF5 takes: a shared one to read, and an exclusive one to write.
        if _lock(original, stack, exclusive=True):
            file = original
        elif _lock(original, stack, exclusive=False):
            # The reader has cached parts of the file, so it keeps the one that it opened, and a copy takes the name.
            copy = stack.enter_context(replacing(path))
            shutil.copyfile(path, copy)
            file = stack.enter_context(open(copy, "r+b", buffering=0))
        else:
            message = f"cannot write {quoted(os.fspath(path))}: it is open for writing elsewhere"
            raise Diagnostic("cannot-write", message, help='close it there, or open it with mode "r"')
        yield stack.enter_context(_through_overlay(file.fileno()))


def _lock(file: io.FileIO, stack: contextlib.ExitStack, exclusive: bool) -> bool:
    """Gives whether nobody holds a lock in the way, which is so on a file system without locks."""
    try:
        system.try_lock(file.fileno(), exclusive)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    # Closing would not release it if another thread has forked meanwhile.
    stack.callback(system.unlock, file.fileno())
    return True


@contextlib.contextmanager
def _through_overlay(descriptor: int) -> Iterator[Any]:
    import h5py

    overlay = _Overlay(descriptor)
    # To HDF5, a KeyboardInterrupt inside the overlay's methods would be a failed write.
    with deferring_signals():
        with h5py.File(overlay, "r+") as file:
            yield file
        overlay.commit()


class _Overlay(io.RawIOBase):
    """A view of a file that keeps the pages written to it in memory until `commit`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._size = self._stored_size = os.fstat(descriptor).st_size
        self._position = 0
        self._dirty: dict[int, bytearray] = {}

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        for start, within, piece in self._advance(view):
            piece[:] = self._page(start)[within]
        return len(view)

    def write(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        for start, within, piece in self._advance(view):
            self._dirty[start] = self._page(start)
            self._dirty[start][within] = piece
        self._size = max(self._size, self._position)
        return len(view)

    def _advance(self, view: memoryview) -> Iterator[tuple[int, slice, memoryview]]:
        """Move past `view`. For each page on the way: where it starts, the part passed, and that part of `view`."""
        while view:
            offset = self._position % _PAGE_BYTES
            piece, view = view[: _PAGE_BYTES - offset], view[_PAGE_BYTES - offset :]
            yield self._position - offset, slice(offset, offset + len(piece)), piece
            self._position += len(piece)

    def _page(self, start: int) -> bytearray:
        return self._dirty.get(start) or bytearray(self._stored(start).ljust(_PAGE_BYTES, b"\0"))

    def _stored(self, start: int) -> bytes:
        return system.read_at(self._descriptor, _PAGE_BYTES, start) if start < self._stored_size else b""

    def commit(self) -> None:
        """The file grows first, without holes, since that is what a full disk refuses."""
        stored = self._stored_size
        changed = {start: self._stored(start) for start in self._dirty if start < stored}
        with contextlib.ExitStack() as undo:
            undo.callback(os.ftruncate, self._descriptor, stored)
            for start in range(stored - stored % _PAGE_BYTES, self._size, _PAGE_BYTES):
                skipped = max(0, stored - start)
                self._store(start + skipped, self._page(start)[skipped : self._size - start])
            # From the end, so that the data is there before the headers that point to it.
            for start, before in sorted(changed.items(), reverse=True):
                undo.callback(self._store, start, before)
                self._store(start, self._dirty[start][: len(before)])
            undo.pop_all()
        os.ftruncate(self._descriptor, self._size)

    def _store(self, start: int, data: bytes | bytearray) -> None:
        done = 0
        while done < len(data):
            done += system.write_at(self._descriptor, data[done:], start + done)
