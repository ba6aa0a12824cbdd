"""Turns signals into requests, which the solver honours between iterations."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from caffec import system
from caffec.runtime import interrupts
from caffec.runtime.ranks.group import Group


@dataclass
class Requests:
    stop: bool = False
    snapshot: bool = False
    # The stop came from SIGTERM, which saves whatever `snapshot_after_train` says.
    terminated: bool = False

    def pooled(self, group: Group) -> "Requests":
        """What any rank has been asked so far. Unlike `self`, no signal can change it, so all ranks act alike."""
        if group.size == 1 and not (self.stop or self.snapshot or self.terminated):
            return _NOTHING
        flags = [self.stop, self.snapshot, self.terminated]
        flags = group.any(flags) if group.size > 1 else flags
        return Requests(*flags) if any(flags) else _NOTHING


_NOTHING = Requests()


@contextlib.contextmanager
def handling_signals(
    requests: Requests, sigint: str = "stop", sighup: str = "snapshot", alone: bool = True
) -> Iterator[None]:
    """An effect is "stop", "snapshot" or "none". A process that trains `alone` stops at once if it is compiling."""
    effects: dict[int, str] = {signal.SIGINT: sigint, system.HANGUP: sighup, signal.SIGTERM: "stop"}

    def handle(number: int, frame: FrameType | None) -> None:
        requests.stop |= effects[number] == "stop"
        requests.snapshot |= effects[number] == "snapshot"
        requests.terminated |= number == signal.SIGTERM
        if alone and requests.stop and interrupts.are_released():
            raise KeyboardInterrupt

    with contextlib.ExitStack() as restore:
        # Python lets only the main thread handle signals.
        for number in effects if threading.current_thread() is threading.main_thread() else ():
            restore.callback(signal.signal, number, signal.signal(number, handle))
        yield
