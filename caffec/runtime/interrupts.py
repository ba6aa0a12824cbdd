"""Keeps Ctrl-C from landing in the middle of a change.

Python may run a signal's handler, and so raise KeyboardInterrupt, between any two bytecodes. While signals are `held`,
their handlers wait until the block ends. A signal mask would not do: it only sends the signal to another thread.
"""

import _signal  # What `signal` wraps. The wrappers' enums would cost a tenth of a tiny net's step.
import math
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# Those whose handlers scripts use to stop a run.
_SIGNALS = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM") if hasattr(signal, name)]
_MAIN_THREAD = threading.main_thread


class _State(threading.local):
    # How many signals may wait before one gets through; None outside any block.
    patience: float | None = None


_state = _State()
_handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
_waiting: list[int] = []


def _handle(number: int, frame: FrameType | None) -> None:
    _waiting.append(number)
    if len(_waiting) > (_state.patience or 0):
        _deliver(frame)


def _deliver(frame: FrameType | None = None) -> None:
    numbers = list(dict.fromkeys(_waiting))
    _waiting.clear()
    for number in numbers:
        _handlers[number](number, frame)


class _Block:
    def __init__(self, patience: float) -> None:
        self._patience = patience

    def __enter__(self) -> None:
        self._outer = _state.patience
        self._taken: list[int] = []
        _state.patience = self._patience
        if threading.current_thread() is not _MAIN_THREAD():
            return
        for number in _SIGNALS if self._outer is None else ():
            if callable(handler := _signal.getsignal(number)) and handler is not _handle:
                _handlers[number] = handler
                _signal.signal(number, _handle)
                self._taken.append(number)
        if len(_waiting) > self._patience:
            _state.patience = self._outer
            _deliver()
            _state.patience = self._patience

    def __exit__(self, *_: object) -> None:
        for number in self._taken:
            if _signal.getsignal(number) is _handle:
                _signal.signal(number, _handlers[number])
        _state.patience = self._outer
        if len(_waiting) > (self._outer or 0) and threading.current_thread() is _MAIN_THREAD():
            _deliver()


def held() -> _Block:
    return _Block(math.inf)


def held_once() -> _Block:
    """For a user's code. It is best left to finish, but a second Ctrl-C gets through in case it hangs."""
    return _Block(1)


def released() -> _Block:
    """For long work that changes nothing, such as compiling."""
    return _Block(0)


def are_released() -> bool:
    return _state.patience == 0
