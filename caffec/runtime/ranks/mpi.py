"""Ranks that an MPI launcher started."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from caffec import system
from caffec.diagnostics import Diagnostic
from caffec.fatal import report_fatal
from caffec.formats.stopping import remove_partials
from caffec.ir.types import Array
from caffec.runtime.ranks.group import GRACE_SECONDS, Group, T
from caffec.runtime.ranks.keepalive import Keepalive
from caffec.runtime.ranks.launcher import launch

_EAGER_SECONDS = 0.005
_NAP_SECONDS = 0.0001
_FORWARDING_SECONDS = 0.2
_MAX_ABORT_SECONDS = 1.0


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
        self.saving = threading.Lock()
        self._received = np.empty(0, np.uint8)
        self._keepalive: Keepalive | None = None
        self._timeout = 0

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
        self._complete(self._world.Ialltoallv, [numbers, stretches], [terms, mine.size])
        with np.errstate(all="ignore"):
            np.add(terms[0], terms[1], out=mine)
            for term in terms[2:]:
                mine += term
        self._complete(self._world.Iallgatherv, self._mpi.IN_PLACE, [total, stretches])

    def watch(self, timeout: int) -> None:
        self._timeout = timeout
        self._keepalive = Keepalive(self, timeout, lambda rank, why: self._lose(f"rank {rank}", why), self.abort)

    def leave(self) -> None:
        super().leave()
        if self._keepalive:
            self._keepalive.leave(aborting=False)

    def abort(self) -> NoReturn:
        try:
            # MPI's abort waits for the launcher, which may be out of reach. This timer needs no lock of Python's.
            faulthandler.dump_traceback_later(_MAX_ABORT_SECONDS, exit=True, file=os.open(os.devnull, os.O_WRONLY))
            remove_partials()
            sys.stderr.flush()
            # The launcher drops what it has not yet passed on.
            time.sleep(_FORWARDING_SECONDS)
            if self._keepalive:
                self._keepalive.leave(aborting=True)
        finally:
            self._world.Abort(1)
        super().abort()

    def _broadcast(self, thing: T) -> T:
        result: T = self._world.bcast(thing if self.leads else None)
        return result

    def _gather(self, thing: T) -> list[T]:
        return list(self._world.allgather(thing))

    def _union(self, bits: int) -> int:
        word = np.array([bits], np.uint64)
        self._complete(self._world.Iallreduce, self._mpi.IN_PLACE, word, self._mpi.BOR)
        return int(word[0])

    def _complete(self, begin: Callable[..., Any], *arguments: object) -> None:
        """MPI's own wait spins, on a core that the backward pass or the awaited rank may need, and never gives up."""
        self.check_contact()
        start = time.perf_counter()
        try:
            request = begin(*arguments)
            while not (self.lost or request.Test()):
                if time.perf_counter() - start < _EAGER_SECONDS:
                    system.yield_core()
                else:
                    time.sleep(_NAP_SECONDS)
        except self._mpi.Exception as error:
            self._lose("another rank", "MPI says: " + str(error).strip().rpartition("\n")[2])
        self.check_contact()

    def _lose(self, whom: str, reason: str) -> None:
        if self.lost is None:
            message = f"rank {self.rank} of {self.size} has lost contact with {whom}: {reason}"
            self.lost = Diagnostic("rank-lost", message, help="check that machine and the network, and then resume")
            threading.Thread(target=self._end_soon, args=(self.lost,), name="caffec ending", daemon=True).start()

    def _end_soon(self, problem: Diagnostic) -> None:
        """Rank 0 has this long to begin a snapshot. It may never: a GPU waits for a lost rank for ever."""
        time.sleep(self._timeout / 2)
        with self.saving:
            time.sleep(GRACE_SECONDS)
            try:
                report_fatal(problem)
            finally:
                self.abort()
