"""Loads a data layer's batches ahead of their use, in order, sharing the work within each batch among threads."""

import atexit
import functools
import itertools
import os
import queue
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

import numpy as np

from caffec import system
from caffec.backends.cpu.cores import default_threads
from caffec.ir.net import TRAIN, Layer
from caffec.ir.types import Array, Shape
from caffec.layers.host import HostContext
from caffec.runtime.data.draws import Seeds

T = TypeVar("T")
U = TypeVar("U")
Batch = list[Array]

# On shorter tasks, threads lose more to the interpreter's lock than they gain.
_MIN_TASK_SECONDS = 1e-4
# The cycle collector may drop a layer while its thread holds a lock that the loader's thread is waiting for.
_MAX_STOP_SECONDS = 1.0


class Workers:
    """The threads that share a batch. The extra ones exist only while they have work."""

    def __init__(self) -> None:
        self.count = 1
        self.cancelled = False

    def check_cancelled(self) -> None:
        if self.cancelled:
            raise CancelledError

    def map(self, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """The results in order. If calls fail, this raises what the earliest item raised."""
        results: list[Any] = [None] * len(items)
        errors: dict[int, BaseException] = {}
        pending = iter(range(len(items)))

        def work(limit: int | None = None) -> None:
            for index in itertools.islice(pending, limit):
                try:
                    self.check_cancelled()
                    results[index] = function(items[index])
                except BaseException as error:
                    errors[index] = error
                if errors:
                    return

        began = time.thread_time()
        work(1)
        worthwhile = time.thread_time() - began >= _MIN_TASK_SECONDS and not errors
        extra = min(self.count, len(items) - 1) - 1 if worthwhile else 0
        threads = [threading.Thread(target=work, name="caffec-worker", daemon=True) for _ in range(extra)]
        for thread in threads:
            thread.start()
        if not errors:
            work()
        for thread in threads:
            thread.join()
        try:
            if errors:
                raise errors[min(errors)]
        finally:
            # An error's traceback leads back here, and that cycle would keep the files open.
            errors.clear()
        return results


class BatchReader(ABC):
    """A data set as an endless stream. Records are numbered from 0, and numbers and seeds alone decide a batch."""

    # The field of the layer that holds `source` and `batch_size`.
    block: ClassVar[str]

    def __init__(self, layer: Layer, context: HostContext) -> None:
        self.layer = layer
        self.dtype = np.dtype(context.dtype)
        self.param = getattr(layer.message, self.block)
        self.batch_size = int(self.param.batch_size)
        self._rank, self._ranks = (context.rank, context.ranks) if layer.phase == TRAIN else (0, 1)
        # How many records all ranks together take in one forward.
        self.step = self.batch_size * self._ranks
        # Files are opened as they are needed, perhaps after a script has moved to another folder.
        self.folder = os.getcwd()
        # Held by whoever uses the reader, since a cancelled thread may still be leaving it.
        self.lock = threading.RLock()

    @abstractmethod
    def open(self, seeds: Seeds) -> list[Shape]:
        """Check the source, and give the shape of one record's part of each top."""

    @abstractmethod
    def load(self, numbers: Array, seeds: Seeds, workers: Workers) -> Batch:
        """The tops for the records with these rising numbers. Calls never overlap."""

    def top_shapes(self, shapes: list[Shape]) -> list[Shape]:
        """Those of a batch, from what `open` gave."""
        return [(self.batch_size, *shape) for shape in shapes]

    def numbers(self, start: int) -> Array:
        """This rank's records in the step that begins at `start`."""
        return np.arange(start + self._rank, start + self.step, self._ranks)

    def next_start(self, numbers: Array) -> int:
        """Where the step after that of these records begins."""
        return int(numbers[0]) - self._rank + self.step

    def can_prefetch(self, start: int) -> bool:
        """Whether the step that begins at `start` may be loaded before it is asked for."""
        return True

    def epoch_start(self, number: int, seeds: Seeds) -> int:
        """The first record of the epoch that holds this one. Only a reader that shuffles has epochs."""
        return number


class _Prefetcher:
    """A thread that loads consecutive batches.

    Ctrl-C can land anywhere in the thread that takes them, so the two meet only at simple queues, which it cannot
    leave half updated.
    """

    def __init__(self, reader: BatchReader, start: int, seeds: Seeds, depth: int) -> None:
        self.workers = Workers()
        self.ready: deque[Batch | BaseException] = deque()
        self._requests: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._loaded: queue.SimpleQueue[None] = queue.SimpleQueue()
        arguments = (reader, start, seeds, depth)
        self.thread = threading.Thread(target=self._run, args=arguments, name="caffec-prefetch", daemon=True)

    def _run(self, reader: BatchReader, first: int, seeds: Seeds, depth: int) -> None:
        requested = 0
        try:
            for index, start in enumerate(itertools.count(first, reader.step)):
                while index >= requested + (depth if reader.can_prefetch(start) else 0):
                    self.workers.check_cancelled()
                    self._requests.get()
                    requested += 1
                with reader.lock:
                    self.workers.check_cancelled()
                    self.ready.append(reader.load(reader.numbers(start), seeds, self.workers))
                self._loaded.put(None)
        except BaseException as error:
            # It waits behind the good batches. Its traceback leads back here, so it must not outlast the thread.
            self.ready.append(error)
            self._loaded.put(None)
        while not self.workers.cancelled:
            self._requests.get()
        self.ready.clear()

    def take(self) -> Batch:
        if not self.ready:
            self.workers.count = min(2 * self.workers.count, _max_workers())
        self._requests.put(None)
        self._loaded.get()
        self.workers.check_cancelled()
        result = self.ready.popleft()
        try:
            if isinstance(result, BaseException):
                raise result
            return result
        finally:
            del result

    def cancel(self) -> None:
        self.workers.cancelled = True
        self._requests.put(None)


class Loader:
    """Gives any batch of a reader, and is fast when they are taken in order. It holds no reference to its layer."""

    def __init__(self, reader: BatchReader, seeds: Seeds, depth: int) -> None:
        """This opens the reader."""
        self.reader = reader
        self._depth = depth
        self._prefetcher: _Prefetcher | None = None
        # The batch that the prefetcher gives next, and the process that its thread is in.
        self._next: tuple[int, Seeds, int] | None = None
        with _opening:
            self.shapes = reader.open(seeds)
            _loaders[id(self)] = self
        _register_hooks(type(reader))

    def take(self, start: int, seeds: Seeds) -> Batch:
        """After an error or an interrupt, any batch can be taken again."""
        if self._depth and not _exiting.is_set():
            # The process's exit cancels what a daemon thread is waiting for.
            with suppress(CancelledError):
                return self._take_prefetched(start, seeds)
        with self.reader.lock:
            return self.reader.load(self.reader.numbers(start), seeds, Workers())

    def _take_prefetched(self, start: int, seeds: Seeds) -> Batch:
        expected, self._next = self._next, None
        try:
            prefetcher = self._prefetcher
            if not prefetcher or expected != (start, seeds, os.getpid()):
                self.stop()
                prefetcher = self._prefetcher = _Prefetcher(self.reader, start, seeds, self._depth)
                prefetcher.thread.start()
            batch = prefetcher.take()
        except BaseException:
            self.stop()
            raise
        self._next = (start + self.reader.step, seeds, os.getpid())
        return batch

    def peek(self, start: int, seeds: Seeds) -> Batch:
        """What `take` will give, if that has been loaded, and else nothing."""
        if self._prefetcher and self._prefetcher.ready and self._next == (start, seeds, os.getpid()):
            result = self._prefetcher.ready[0]
            return [] if isinstance(result, BaseException) else result
        return []

    def stop(self) -> None:
        """Forget what was loaded ahead, and end the threads."""
        self._next = None
        if prefetcher := self._prefetcher:
            prefetcher.cancel()
            thread = prefetcher.thread
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(_MAX_STOP_SECONDS)
            self._prefetcher = None


_max_workers = functools.cache(default_threads)
_loaders: "weakref.WeakValueDictionary[int, Loader]" = weakref.WeakValueDictionary()
# Held while a reader is opened, across a fork, and from the process's exit on.
_opening = threading.RLock()
_exiting = threading.Event()
# The readers that are locked for a fork.
_locked: list[BatchReader] = []


def _live_loaders() -> list[Loader]:
    return [loader for reference in _loaders.valuerefs() if (loader := reference())]


def _lock_readers() -> None:
    """A child gets no threads, so it must not inherit a half-read batch or a lock that one of them holds."""
    _opening.acquire()
    for loader in _live_loaders():
        loader.reader.lock.acquire()
        _locked.append(loader.reader)


def _unlock_readers() -> None:
    while _locked:
        _locked.pop().lock.release()
    _opening.release()


def _keep_other_threads_out() -> None:
    """Python ends daemon threads where they stand, which inside a C++ library aborts the process."""
    _exiting.set()
    _opening.acquire()
    for loader in _live_loaders():
        loader.stop()
        loader.reader.lock.acquire()


@functools.cache
def _register_hooks(kind: type) -> None:
    """The newest hook runs first, so each kind of reader registers after its libraries have.

    h5py's own hook for forks takes a lock that our thread needs in order to finish.
    """
    system.at_fork(before=_lock_readers, after_in_parent=_unlock_readers, after_in_child=_unlock_readers)
    atexit.register(_keep_other_threads_out)
