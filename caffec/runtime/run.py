"""One trip through a net, and what comes of it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from numpy.typing import ArrayLike

from caffec.ir.description import NetInfo
from caffec.ir.graph import Port, Role
from caffec.ir.types import Array, Shape
from caffec.runtime.hosts import Reply
from caffec.runtime.weights import Weights

Feed = Mapping[str, ArrayLike]


@dataclass(eq=False, slots=True)
class Run:
    """All that decides a pass but the variables. Given again, it repeats the pass and calls no host layer twice."""

    # Of the random numbers.
    key: tuple[int, int]
    # By layer, what host layers have given going forward, or were fed, and what they have given going backward.
    tops: dict[int, Reply] = field(default_factory=dict)
    diffs: dict[int, Reply] = field(default_factory=dict)
    # Flat arrays of the caller's. A blob that fits one is given out in it, which spares a large one its allocation.
    destinations: Mapping[Port, Array] = field(default_factory=dict)
    # The host layer that is running now.
    calling: Role | None = None
    # Set it during a call to have the pass end with `Abandoned` when the call returns.
    abandoned: bool = False


class Abandoned(Exception):
    """Whoever has abandoned the pass is to finish it some other way."""


class Result(NamedTuple):
    blobs: dict[str, Array]
    loss: float
    # Of every blob that the pass read or wrote.
    shapes: Mapping[str, Shape] = {}
    # False for a step whose loss or gradients were not finite. It has changed nothing.
    committed: bool = True


class Runner(Protocol):
    """What a solver drives: a `Net`, or something that runs one and watches it."""

    info: NetInfo

    @property
    def weights(self) -> Weights: ...

    @property
    def can_fuse(self) -> bool: ...

    def begin(self) -> Run: ...

    def forward(
        self,
        feed: Feed | None = None,
        layers: range | None = None,
        observe: Collection[str] | None = None,
        record: bool = False,
        run: Run | None = None,
    ) -> Result: ...

    def backward(
        self,
        diffs: Feed | None = None,
        layers: range | None = None,
        observe: Collection[str] = (),
        run: Run | None = None,
    ) -> dict[str, Array]: ...

    def clear_gradients(self) -> None: ...

    def accumulate_gradients(self, *, run: Run | None = None) -> Result: ...

    def update(self, rate: float, iteration: int, update_frozen: bool = False) -> bool: ...

    def step(self, rate: float, iteration: int, *, run: Run | None = None) -> Result: ...
