"""Worker threads. They are Python threads that spend their time in generated code, and sleep when idle."""

import atexit
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable

from caffec.backends.cpu.memory import HostMemory
from caffec.backends.cpu.native import scheduler
from caffec.backends.cpu.native.codegen import jit
from caffec.backends.cpu.native.host import host_target


def run_job(job: int, threads: int) -> None:
    """`job` is the address of a `scheduler.Job`."""
    _pool(threads).run(job)


class _Pool:
    def __init__(self, threads: int) -> None:
        self._mailbox = HostMemory(8 * scheduler.MAILBOX_WORDS)
        self._in_use = threading.Lock()
        self._closed = False
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        self._workers = [
            threading.Thread(
                target=self._serve, args=(_entry(scheduler.serve), index + 1), name="caffec worker", daemon=True
            )
            for index in range(threads - 1)
        ]
        for worker in self._workers:
            worker.start()

    def run(self, job: int) -> None:
        lead = _entry(scheduler.lead)
        if self._in_use.locked() or not self._workers:
            # Another Python thread has the workers. Running alone gives the same result.
            lead(0, job, _yield_function())
            return
        with self._in_use:
            for alarm in self._alarms:
                alarm.set()
            lead(self._mailbox.address, job, _yield_function())

    def close(self) -> None:
        self._closed = True
        for alarm, worker in zip(self._alarms, self._workers, strict=True):
            alarm.set()
            worker.join()

    def _serve(self, serve: Callable[[int, int, int], None], thread: int) -> None:
        alarm = self._alarms[thread - 1]
        while not self._closed:
            alarm.wait()
            alarm.clear()
            serve(self._mailbox.address, thread, _yield_function())


_pools: dict[int, _Pool] = {}


def _pool(threads: int) -> _Pool:
    if threads not in _pools:
        pool = _Pool(threads)
        if _pools.setdefault(threads, pool) is not pool:
            pool.close()
    return _pools[threads]


@atexit.register
def _close_pools() -> None:
    """No worker may be in generated code while the interpreter frees it."""
    while _pools:
        _pools.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pools.clear)


@functools.cache
def _entry(generator: Callable[..., None]) -> Callable[[int, int, int], None]:
    """ctypes releases the GIL for the length of the call."""
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    return prototype(jit.address_of(jit.Code(generator, (), host_target(), "float32")))


@functools.cache
def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
