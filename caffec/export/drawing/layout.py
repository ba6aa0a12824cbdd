"""A layered layout: ranks along the flow, few crossings, and each box near its neighbours across it."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

_BOX_GAP, _LANE_GAP, _RANK_GAP = 24, 16, 30
_SWEEPS = 12
# How much more a long arrow minds bending than a box minds being off centre.
_LANE_WEIGHT = 4


@dataclass(eq=False)
class Slot:
    """A box, or with no breadth a lane in which arrows pass a rank. `across` and `along` are its centre."""

    rank: int
    breadth: float = 0
    depth: float = 0
    across: float = 0
    along: float = 0
    before: list[Slot] = field(default_factory=list)
    after: list[Slot] = field(default_factory=list)


def lay_out(sizes: Sequence[tuple[float, float]], arrows: Sequence[tuple[int, int]]) -> list[Slot]:
    """Slots for boxes of these breadths and depths, and then for lanes. Arrows are sorted by their later end."""
    slots = [Slot(rank, *size) for rank, size in zip(_ranks(len(sizes), arrows), sizes, strict=True)]
    # The arrows from one box share a lane for as long as they can.
    chains = [[slot] for slot in slots]
    for source, target in arrows:
        chain, length = chains[source], slots[target].rank - slots[source].rank
        while len(chain) < length:
            slots.append(Slot(chain[-1].rank + 1))
            _join(chain[-1], slots[-1])
            chain.append(slots[-1])
        _join(chain[length - 1], slots[target])
    rows: list[list[Slot]] = [[] for _ in range(max(slot.rank for slot in slots) + 1)]
    for slot in slots:
        rows[slot.rank].append(slot)
    _place_across(_ordered(rows))
    _place_along(rows)
    return slots


def _join(source: Slot, target: Slot) -> None:
    source.after.append(target)
    target.before.append(source)


def _ranks(count: int, arrows: Sequence[tuple[int, int]]) -> list[int]:
    """Each box as early as it can be, but a source just before its first reader."""
    ranks = [0] * count
    for source, target in arrows:
        ranks[target] = max(ranks[target], ranks[source] + 1)
    first_reads: dict[int, int] = {}
    for source, target in arrows:
        first_reads[source] = min(first_reads.get(source, count), ranks[target])
    return [rank or first_reads.get(box, 1) - 1 for box, rank in enumerate(ranks)]


def _ordered(rows: list[list[Slot]]) -> list[list[Slot]]:
    """Sweeps down and up, sorting each row by the mean place of its neighbours, and keeps the best order seen."""
    places = {slot: float(place) for row in rows for place, slot in enumerate(row)}
    orders = []
    for sweep in range(_SWEEPS):
        down = sweep % 2 == 0
        for row in rows if down else rows[::-1]:
            sides = {slot: (slot.before if down else slot.after) or [slot] for slot in row}
            row.sort(key={slot: statistics.fmean(places[each] for each in sides[slot]) for slot in row}.__getitem__)
            places.update((slot, place) for place, slot in enumerate(row))
        links = [[(places[slot], places[each]) for slot in row for each in slot.after] for row in rows]
        crossings = sum((a - c) * (b - d) < 0 for row in links for (a, b), (c, d) in itertools.combinations(row, 2))
        orders.append((crossings, [list(row) for row in rows]))
        if not crossings:
            break
    return min(orders, key=lambda order: order[0])[1]


def _place_across(rows: list[list[Slot]]) -> None:
    for sweep in range(2 * _SWEEPS + 1):
        down = sweep % 2 == 0
        for row in rows if down else rows[::-1]:
            # A box that has its rank to itself stays on the axis, or a deep net would drift sideways.
            if len(row) == 1:
                continue
            sides = [slot.before + slot.after if sweep % _SWEEPS else slot.before or slot.after for slot in row]
            _spread(
                row, [statistics.fmean(x.across for x in side or [slot]) for slot, side in zip(row, sides, strict=True)]
            )
    left = min(slot.across - slot.breadth / 2 for row in rows for slot in row)
    for slot in itertools.chain(*rows):
        slot.across -= left


def _spread(row: list[Slot], wishes: list[float]) -> None:
    """The places nearest to the wishes that keep the order and the gaps, by pooling neighbours that collide."""
    gaps = [
        (a.breadth + b.breadth) / 2 + (_BOX_GAP if a.breadth or b.breadth else _LANE_GAP)
        for a, b in itertools.pairwise(row)
    ]
    offsets = [0.0, *itertools.accumulate(gaps)]
    # Each pool's start, weight and number of slots.
    pools: list[tuple[float, float, int]] = []
    for slot, wish, offset in zip(row, wishes, offsets, strict=False):
        start, weight, count = wish - offset, 1.0 if slot.breadth else _LANE_WEIGHT, 1
        while pools and pools[-1][0] > start:
            other_start, other_weight, other_count = pools.pop()
            start = (start * weight + other_start * other_weight) / (weight + other_weight)
            weight, count = weight + other_weight, count + other_count
        pools.append((start, weight, count))
    starts = [start for start, _, count in pools for _ in range(count)]
    for slot, start, offset in zip(row, starts, offsets, strict=False):
        slot.across = start + offset


def _place_along(rows: list[list[Slot]]) -> None:
    edge = 0.0
    for row in rows:
        depth = max((slot.depth for slot in row), default=0)
        for slot in row:
            slot.along, slot.depth = edge + depth / 2, slot.depth or depth
        # Arrows that go far sideways need room to bend.
        sideways = max((abs(slot.across - each.across) for slot in row for each in slot.after), default=0)
        edge += depth + _RANK_GAP + min(sideways / 10, _RANK_GAP)
