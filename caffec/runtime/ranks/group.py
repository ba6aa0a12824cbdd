"""The ranks of a run, as one of them sees the rest."""

import atexit
import contextlib
import functools
import logging
import operator
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn, TypeVar

from caffec.diagnostics import Diagnostic, InternalError
from caffec.ir.types import Array
from caffec.log import logger

T = TypeVar("T")

# Most mistakes fail on every rank. In this time rank 0 reports its own and ends the rest, so the user reads one.
GRACE_SECONDS = 1.0
# The bit that a rank sets, in place of the flags that the others expect, when it has failed.
_FAILED = 1


class FailedElsewhere(Exception):
    """Another rank has failed. It will report that, and end all ranks."""


class Group:
    """A process on its own, unless subclassed. All ranks must make the same calls in the same order."""

    rank = 0
    size = 1
    # Set once a rank is dead or out of reach. From then on, every call that needs the others raises it.
    lost: Diagnostic | None = None
    # Held while a snapshot is written, which the loss of a rank must not cut short.
    saving: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    @property
    def leads(self) -> bool:
        """Whether this is the rank that logs, tests, and reads and writes snapshots."""
        return self.rank == 0

    def broadcast(self, thing: T) -> T:
        """What rank 0 gave."""
        self.meet()
        return self._broadcast(thing)

    def gather(self, thing: T) -> list[T]:
        """What each rank gave, for every rank."""
        self.meet()
        return self._gather(thing)

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether it is set on any rank."""
        bits = self._union(sum(flag << place for place, flag in enumerate(flags, 1)))
        if bits & _FAILED:
            raise FailedElsewhere
        return [bool(bits >> place & 1) for place in range(1, len(flags) + 1)]

    def meet(self) -> None:
        self.any([])

    def announce_failure(self) -> None:
        """Stands in for whichever of the calls above the others make next, and makes that raise `FailedElsewhere`."""
        self._union(_FAILED)

    def check_contact(self) -> None:
        if self.lost:
            raise self.lost

    def add_up(self, numbers: Array, total: Array) -> None:
        raise InternalError("only MPI sums host memory between ranks")

    def watch(self, timeout: int) -> None:
        """From now on, a rank whose machine does not answer for this many seconds is `lost`."""

    def leave(self) -> None:
        """The run has ended well."""
        self.meet()

    def abort(self) -> NoReturn:
        """End every rank at once. No destructor may run: it could wait for a rank that will never come."""
        os._exit(1)

    def _broadcast(self, thing: T) -> T:
        return thing

    def _gather(self, thing: T) -> list[T]:
        return [thing]

    def _union(self, bits: int) -> int:
        return functools.reduce(operator.or_, self._gather(bits))


_current = Group()


def current_group() -> Group:
    """The group that this process trains in, for Python layers that deal out their own data."""
    return _current


@contextlib.contextmanager
def taking_part(group: Group) -> Iterator[None]:
    """Only rank 0 logs. An exception is reported as usual, and then ends all ranks as this process exits."""
    global _current
    _current = group
    if group.size == 1:
        yield
        return
    if not group.leads:
        logger.setLevel(max(logger.level, logging.ERROR))
    try:
        yield
        group.leave()
    except BaseException as error:
        atexit.register(group.abort)
        if isinstance(error, FailedElsewhere) or (group.lost and not group.leads):
            # Ending now would make the launcher kill a rank that has yet to report, or to write its snapshot.
            threading.Event().wait()
        if not group.leads:
            note = f"on rank {group.rank} of {group.size}"
            if isinstance(error, Diagnostic):
                error.notes = (*error.notes, note)
            else:
                error.add_note(note)
            time.sleep(GRACE_SECONDS)
        raise
