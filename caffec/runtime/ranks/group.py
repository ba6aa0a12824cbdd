"""The ranks of a run, as one of them sees the rest."""

import atexit
import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn, TypeVar

from caffec.diagnostics import Diagnostic, InternalError
from caffec.ir.types import Array
from caffec.log import logger

T = TypeVar("T")

# Most mistakes fail on every rank. In this time rank 0 reports its own and ends the rest, so the user reads one.
_GRACE_SECONDS = 1.0


class Group:
    """A process on its own, unless subclassed. All ranks must make the same calls in the same order."""

    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        """Whether this is the rank that logs, tests, and reads and writes snapshots."""
        return self.rank == 0

    def broadcast(self, thing: T) -> T:
        """What rank 0 gave."""
        return thing

    def gather(self, thing: T) -> list[T]:
        """What each rank gave, for every rank."""
        return [thing]

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether it is set on any rank."""
        return [any(column) for column in zip(*self.gather(flags), strict=True)]

    def meet(self) -> None:
        self.any([False])

    def add_up(self, numbers: Array, total: Array) -> None:
        raise InternalError("only MPI sums host memory between ranks")

    def abort(self) -> NoReturn:
        """End every rank at once. No destructor may run: it could wait for a rank that will never come."""
        os._exit(1)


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
        group.meet()
    except BaseException as error:
        atexit.register(group.abort)
        if not group.leads:
            note = f"on rank {group.rank} of {group.size}"
            if isinstance(error, Diagnostic):
                error.notes = (*error.notes, note)
            else:
                error.add_note(note)
            time.sleep(_GRACE_SECONDS)
        raise
