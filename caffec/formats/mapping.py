"""A file mapped into memory, so that the weights in it are read only when needed, and cost no memory afterwards."""

import mmap
import os
import tempfile
import weakref
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from caffec import system
from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.layout import ALIGNMENT
from caffec.ir.types import Array

_CHUNK_BYTES = 256 << 10
_THREADS = 2


class MappedFile(mmap.mmap):
    """Arrays made from it keep it open."""

    _name: str
    _descriptor: int
    _stamp: tuple[int, int, int]
    # The start, the size and the CRC-32 of each array that has been given out.
    _arrays: list[tuple[int, int, int]]
    _address: int

    @classmethod
    def open(cls, descriptor: int, name: str) -> "MappedFile":
        file = cls(descriptor, 0, access=mmap.ACCESS_READ)
        file._name, file._descriptor, file._stamp = name, os.dup(descriptor), _stamp(descriptor)
        file._address = np.frombuffer(file, np.uint8).ctypes.data
        file._arrays = []
        weakref.finalize(file, os.close, file._descriptor)
        return file

    def array(self, start: int, size: int, checksum: int) -> Array:
        """So many bytes, which are to have this CRC-32. Ask `is_intact` before reading them."""
        self._arrays.append((start, size, checksum))
        return np.frombuffer(self, np.uint8, size, start)

    def is_intact(self) -> bool:
        """Whether all arrays that it has given out have their checksums."""

        def check(arrays: list[tuple[int, int, int]]) -> bool:
            return all(self._checksum(start, size) == crc for start, size, crc in arrays)

        by_size = sorted(self._arrays, key=lambda array: array[1])
        with ThreadPoolExecutor(_THREADS) as pool:
            return all(pool.map(check, (by_size[first::_THREADS] for first in range(_THREADS))))

    def check_unchanged(self) -> None:
        """Renaming or deleting the file does no harm, but copying another over it does.

        Times cannot tell the two apart, since a copy may keep them. They only tell when to look at the contents.
        """
        stamp = _stamp(self._descriptor)
        if stamp == self._stamp:
            return
        if stamp[0] != len(self) or not self.is_intact():
            message = f"{quoted(self._name)} was overwritten while its weights were in use"
            raise Diagnostic("changed-file", message, help="load it again; to replace a file in use, use `mv`")
        self._stamp = stamp

    def release(self, array: Array) -> None:
        """After reading the array, give back its pages. Reading it again fetches them again."""
        self.check_unchanged()
        start = array.ctypes.data - self._address
        if array.size:
            system.release_pages(self, start - start % mmap.PAGESIZE, array.nbytes + start % mmap.PAGESIZE)

    def _checksum(self, start: int, size: int) -> int:
        """It reads the file and not the mapping, where a file that has become shorter would end the process."""
        checksum = 0
        for offset in range(start, start + size, _CHUNK_BYTES):
            checksum = zlib.crc32(
                system.read_at(self._descriptor, min(_CHUNK_BYTES, start + size - offset), offset), checksum
            )
        return checksum


def spilled(arrays: Sequence[Array]) -> list[Array]:
    """Copies in a mapped temporary file. It has no name, so nothing can change it, and it goes when they do."""
    with tempfile.TemporaryFile() as file:
        starts = []
        for array in arrays:
            file.write(bytes(ALIGNMENT - file.tell() % ALIGNMENT))
            starts.append(file.tell())
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.flush()
        mapped = MappedFile.open(file.fileno(), "a temporary file")
    return [
        np.frombuffer(mapped, x.dtype, x.size, start).reshape(x.shape) for x, start in zip(arrays, starts, strict=True)
    ]


def mapped_file_of(array: object) -> MappedFile | None:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array if isinstance(array, MappedFile) else None


def _stamp(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
