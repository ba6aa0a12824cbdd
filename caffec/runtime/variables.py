"""Arrays that outlive a run: weights, gradients, solver history, recurrent state and what is derived from them."""

import itertools
import math

import numpy as np
from numpy.typing import ArrayLike

from caffec.backends import Device
from caffec.ir.types import Array, Shape


class Clock:
    """Orders the changes to all variables."""

    _ticks = itertools.count(1)
    # The time of some recent change. While it stays the same, no variable has changed.
    latest = 0

    @classmethod
    def tick(cls) -> int:
        cls.latest = now = next(cls._ticks)
        return now


class Variable:
    """Zeros at first. Nets share weights by sharing the object."""

    def __init__(self, device: Device, shape: Shape, dtype: str) -> None:
        self.shape = shape
        self.dtype = dtype
        self.memory = device.allocate(math.prod(shape) * np.dtype(dtype).itemsize)
        # What is derived from this variable is stale unless it changed later. 0 is never.
        self.changed_at = 0
        self._host = self.memory.host_view(0, shape, dtype)
        self._mirrored = self._host is None
        self._mirror_is_stale = True

    def read(self) -> Array:
        """The contents, always in the same array; on the CPU it is the memory itself. After editing it, `commit`."""
        if self._host is None:
            self._host = np.empty(self.shape, self.dtype)
        if self._mirrored and self._mirror_is_stale:
            self.memory.read(0, self._host)
            self._mirror_is_stale = False
        return self._host

    def commit(self) -> None:
        """Make edits to the array that `read` gave count."""
        if self._mirrored:
            self.memory.write(0, self.read())
        self.changed_at = Clock.tick()

    def write(self, numbers: ArrayLike) -> None:
        self.expect_change()
        self.memory.write(0, np.broadcast_to(np.asarray(numbers, self.dtype), self.shape))
        self.note_change()

    def move_to(self, device: Device) -> None:
        """`read` keeps giving the same array. Bound programs keep the old memory until `Executor.unbind`."""
        contents = self.read()
        self.memory = device.allocate(contents.nbytes)
        self._mirrored, self._mirror_is_stale = True, False
        self.commit()

    def expect_change(self) -> None:
        """The memory is about to be written on the device."""

    def note_change(self) -> None:
        """The memory has been written on the device."""
        self.changed_at = Clock.tick()
        self._mirror_is_stale = True
