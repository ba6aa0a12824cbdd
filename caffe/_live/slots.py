"""The memory behind a blob's `data` or `diff`, and whether a script holds a view of it or is likely to ask for one."""

import math
import weakref
from collections.abc import Callable, Mapping

import numpy as np

from caffec.ir.types import Array, Shape
from caffec.layers.blob import same_bits

_MEMORY_GROWTH = 8
# Fewer numbers are quicker to copy.
_MIN_ADOPTED = 4096


class Views:
    """Hands out views of one array, and knows whether any is left."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._root: weakref.ref[Array] | None = None
        self._shaped = array

    def peek(self, shape: Shape) -> Array:
        """A view that does not count as held."""
        if self._shaped.shape != shape:
            self._shaped = self.array[: math.prod(shape)].reshape(shape)
        return self._shaped

    def take(self, shape: Shape) -> Array:
        root = self._root() if self._root else None
        if root is None:
            # NumPy makes every view of a view refer to the last array before a foreign buffer: this one.
            root = np.frombuffer(self.array.reshape(-1).data, self.array.dtype)
            self._root = weakref.ref(root)
        return root[: math.prod(shape)].reshape(shape)

    @property
    def are_held(self) -> bool:
        return self._root is not None and self._root() is not None


class Session:
    """What all the blobs of one net share."""

    # Counts the passes whose results a script could look at.
    passes = 0
    # Set while a fused step runs, in which a Python layer may look at the net.
    before_access: Callable[[], None] | None = None


class ReadHistory:
    """Guesses whether the next pass should produce something, from how the script has asked for it so far.

    One look, as when printing every blob's shape, slows a single pass. Each wrong guess lengthens the memory.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._memory = 0
        self._until = -1

    def note_read(self, missed: bool) -> None:
        if missed:
            self._memory = self._memory * _MEMORY_GROWTH or 1
        if self._memory:
            self._until = self._session.passes + self._memory

    @property
    def read_recently(self) -> bool:
        return self._session.passes <= self._until


class Slot(ReadHistory):
    """As in Caffe, it keeps its contents and its views until it has to grow, and is then `fill` again."""

    def __init__(self, session: Session, fill: float = 0.0) -> None:
        super().__init__(session)
        self.fill = fill
        self.tracks_edits = False
        # If edits are tracked, the contents from before the script could change them.
        self.shadow: Array | None = None
        self._capacity = 1
        self._views: Views | None = None
        # What gives the contents, and the name to ask it for.
        self._deferred: tuple[Callable[[str], Array], str] | None = None

    @property
    def is_blank(self) -> bool:
        return self._views is None and self._deferred is None

    @property
    def is_held(self) -> bool:
        return self._views is not None and self._views.are_held

    @property
    def is_watched(self) -> bool:
        return self._session.passes <= self._until or (self._views is not None and self._views.are_held)

    @property
    def array(self) -> Array | None:
        """Its memory, if it has any yet."""
        return self._views.array if self._views else None

    def reserve(self, count: int) -> None:
        if count > self._capacity:
            self._capacity, self._views, self._deferred, self.shadow = count, None, None, None

    def view(self, shape: Shape) -> Array:
        """For the script, which may keep it and write to it."""
        if self._session.before_access:
            self._session.before_access()
        self.note_read(missed=self._deferred is not None)
        views = self._contents()
        if self.tracks_edits and self.shadow is None:
            self.shadow = views.array.copy()
        return views.take(shape)

    def peek(self, shape: Shape) -> Array:
        """For a pass, which only reads it."""
        if self._deferred:
            self.note_read(missed=True)
        elif self._views:
            return self._views.peek(shape)
        return self._contents().peek(shape)

    def take_edit(self) -> bool:
        """Whether the script has changed the contents since the last call or `put`."""
        before = self.shadow
        if before is None:
            return False
        self._renew_shadow()
        return not same_bits(before, self._allocated().array)

    def put(self, array: Array, is_own: bool = False) -> None:
        """An array that `is_own` is used by nothing else, and so need not be copied. One of no axes fills the slot."""
        if array.size > self._capacity:
            self.reserve(array.size)
        if is_own and _MIN_ADOPTED <= array.size == self._capacity and array.base is None and not self.is_held:
            self._views = Views(array.reshape(-1))
        else:
            views = self._views or self._allocated()
            (views.peek(array.shape) if array.ndim else views.array)[...] = array
        self._deferred = None
        if self.tracks_edits:
            self._renew_shadow()

    @staticmethod
    def defer(names: Mapping["Slot", str], compute: Callable[[str], Array]) -> None:
        """The contents of each slot are `compute(name)`. It is called only if somebody can see them."""
        for slot, name in names.items():
            if slot._views is not None and slot._views.are_held:
                slot.put(np.asarray(compute(name)))
            else:
                slot._deferred, slot.shadow = (compute, name), None

    def _contents(self) -> Views:
        if self._deferred:
            compute, name = self._deferred
            self.put(np.asarray(compute(name)))
        return self._allocated()

    def _renew_shadow(self) -> None:
        self.shadow = self._allocated().array.copy() if self.is_held else None

    def _allocated(self) -> Views:
        if self._views is None:
            self._views = Views(np.zeros(self._capacity, np.float32))
            if self.fill:
                self._views.array[...] = self.fill
        return self._views
