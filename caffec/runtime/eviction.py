"""Which linked programs a net keeps: a segmented LRU, in which a size must come twice to be kept for long."""

import weakref
from collections import OrderedDict
from typing import Generic, Protocol, TypeVar

from caffec.ir.graph import Graph
from caffec.ir.program import Program
from caffec.ir.unit import Unit

# What linked programs may hold: all of them; and beyond the size of the arena, those that a later size has superseded.
_MAX_BYTES = 256 << 20
_MAX_SUPERSEDED_BYTES = 4 << 20
# Most new sizes never come again, and keeping them slows the cycle collector. Each program keeps so many on probation.
_MAX_ON_PROBATION = 2
_MAX_REMEMBERED = 1024


class Linked(Protocol):
    program: Program
    graph: Graph

    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Linked)


class LinkedPrograms(Generic[T]):
    def __init__(self) -> None:
        # Those used longest ago come first.
        self.entries: OrderedDict[Unit, T] = OrderedDict()
        self._structures: dict[Unit, int] = {}
        self._families: dict[T, int] = {}
        self._on_probation: weakref.WeakKeyDictionary[Program, list[Unit]] = weakref.WeakKeyDictionary()
        # The units that have been dropped from probation.
        self._remembered: dict[Unit, None] = {}
        self._added: list[T] = []
        # Of the entries that have come since all were last weighed.
        self._unweighed_bytes = 0

    def add(self, unit: Unit, entry: T) -> None:
        self.entries[unit] = entry
        self._families[entry] = self._structures.setdefault(unit.structure, len(self._structures))
        self._added.append(entry)
        if unit not in self._remembered:
            self._on_probation.setdefault(entry.program, []).append(unit)

    def trim(self, arena_bytes: int) -> None:
        """Call it between passes."""
        if not self._added:
            return
        self._unweighed_bytes += sum(entry.nbytes for entry in self._added)
        self._added.clear()
        for units in self._on_probation.values():
            while len(units) > _MAX_ON_PROBATION:
                self._remembered[units[0]] = None
                self._unweighed_bytes -= self._drop(units.pop(0))
        while len(self._remembered) > _MAX_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        self._unweighed_bytes = max(self._unweighed_bytes, 0)
        if self._unweighed_bytes >= min(_MAX_BYTES, _MAX_SUPERSEDED_BYTES) // 4:
            self._unweighed_bytes = 0
            latest = {self._families[entry]: entry for entry in self.entries.values()}
            superseded = [unit for unit, entry in self.entries.items() if latest[self._families[entry]] is not entry]
            self._fit(superseded, _MAX_SUPERSEDED_BYTES + arena_bytes)
            self._fit(list(self.entries)[:-1], _MAX_BYTES)

    def _fit(self, units: list[Unit], budget: int) -> None:
        excess = sum(self.entries[unit].nbytes for unit in units) - budget
        for unit in units:
            if excess > 0:
                excess -= self._drop(unit)

    def _drop(self, unit: Unit) -> int:
        """Gives the bytes that it held."""
        entry = self.entries.pop(unit, None)
        if entry is None:
            return 0
        del self._families[entry]
        nbytes = entry.nbytes
        entry.graph.clear()
        return nbytes
