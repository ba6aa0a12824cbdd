"""Arrays that outlive a run: weights, gradients, history, recurrent state, the tape and what is derived from them."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from caffec.backends import Device, Memory, Saved
from caffec.formats.mapping import mapped_file_of
from caffec.ir.graph import Port
from caffec.ir.types import ITEMSIZES, Array, Shape, numpy_type

# Memory that has had to grow gets room to spare, since inputs of ever new sizes will ask again.
_GROWTH = 1.5


class Clock:
    """Orders the changes to all variables."""

    _ticks = itertools.count(1)
    # The time of some recent change. While it stays the same, no variable has changed.
    latest = 0
    # Likewise for variables that get other memory. Programs that were linked to the old must be linked again.
    latest_move = 0

    @classmethod
    def tick(cls) -> int:
        cls.latest = now = next(cls._ticks)
        return now


class Variable:
    """Zeros at first. Nets share weights by sharing the object."""

    memory: Memory
    # The contents on the host: the memory itself, or else a mirror of it.
    _host: Array | None
    _mirrored: bool
    _mirror_is_stale: bool

    def __init__(self, device: Device, shape: Shape, dtype: str, stored: Array | None = None) -> None:
        """`stored` are contents in a mapped file. If the device can read them there, they are not copied."""
        self.device = device
        self.shape = shape
        self.dtype = dtype
        # What is derived from this variable is stale unless it changed later. 0 is never.
        self.changed_at = 0
        borrowed = None if stored is None else device.borrow(stored)
        self._stored = stored if borrowed else None
        self._take(borrowed or device.allocate(math.prod(shape) * ITEMSIZES[dtype]))
        if borrowed:
            self.changed_at = Clock.tick()
        elif stored is not None:
            self.write(stored)

    @property
    def is_mapped(self) -> bool:
        """Whether it is still in its file, where only the preparation of a program may read it."""
        return self._stored is not None

    def check_file(self) -> None:
        if self._stored is not None and (file := mapped_file_of(self._stored)):
            file.check_unchanged()

    def release_pages(self) -> None:
        if self._stored is not None and (file := mapped_file_of(self._stored)):
            file.release(self._stored)

    def make_resident(self) -> None:
        if self._stored is not None:
            self.check_file()
            memory = self.device.allocate(self.memory.size)
            memory.write(0, self._stored)
            self.release_pages()
            self._stored = None
            self._move(memory)

    def read(self) -> Array:
        """The contents, always in the same array; on the CPU it is the memory itself. After editing it, `commit`."""
        self.make_resident()
        if self._host is None:
            self._host = np.empty(self.shape, numpy_type(self.dtype))
        if self._mirrored and self._mirror_is_stale:
            self.memory.read(0, self._host)
            self._mirror_is_stale = False
        return self._host

    def copy(self) -> Array:
        """The contents in a new array. A variable that is in a file stays there."""
        self.check_file()
        array = (self.read() if self._stored is None else self._stored).copy()
        self.release_pages()
        return array

    def commit(self) -> None:
        """Make edits to the array that `read` gave count."""
        if self._mirrored:
            self.memory.write(0, self.read())
        self.changed_at = Clock.tick()

    def write(self, numbers: ArrayLike) -> None:
        self.make_resident()
        contents = np.broadcast_to(np.asarray(numbers, numpy_type(self.dtype)), self.shape)
        Checkpoint.protect([self])
        self.memory.write(0, contents)
        note_changes([self])

    def reserve(self, shape: Shape, keep: bool) -> None:
        """Make room for a value of this shape. With `keep`, the numbers stay in row order, and new ones are 0."""
        if math.prod(shape) <= math.prod(self.shape):
            return
        size, old = math.prod(shape) * ITEMSIZES[self.dtype], self.read().copy() if keep else None
        self.shape = shape
        self._move(self.memory if size <= self.memory.size else self.device.allocate(int(size * _GROWTH)))
        if old is not None:
            self.memory.write(0, old)

    def move_to(self, device: Device) -> None:
        """`read` keeps giving the same array."""
        contents = self.read()
        self.device, self.memory = device, device.allocate(contents.nbytes)
        self._mirrored, self._mirror_is_stale = True, False
        self.commit()
        Clock.latest_move = self.changed_at

    def _move(self, memory: Memory) -> None:
        self._take(memory)
        Clock.latest_move = Clock.tick()

    def _take(self, memory: Memory) -> None:
        self.memory = memory
        self._host = memory.host_view(0, self.shape, numpy_type(self.dtype))
        self._mirrored = self._host is None
        self._mirror_is_stale = True


def note_changes(variables: Iterable[Variable]) -> None:
    """Their memory has been written on the device."""
    now = Clock.tick()
    for variable in variables:
        variable.changed_at, variable._mirror_is_stale = now, True


class Writes:
    """The variables that a program changes in each run."""

    def __init__(self, variables: Sequence[Variable], device: Device) -> None:
        self.variables = variables
        self.join = device.joiner([variable.memory for variable in variables])
        self._sizes = [variable.memory.size for variable in variables]

    def split(self, joined: bytes) -> dict[Variable, Saved]:
        parts = np.split(np.frombuffer(joined, np.uint8), list(itertools.accumulate(self._sizes[:-1])))
        return dict(zip(self.variables, parts, strict=True))


class Checkpoint:
    """Some of a net's variables as they are now. One is copied only if it is about to change while this is held."""

    # Not a WeakSet, which would cost a twentieth of a tiny net's step.
    _held: ClassVar[set[weakref.ref[Checkpoint]]] = set()
    # The program whose variables are all saved; and if they have not been sorted into `_saved` yet, their contents.
    _done: Writes | None = None
    _joined: bytes | None = None

    def __init__(self, ports: Mapping[Variable, Port], variables: Mapping[Port, Variable]) -> None:
        """Both are the net's own tables, so variables that it makes later are covered too."""
        self._ports = ports
        self._variables = variables
        self._saved: dict[Variable, tuple[Port, Saved]] = {}
        self._held.add(weakref.ref(self, self._held.discard))

    @classmethod
    def protect(cls, variables: Sequence[Variable], contents: Saved | None = None) -> None:
        """Call it before they change; or after, for a single one, with what it held."""
        copies: dict[Variable, Saved] = {} if contents is None else {variables[0]: contents}
        for reference in list(cls._held):
            if checkpoint := reference():
                checkpoint._save(variables, copies)

    @classmethod
    def protect_writes(cls, writes: Writes) -> None:
        """Most checkpoints see one run and are never restored, so the copies of a small net stay in one piece."""
        copies: dict[Variable, Saved] = {}
        for reference in list(cls._held):
            if (checkpoint := reference()) is None or checkpoint._done is writes:
                continue
            if writes.join and not checkpoint._done:
                checkpoint._joined = writes.join()
            else:
                checkpoint._save(writes.variables, copies)
            checkpoint._done = writes

    def restore(self) -> None:
        self._sort_joined()
        # A port may have got another variable since. What it held first counts.
        saved = dict(reversed(self._saved.values()))
        variables = [self._variables[port] for port in saved]
        if variables:
            self.protect(variables)
            for variable, contents in zip(variables, saved.values(), strict=True):
                variable.memory.restore(contents)
            note_changes(variables)

    def _save(self, variables: Iterable[Variable], copies: dict[Variable, Saved]) -> None:
        """`copies` are shared with other checkpoints."""
        self._sort_joined()
        for variable in variables:
            if variable in self._ports and variable not in self._saved:
                if variable not in copies:
                    copies[variable] = variable.memory.save()
                self._saved[variable] = self._ports[variable], copies[variable]

    def _sort_joined(self) -> None:
        if self._done and self._joined is not None:
            copies, self._joined = self._done.split(self._joined), None
            self._save(copies, copies)
