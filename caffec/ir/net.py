"""A net as layers joined by blob names: the IR of the passes that come before ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from caffec.diagnostics import Diagnostic, Origin, Span, quoted
from caffec.ir.types import Shape, shape_text
from caffec.proto import Message

T = TypeVar("T", bound=Any)

TRAIN, TEST = "TRAIN", "TEST"

# Caffe's limits too. Kernels rely on the first to index with 32 bits.
MAX_ELEMENTS = 2**31 - 1
MAX_AXES = 32
# Tables of positions are made while compiling, and held as floats, which count exactly this far.
MAX_TABLE = 2**24


@dataclass(frozen=True)
class NetState:
    """What chooses a net's layers. Include and exclude rules are matched against its phase, level and stages."""

    phase: str = TEST
    level: int = 0
    stages: tuple[str, ...] = ()
    # If any, these blobs are the net's outputs, and the layers that they do not depend on are cut away.
    outputs: tuple[str, ...] = ()


@dataclass(eq=False)
class Layer:
    """One layer. Passes rewrite `bottoms`, `tops` and `loss_weights`; `message` stays as it was written."""

    message: Message
    origin: Origin = field(default_factory=Origin)
    phase: str = TEST
    bottoms: list[str] = field(default_factory=list)
    tops: list[str] = field(default_factory=list)
    loss_weights: list[float] = field(default_factory=list)
    engine: str = ""
    # Whether its convolutions may take the setting of the same name; see `opset.Conv`.
    winograd: bool = False
    # For each top written in place, the other blobs that share its storage in Caffe and so change with it.
    aliases: dict[str, list[str]] = field(default_factory=dict)
    # Its place in the file. A Split layer that the compiler adds has that of the layer before it.
    number: int = 0
    # Its net's layers before any Split is inserted, for the few types whose meaning depends on their neighbours.
    # Those that were cut away are among them, so that a cut changes the meaning of none.
    peers: tuple[Layer, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, message: Message, origin: Origin | None = None, phase: str = TEST, number: int = 0) -> Layer:
        return cls(
            message,
            origin or Origin(),
            phase,
            list(message.bottom),
            list(message.top),
            list(message.loss_weight),
            number=number,
        )

    @property
    def name(self) -> str:
        return str(self.message.name)

    @property
    def type(self) -> str:
        return str(self.message.type)

    @property
    def in_place_tops(self) -> list[str]:
        return [top for top, bottom in zip(self.tops, self.bottoms, strict=False) if top == bottom]

    @property
    def written(self) -> list[str]:
        """Every blob that running this layer changes."""
        return self.tops + [name for names in self.aliases.values() for name in names]

    def span(self, *path: str | int) -> Span | None:
        return self.origin.at(*path).span

    def problem(self, code: str, message: str, *path: str | int, help: str | None = None) -> Diagnostic:
        """A diagnostic, to raise or to warn with, that names this layer and points at the field at `path`."""
        span = self.span(*path) if path else self.span("name")
        return Diagnostic(code, f"layer {quoted(self.name)} {message}", span, help=help)

    def check_size(self, shape: Shape) -> None:
        if len(shape) > MAX_AXES or math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
            limits = f"a blob has at most {MAX_AXES} axes and {MAX_ELEMENTS} elements"
            raise self.problem("blob-too-large", f"needs a blob of shape {shape_text(shape)}", help=limits)

    def check_limit(self, amount: int, limit: int, what: str, *path: str | int, help: str | None = None) -> None:
        """`what` has a `{}` for the amount, as in "has {} steps"."""
        if amount > limit:
            message = f"{what.format(f'{amount:,}')}, over the limit of {limit:,}"
            raise self.problem("over-limit", message, *path, help=help)

    def check_table(self, entries: int) -> None:
        self.check_limit(entries, MAX_TABLE, "needs a table of {} positions", help="use a smaller input")


def write_through(blobs: dict[str, T], names: Iterable[str], new: T, reshape: Callable[[T, Shape], T]) -> None:
    """Give an array or a value to the blobs that are the same storage in Caffe, each in its own shape."""
    same_size = [name for name in names if name in blobs and blobs[name].size == new.size]
    blobs.update((name, reshape(new, blobs[name].shape)) for name in same_size)


@dataclass(eq=False)
class LayerGraph:
    """The layers of one net, in the order they run."""

    name: str
    state: NetState
    layers: list[Layer]
    force_backward: bool = False
    debug_info: bool = False
    # Layers that the state filtered out, kept to explain a missing blob.
    excluded: list[Layer] = field(default_factory=list)
    # For each blob that is one array with others in Caffe: all of them, itself included.
    sharing: dict[str, list[str]] = field(default_factory=dict)
    # The state's, or else the blobs that nothing reads, sorted bytewise as in Caffe.
    outputs: list[str] = field(default_factory=list)
