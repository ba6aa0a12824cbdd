"""Ranks that an MPI launcher started."""

import os
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from caffec.diagnostics import Diagnostic
from caffec.ir.types import Array
from caffec.runtime.ranks.group import Group, T
from caffec.runtime.ranks.launcher import launch

_EAGER_SECONDS = 0.005
_NAP_SECONDS = 0.0001
_FORWARDING_SECONDS = 0.2


def launched_group() -> Group:
    """The ranks that the launcher started, or this process alone if there is no launcher."""
    launched = launch()
    if launched.size == 1:
        return Group()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        message = "this is one of several MPI ranks, but mpi4py cannot be loaded"
        reason = str(error).partition("\n")[0]
        raise Diagnostic("no-mpi", message, notes=[reason], help="run `pip install 'caffec[mpi]'`") from None
    group = MpiGroup(MPI)
    if group.rank != launched.rank or launched.size not in (None, group.size):
        message = "the launcher belongs to another MPI than mpi4py uses, so the ranks cannot find each other"
        advice = "use the mpiexec beside caffec, or `pip uninstall mpich` to make mpi4py use the system's MPI"
        raise Diagnostic("other-mpi", message, help=advice)
    return group


class MpiGroup(Group):
    """Any thread may call it, but only one at a time."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._world = mpi.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        self._received = np.empty(0, np.uint8)

    def broadcast(self, thing: T) -> T:
        self.meet()
        result: T = self._world.bcast(thing if self.leads else None)
        return result

    def gather(self, thing: T) -> list[T]:
        self.meet()
        return list(self._world.allgather(thing))

    def any(self, flags: Sequence[bool]) -> list[bool]:
        bits = np.array(flags, np.uint8)
        _finish(self._world.Iallreduce(self._mpi.IN_PLACE, bits, self._mpi.BOR))
        return [bool(bit) for bit in bits]

    def add_up(self, numbers: Array, total: Array) -> None:
        """Each rank sums one stretch, in rank order, and hands it round.

        MPI's own Allreduce moves as many bytes, but promises neither an order nor equal bits on all ranks.
        """
        bounds = [len(numbers) * rank // self.size for rank in range(self.size + 1)]
        stretches = (np.diff(bounds).tolist(), bounds[:-1])
        mine = total[bounds[self.rank] : bounds[self.rank + 1]]
        if self._received.size < self.size * mine.nbytes:
            self._received = np.empty(self.size * mine.nbytes, np.uint8)
        terms: Array = np.ndarray((self.size, mine.size), mine.dtype, self._received)
        _finish(self._world.Ialltoallv([numbers, stretches], [terms, mine.size]))
        with np.errstate(all="ignore"):
            np.add(terms[0], terms[1], out=mine)
            for term in terms[2:]:
                mine += term
        _finish(self._world.Iallgatherv(self._mpi.IN_PLACE, [total, stretches]))

    def abort(self) -> NoReturn:
        try:
            sys.stderr.flush()
            # The launcher drops what it has not yet passed on.
            time.sleep(_FORWARDING_SECONDS)
        finally:
            self._world.Abort(1)
        super().abort()


def _finish(request: Any) -> None:
    """MPI's own wait spins, on a core that the backward pass or the awaited rank may need."""
    start = time.perf_counter()
    while not request.Test():
        if time.perf_counter() - start < _EAGER_SECONDS:
            os.sched_yield()
        else:
            time.sleep(_NAP_SECONDS)
