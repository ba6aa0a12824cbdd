"""The memory behind a blob's `data` or `diff`."""

from collections.abc import Callable

import numpy as np

from caffe._live.variables import same_bits
from caffe._live.views import Clock, Interest, Loan
from caffec.ir.types import Array, Shape


class Slot:
    """As in Caffe, it keeps its contents and its views until it has to grow, and is then `fill` again."""

    def __init__(self, clock: Clock, fill: float = 0.0) -> None:
        self.fill = fill
        self.tracks_edits = False
        # If edits are tracked, the contents from before the script could change them.
        self._shadow: Array | None = None
        self._interest = Interest(clock)
        self._capacity = 1
        self._memory: tuple[Array, Loan] | None = None
        self._owed: Callable[[], Array] | None = None

    @property
    def is_blank(self) -> bool:
        return self._memory is None and self._owed is None

    @property
    def is_lent(self) -> bool:
        return self._memory is not None and self._memory[1].is_out

    @property
    def is_watched(self) -> bool:
        return self.is_lent or self._interest.is_keen

    def reserve(self, count: int) -> None:
        if count > self._capacity:
            self._capacity, self._memory, self._owed, self._shadow = count, None, None, None

    def view(self, shape: Shape) -> Array:
        self._interest.note_use(missed=self._owed is not None)
        if self._owed:
            self.put(self._owed())
        buffer, loan = self._allocated()
        if self.tracks_edits and self._shadow is None:
            self._shadow = buffer.copy()
        return loan.view(shape)

    def take_edit(self) -> Array | None:
        """The earlier contents, if the script has changed them since the last call or `put`."""
        before = self._shadow
        if before is None:
            return None
        self._renew_shadow()
        return None if same_bits(before, self._allocated()[0]) else before

    def put(self, array: Array) -> None:
        self.reserve(array.size)
        self._allocated()[0][: array.size] = array.reshape(-1)
        self._owed = None
        self._renew_shadow()

    def owe(self, compute: Callable[[], Array]) -> None:
        """The contents are what `compute` gives. It is called only if somebody can see them."""
        if self.is_lent:
            self.put(compute())
        else:
            self._owed, self._shadow = compute, None

    def _renew_shadow(self) -> None:
        self._shadow = self._allocated()[0].copy() if self.tracks_edits and self.is_lent else None

    def _allocated(self) -> tuple[Array, Loan]:
        if self._memory is None:
            buffer = np.zeros(self._capacity, np.float32)
            if self.fill:
                buffer[...] = self.fill
            self._memory = (buffer, Loan(buffer))
        return self._memory
