"""The lines that Caffe logs about an iteration: its speed, its smoothed loss and its update."""

import time
from collections import deque

from caffec.log import logger
from caffec.runtime.training.settings import Settings


class Display:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._message = settings.message
        self.losses: deque[float] = deque(maxlen=self._message.average_loss)
        self.start_clock(0)

    @property
    def smoothed_loss(self) -> float:
        return sum(self.losses) / max(len(self.losses), 1)

    def start_clock(self, iteration: int) -> None:
        self._since = (iteration, time.perf_counter())

    def log_speed_and_loss(self, iteration: int) -> None:
        """The speed is that since the last such line."""
        (first, then), now = self._since, time.perf_counter()
        speed = f"{(iteration - first) / (now - then):g} iter/s, {now - then:g}s/{self._message.display} iters"
        logger.info("Iteration %d (%s), loss = %g", iteration, speed, self.smoothed_loss)
        self._since = (iteration, now)

    def log_update(self, iteration: int, gradient_norm: float, with_rate: bool) -> None:
        steps = self._settings.rate_steps
        if self._message.lr_policy == "multistep" and steps(iteration) > steps(iteration - 1):
            logger.info("MultiStep Status: Iteration %d, step = %d", iteration, steps(iteration))
        if with_rate:
            logger.info("Iteration %d, lr = %g", iteration, self._settings.rate(iteration))
        most = self._message.clip_gradients
        if gradient_norm > most >= 0:
            line = "Gradient clipping: scaling down gradients (L2 norm %g > %g) by scale factor %g"
            logger.info(line, gradient_norm, most, most / gradient_norm)
