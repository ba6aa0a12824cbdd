"""Linux and macOS."""

import sys

assert sys.platform != "win32"

import contextlib
import ctypes
import fcntl
import mmap
import os
import resource
import signal
from pathlib import Path
from typing import Any, BinaryIO

# The signal that Caffe's `-sighup_effect` is about.
HANGUP = signal.SIGHUP
# Where glog finds the user's name.
USER_VARIABLE = "USER"
# Whether a file that starts with `#!/bin/sh` is a program.
HAS_SHELL = True
# How a command's standard output and error are to differ from Python's defaults.
STREAM_SETTINGS: dict[str, Any] = {}

at_fork = os.register_at_fork
yield_core = os.sched_yield
read_at = os.pread
write_at = os.pwrite


def native_yield() -> Any:
    """The C function behind `yield_core`, for generated code to call."""
    return ctypes.CDLL(None).sched_yield


def allowed_cores() -> set[int]:
    if sys.platform == "darwin":
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(0)


def memory_bytes() -> int:
    """The machine's memory, cut down to the limit of `ulimit -v`."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return installed if limit == resource.RLIM_INFINITY else min(installed, limit)


def sync(path: Path) -> None:
    """Wait until a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, exclusive: bool) -> None:
    """Take the lock that the HDF5 library takes on a file. It raises BlockingIOError if another is in the way."""
    fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def mappable(file: BinaryIO) -> contextlib.AbstractContextManager[BinaryIO]:
    """A file with the same bytes, which can stay mapped while the first is renamed, replaced or deleted."""
    return contextlib.nullcontext(file)


def release_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    """They no longer count as this process's memory, until they are read again."""
    mapping.madvise(mmap.MADV_DONTNEED, start, size)


def is_in_use(error: OSError) -> bool:
    """Whether the reason may be that a program has the file open."""
    return False
