"""Worker threads. They are Python threads that never return from generated code, where they also sleep.

Every lock is taken and given back in generated code, so a Python exception can never leave one taken.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from caffec import system
from caffec.backends.cpu.memory import HostMemory
from caffec.backends.cpu.native import scheduler
from caffec.backends.cpu.native.codegen import jit
from caffec.backends.cpu.native.host import host_target
from caffec.backends.cpu.native.schedule import Schedule
from caffec.ir.graph import Storage

# A job on less data than this is over before a worker has woken up.
_MIN_SHARED_BYTES = 128 << 10


def useful_threads(schedule: Schedule, threads: int) -> int:
    """All of them, or 1 if the schedule is too small to gain by more."""
    size = sum(buffer.size for buffer in schedule.buffers if isinstance(buffer, Storage))
    return threads if size >= _MIN_SHARED_BYTES and any(len(each.tasks) > 1 for each in schedule.launches) else 1


def run_job(job: int, threads: int) -> None:
    """`job` is the address of a `scheduler.Job`."""
    pool = _pools.get(threads) or _open_pool(threads)
    pool.lead(pool.mailbox, job, pool.give_way)


class _Pool:
    """It lasts as long as the process: its workers keep it alive, even while the interpreter shuts down."""

    def __init__(self, threads: int) -> None:
        self.lead, self._serve = _entry(scheduler.lead), _entry(scheduler.serve)
        self.give_way = _address(system.native_yield())
        # Python's own locks work on every system, and need no GIL.
        semaphores = [_taken_lock() for _ in range(threads)]
        wait, post = _address(ctypes.pythonapi.PyThread_acquire_lock), _address(ctypes.pythonapi.PyThread_release_lock)
        words = np.array(scheduler.mailbox_words(wait, post, semaphores), np.int64)
        self._memory = HostMemory(words.nbytes)
        self._memory.write(0, words)
        self.mailbox = self._memory.address

    def work(self, thread: int) -> None:
        self._serve(self.mailbox, thread, self.give_way)


_pools: dict[int, _Pool] = {}

# A child has none of its parent's threads.
system.at_fork(after_in_child=_pools.clear)


def _open_pool(threads: int) -> _Pool:
    pool = _Pool(threads)
    try:
        # If another thread has just opened one too, this pool runs a single job with no workers.
        if _pools.setdefault(threads, pool) is pool:
            for thread in range(1, threads):
                threading.Thread(target=pool.work, args=(thread,), name="caffec worker", daemon=True).start()
    except BaseException:
        # It would be short of workers for good.
        _pools.pop(threads, None)
        raise
    return pool


def _entry(generator: Callable[..., None]) -> Callable[[int, int, int], None]:
    """ctypes releases the GIL for the length of the call."""
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    return prototype(jit.address_of(jit.Code(generator, (), host_target(), "float32")))


def _taken_lock() -> int:
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
    return lock


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
