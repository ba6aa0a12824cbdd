"""Loads batches ahead of their use, on one thread that lives only while it is wanted."""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from caffec.ir.types import Array

Batch = list[Array]

# Held across a fork, so that no thread starts in between.
_starting = threading.RLock()
_prefetchers: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


class Prefetcher:
    """The thread refers to its owner only while it loads, so it ends when the owner is dropped."""

    def __init__(self, depth: int, owner: type) -> None:
        self._depth = depth
        self._owner = owner
        self._executor: ThreadPoolExecutor | None = None
        self._ahead: deque[Future[Batch]] = deque()

    def next(self, load: Callable[[int], Batch], start: int, step: int) -> Batch:
        """`load(start)`. Unless `discard` comes first, the next call must be for `start + step`."""
        if not self._depth:
            return load(start)
        try:
            with _starting:
                executor = self._executor or self._start()
                while len(self._ahead) <= self._depth:
                    self._ahead.append(executor.submit(load, start + len(self._ahead) * step))
            return self._ahead.popleft().result()
        except BaseException:
            self.discard()
            raise

    def peek(self) -> Batch:
        """What `next` will give, if that has been loaded, and else nothing."""
        ready = self._ahead and self._ahead[0].done() and not self._ahead[0].exception()
        return self._ahead[0].result() if ready else []

    def discard(self) -> None:
        """Forget what was loaded ahead, and end the thread."""
        while self._ahead:
            self._ahead.pop().cancel()
        self.pause()

    def pause(self) -> None:
        """Finish the batches that were asked for, and end the thread."""
        with _starting:
            if self._executor:
                self._executor.shutdown()
                self._executor = None

    def _start(self) -> ThreadPoolExecutor:
        _pause_around_forks(self._owner)
        _prefetchers.add(self)
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="caffec-prefetch")
        return self._executor


def _pause_all() -> None:
    _starting.acquire()
    for prefetcher in list(_prefetchers):
        prefetcher.pause()


@functools.cache
def _pause_around_forks(owner: type) -> None:
    """A child gets no threads, so it must not inherit a half-read batch or a lock that one of them holds.

    The newest hook runs first. Each kind of source registers after its libraries have, because h5py's own
    hook takes a lock that our thread needs in order to finish.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_pause_all, after_in_parent=_starting.release, after_in_child=_starting.release)
