"""Windows. `posix` says what each name means."""

import sys

assert sys.platform == "win32"

import contextlib
import ctypes
import errno
import mmap
import msvcrt
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from ctypes import wintypes
from pathlib import Path
from typing import Any, BinaryIO, cast

# Ctrl-Break.
HANGUP = signal.SIGBREAK
USER_VARIABLE = "USERNAME"
HAS_SHELL = False
# Redirected output would be in the locale's code page, with CRLF.
STREAM_SETTINGS: dict[str, Any] = {"encoding": "utf-8", "newline": "\n"}

_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION = 5, 32, 33
_FAIL_IMMEDIATELY, _EXCLUSIVE_LOCK = 1, 2
# The low and the high half of a length. An unlock must name the same range as HDF5's lock did.
_WHOLE_FILE = (wintypes.DWORD(0xFFFFFFFF),) * 2
# An OVERLAPPED, which as zeros means the start of the file.
_Start = ctypes.c_uint64 * 4

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
# Threads share a descriptor's position.
_seeking = threading.Lock()


class _MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("size", wintypes.DWORD),
        ("load", wintypes.DWORD),
        ("installed", ctypes.c_uint64),
        ("others", ctypes.c_uint64 * 6),
    )


def at_fork(**hooks: Callable[[], object]) -> None:
    """No process forks."""


def yield_core() -> None:
    _kernel32.SwitchToThread()


def native_yield() -> Any:
    return _kernel32.SwitchToThread


def allowed_cores() -> set[int]:
    return set(range(os.cpu_count() or 1))


def memory_bytes() -> int:
    status = _MemoryStatus(size=ctypes.sizeof(_MemoryStatus))
    _check(_kernel32.GlobalMemoryStatusEx(ctypes.byref(status)))
    return int(status.installed)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


def write_at(descriptor: int, data: bytes | bytearray, offset: int) -> int:
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data)


def sync(path: Path) -> None:
    """Only a file that is open for writing can be flushed, so a folder cannot."""
    with open(path, "r+b") as file:
        os.fsync(file)


def try_lock(descriptor: int, exclusive: bool) -> None:
    flags = _FAIL_IMMEDIATELY | _EXCLUSIVE_LOCK * exclusive
    succeeded = _kernel32.LockFileEx(_handle(descriptor), flags, 0, *_WHOLE_FILE, _Start())
    if not succeeded and ctypes.get_last_error() == _LOCK_VIOLATION:
        raise BlockingIOError(errno.EAGAIN, "the file is locked")
    _check(succeeded)


def unlock(descriptor: int) -> None:
    _check(_kernel32.UnlockFileEx(_handle(descriptor), 0, *_WHOLE_FILE, _Start()))


@contextlib.contextmanager
def mappable(file: BinaryIO) -> Iterator[BinaryIO]:
    """A mapped file keeps its name, so this is a copy. It is deleted when its last descriptor is closed."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        yield cast(BinaryIO, copy)


def release_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    """Windows takes them back when it needs them."""


def is_in_use(error: OSError) -> bool:
    return error.winerror in (_ACCESS_DENIED, _SHARING_VIOLATION)


def _handle(descriptor: int) -> wintypes.HANDLE:
    return wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))


def _check(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
