"""Knowing whether a script still holds a view of an array, or is likely to ask for one."""

import math
import weakref

import numpy as np

from caffec.ir.types import Array, Shape

_PATIENCE_GROWTH = 8


class Loan:
    """Hands out views of one array."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._root: weakref.ref[Array] | None = None

    def view(self, shape: Shape) -> Array:
        root = self._root() if self._root else None
        if root is None:
            # NumPy makes every view of a view refer to the last array before a foreign buffer: this one.
            root = np.frombuffer(self._array.reshape(-1).data, self._array.dtype)
            self._root = weakref.ref(root)
        return root[: math.prod(shape)].reshape(shape)

    @property
    def is_out(self) -> bool:
        return self._root is not None and self._root() is not None


class Clock:
    """Counts the passes whose results a script could look at."""

    now = 0


class Interest:
    """Guesses whether the next pass should produce something, from how the script has asked for it so far.

    One look, as when printing every blob's shape, slows a single pass. Each wrong guess lengthens the memory.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._patience = 0
        self._until = -1

    def note_use(self, missed: bool) -> None:
        if missed:
            self._patience = self._patience * _PATIENCE_GROWTH or 1
        if self._patience:
            self._until = self._clock.now + self._patience

    @property
    def is_keen(self) -> bool:
        return self._clock.now <= self._until
