"""A file mapped into memory, so that the weights in it are read only when needed, and cost no memory afterwards."""

import mmap
import os
import weakref

import numpy as np

from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.types import Array


class MappedFile(mmap.mmap):
    """Arrays made from it keep it open."""

    _name: str
    _descriptor: int
    _stamp: tuple[int, int]
    _address: int

    @classmethod
    def open(cls, descriptor: int, name: str) -> "MappedFile":
        file = cls(descriptor, 0, access=mmap.ACCESS_READ)
        file._name, file._descriptor, file._stamp = name, os.dup(descriptor), _stamp(descriptor)
        file._address = np.frombuffer(file, np.uint8).ctypes.data
        weakref.finalize(file, os.close, file._descriptor)
        return file

    def check_unchanged(self) -> None:
        """Renaming or deleting the file does no harm, but copying another over it does."""
        if _stamp(self._descriptor) != self._stamp:
            message = f"{quoted(self._name)} was overwritten while its weights were in use"
            raise Diagnostic("changed-file", message, help="load it again; to replace a file in use, use `mv`")

    def release(self, array: Array) -> None:
        """Give back the pages that hold the array. Reading it again fetches them again."""
        start = array.ctypes.data - self._address
        if array.size and hasattr(mmap, "MADV_DONTNEED"):
            self.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, array.nbytes + start % mmap.PAGESIZE)


def mapped_file_of(array: object) -> MappedFile | None:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array if isinstance(array, MappedFile) else None


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
