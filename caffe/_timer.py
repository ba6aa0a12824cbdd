"""A stopwatch."""

import time


class Timer:
    """Passes return only when their results are ready, so the wall clock serves for a GPU too."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        if self._started is None:
            self._started = time.perf_counter()

    def stop(self) -> None:
        if self._started is not None:
            self._seconds, self._started = time.perf_counter() - self._started, None

    @property
    def ms(self) -> float:
        """The last interval. Reading it stops the timer."""
        self.stop()
        return self._seconds * 1000
