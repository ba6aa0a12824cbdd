"""Random numbers as a function of a seed, a purpose and a counter, so that no state needs saving."""

from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from caffec.ir.types import Array


class Purpose(IntEnum):
    """Each has its own stream. Add new ones at the end: the numbers decide what a seed means."""

    CROP_ROW = auto()
    CROP_COLUMN = auto()
    MIRROR = auto()
    SKIP = auto()
    WINDOW = auto()
    RECORD_ORDER = auto()
    FILE_ORDER = auto()
    BLOCK_ORDER = auto()
    RANDOM_RESIZE = auto()
    DISTORTION = auto()
    EXPANSION = auto()
    SAMPLING = auto()
    INTERPOLATION = auto()
    NOISE = auto()
    INPUT_SIZE = auto()


class Seeds(NamedTuple):
    """The seeds of a stream of records. They are all the same unless it has been reseeded."""

    # It chose where the stream starts.
    first: int
    # It shuffled the epoch that was under way at the record `since`.
    earlier: int
    since: int
    current: int

    @classmethod
    def of(cls, seed: int) -> "Seeds":
        return cls(seed, seed, 0, seed)

    def of_epoch(self, start: int) -> int:
        """The seed that shuffles the epoch whose first record is `start`."""
        return self.current if start >= self.since else self.earlier


def _splitmix64(key: Array, counters: Array) -> Array:
    x = key + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits: Array = x ^ (x >> np.uint64(31))
    return bits


def _key(seed: int, *path: int) -> Array:
    key = np.array([seed % 2**64], np.uint64)
    for step in path:
        key = _splitmix64(key, np.array([step]))
    return key


def draw(seed: int, purpose: Purpose, counters: Array, below: int | Array) -> Array:
    """For each counter, an integer from 0 up to `below`."""
    bits = _splitmix64(_key(seed, purpose), counters)
    values: Array = bits % np.asarray(below, np.uint64)
    return values.astype(np.int64)


def fractions(seed: int, purpose: Purpose, size: int, *occasion: int) -> Array:
    """Numbers in [0, 1) that differ for each `occasion`, such as a record."""
    values: Array = (_splitmix64(_key(seed, purpose, *occasion), np.arange(size)) >> np.uint64(11)) / 2**53
    return values


def permutation(seed: int, purpose: Purpose, size: int, *occasion: int) -> Array:
    """The numbers below `size` in an order that differs for each `occasion`, such as an epoch."""
    return np.argsort(_splitmix64(_key(seed, purpose, *occasion), np.arange(size)))
