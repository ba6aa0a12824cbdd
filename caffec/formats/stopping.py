"""Keeps a stopped process from leaving a write half done: hidden files are removed, and short updates are finished."""

import atexit
import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from caffec import system

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, system.HANGUP)

_partials: set[Path] = set()


@contextlib.contextmanager
def partial_path(folder: Path, suffix: str = "") -> Iterator[Path]:
    """A free name in `folder`. The file or folder that has it is removed when the block or the process ends."""
    # Hidden, so that scripts looking for the newest snapshot skip it.
    path = folder.absolute() / f".partial-{os.urandom(6).hex()}{suffix}"
    _partials.add(path)
    try:
        # Only signals that would kill at once: an ignored one, as under nohup, and a handled one stay so.
        _swap_handlers(signal.SIG_DFL, _remove_and_die)
        yield path
    finally:
        _remove(path)
        _partials.discard(path)
        if not _partials:
            _swap_handlers(_remove_and_die, signal.SIG_DFL)


def remove_partials() -> None:
    """For a process that is about to end without unwinding."""
    for path in list(_partials):
        _remove(path)


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP take effect after the block. A signal mask would only send them to another thread."""
    arrived: list[int] = []

    def deliver() -> None:
        for number in arrived:
            signal.raise_signal(number)

    with contextlib.ExitStack() as after:
        after.callback(deliver)
        for number in _settable_signals():
            # None is a handler set outside Python, which could not be put back.
            if (handler := signal.getsignal(number)) is not None:
                after.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: arrived.append(number))
        yield


def _settable_signals() -> tuple[signal.Signals, ...]:
    return _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()


def _swap_handlers(old: "signal._HANDLER", new: "signal._HANDLER") -> None:
    for number in _settable_signals():
        if signal.getsignal(number) is old:
            signal.signal(number, new)


def _remove_and_die(number: int, frame: FrameType | None) -> None:
    remove_partials()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    # The first process of a container is not killed by its own signal.
    os._exit(128 + number)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if not path.is_dir():
            path.unlink()
            return
        # Twice, because LevelDB's own thread may add a file meanwhile.
        shutil.rmtree(path, ignore_errors=True)
        shutil.rmtree(path)


atexit.register(remove_partials)
# A worker that is forked and then stopped must not remove what its parent is writing.
system.at_fork(after_in_child=_partials.clear)
