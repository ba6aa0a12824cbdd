"""Keeps Ctrl-C from landing in the middle of a change.

Python may run a signal's handler, and so raise KeyboardInterrupt, between any two bytecodes. While signals are `held`,
their handlers wait until the block ends. A signal mask would not do: it only sends the signal to another thread.
"""

import _signal  # What `signal` wraps. The wrappers' enums would cost a tenth of a tiny net's step.
import contextlib
import inspect
import math
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from caffec import system

# Those whose handlers scripts use to stop a run.
_NAMES = ("SIGINT", "SIGTERM", system.HANGUP.name, "SIGALRM")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class _State(threading.local):
    # How many signals may wait before one gets through; None outside any block.
    patience: float | None = None
    # What a handler has raised while signals were released.
    raised: BaseException | None = None

    def __init__(self) -> None:
        # Python lets only the main thread handle signals.
        self.is_main = threading.current_thread() is threading.main_thread()


_state = _State()
_handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
_waiting: list[int] = []
_ALREADY_HELD = contextlib.nullcontext()

system.at_fork(after_in_child=lambda: setattr(_state, "is_main", True))


def _handle(number: int, frame: FrameType | None) -> None:
    _waiting.append(number)
    if len(_waiting) > (_state.patience or 0):
        _deliver(frame)


def _deliver(frame: FrameType | None = None) -> None:
    frame = frame or inspect.currentframe()
    numbers = list(dict.fromkeys(_waiting))
    _waiting.clear()
    try:
        for number in numbers:
            _handlers[number](number, frame)
    except BaseException as error:
        if _state.patience == 0:
            _state.raised = error
        raise


class _Block:
    """A signal may also land in these methods. In their order, that at worst leaves `_handle` passing signals on."""

    __slots__ = ("_outer", "_patience", "_taken")

    def __init__(self, patience: float) -> None:
        self._patience = patience

    def __enter__(self) -> None:
        self._outer = _state.patience
        self._taken: list[int] = []
        if not self._outer and _state.is_main:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)) and handler is not _handle:
                    _handlers[number] = handler
                    _signal.signal(number, _handle)
                    self._taken.append(number)
        try:
            _state.patience = self._patience
            if len(_waiting) > self._patience and _state.is_main:
                _deliver()
        except BaseException:
            self.__exit__(BaseException)
            raise

    def __exit__(self, *_: object) -> None:
        _state.patience = self._outer
        for number in self._taken:
            if _signal.getsignal(number) is _handle:
                _signal.signal(number, _handlers[number])
        if len(_waiting) > (self._outer or 0) and _state.is_main:
            _deliver()


class _Release(_Block):
    """Python drops an exception that is raised in a finaliser, and LLVM has many. It is raised again here."""

    def __exit__(self, kind: object = None, *_: object) -> None:
        raised, _state.raised = _state.raised, None
        super().__exit__()
        if raised and kind is None:
            raise raised


def held() -> contextlib.AbstractContextManager[None]:
    return _ALREADY_HELD if _state.patience == math.inf else _Block(math.inf)


def held_once() -> _Block:
    """For a user's code. It is best left to finish, but a second Ctrl-C gets through in case it hangs."""
    return _Block(1)


def released() -> _Block:
    """For long work that changes nothing, such as compiling."""
    return _Release(0)


def are_held() -> bool:
    return _state.patience == math.inf


def are_released() -> bool:
    return _state.patience == 0
