"""Ranks that this process starts itself, one for each GPU. They talk through pipes, and need no MPI."""

import contextlib
import multiprocessing
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn, Protocol

from caffec.diagnostics import Diagnostic
from caffec.fatal import report_fatal
from caffec.formats.stopping import remove_partials
from caffec.log import LogFile, log_files, logger
from caffec.runtime.ranks.group import Group, T, taking_part


class _Pipe(Protocol):
    """Its class depends on the system."""

    def send(self, thing: Any, /) -> None: ...

    def recv(self) -> Any: ...


class _PipeGroup(Group):
    """Rank 0 has a pipe to each of the others, which are its children."""

    def __init__(self, rank: int, size: int, pipes: Sequence[_Pipe], children: Sequence[BaseProcess] = ()) -> None:
        self.rank, self.size = rank, size
        self._pipes = pipes
        self._children = children
        self.aborting = False

    def _broadcast(self, thing: T) -> T:
        with _peer_alive():
            if not self.leads:
                thing = self._pipes[0].recv()
            for pipe in self._pipes if self.leads else ():
                pipe.send(thing)
        return thing

    def _gather(self, thing: T) -> list[T]:
        things = [thing]
        with _peer_alive():
            if self.leads:
                things += [pipe.recv() for pipe in self._pipes]
            else:
                self._pipes[0].send(thing)
        return self._broadcast(things)

    def abort(self) -> NoReturn:
        self.aborting = True
        for child in self._children:
            child.kill()
        for child in self._children:
            child.join()
        remove_partials()
        super().abort()


@contextlib.contextmanager
def _peer_alive() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        # The watching thread has seen the same death, and is about to end this process.
        threading.Event().wait()


@contextlib.contextmanager
def started(size: int, work: Callable[[Group], object]) -> Iterator[Group]:
    """This process becomes rank 0. Each of the others calls `work`, which must pickle."""
    # CUDA does not survive a fork.
    context = multiprocessing.get_context("spawn")
    pipes, children = [], []
    for rank in range(1, size):
        ours, theirs = context.Pipe()
        children.append(context.Process(target=_follow, args=(rank, size, theirs, work, log_files())))
        children[-1].start()
        theirs.close()
        pipes.append(ours)
    group = _PipeGroup(0, size, pipes, children)
    # A thread, because the main one may be waiting for a GPU that waits for the dead rank.
    watcher = threading.Thread(target=_watch_children, args=(group, children), daemon=True)
    watcher.start()
    yield group
    watcher.join()


def _watch_children(group: _PipeGroup, children: Sequence[BaseProcess]) -> None:
    running = {child.sentinel: (rank, child) for rank, child in enumerate(children, 1)}
    while running:
        ended = wait(list(running))
        for rank, child in [running.pop(sentinel) for sentinel in list(running) if sentinel in ended]:
            child.join()
            if not child.exitcode:
                continue
            try:
                if child.exitcode < 0 and not group.aborting:
                    message = f"rank {rank} of {group.size} was killed by signal {-child.exitcode}"
                    report_fatal(Diagnostic("rank-killed", message))
            finally:
                group.abort()


def _follow(rank: int, size: int, pipe: _Pipe, work: Callable[[Group], object], logs: list[Path]) -> None:
    group = _PipeGroup(rank, size, [pipe])
    threading.Thread(target=_watch_parent, args=(group,), daemon=True).start()
    try:
        with taking_part(group):
            work(group)
    except BaseException as error:
        try:
            if not isinstance(error, KeyboardInterrupt):
                for path in logs:
                    logger.addHandler(LogFile(path))
                report_fatal(error)
        finally:
            group.abort()


def _watch_parent(group: Group) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        group.abort()
