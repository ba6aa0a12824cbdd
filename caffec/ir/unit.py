"""The unit of compilation: what the runtime asks to have a program for."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from caffec.ir.graph import Port
from caffec.ir.layout import Order
from caffec.ir.types import Shape

NamedShapes = tuple[tuple[str, Shape], ...]
# A host layer, and a bottom that it changes.
Edit = tuple[int, str]


class Mode(StrEnum):
    FORWARD = "forward"
    # Forward, and also leave on the device the tape that the backward pass of any of these layers will read.
    RECORD = "record"
    # From a tape and the gradients of some blobs, add to the params' gradients.
    BACKWARD = "backward"
    # Forward and backward at once, adding to the params' gradients.
    GRADIENTS = "gradients"
    # Apply the solver to the params' gradients, and leave there what was subtracted, as Caffe does.
    UPDATE = "update"
    # Forward, backward and update at once; the gradients are never stored.
    STEP = "step"


class TapeEntry(NamedTuple):
    """A forward value, named by its layer and its place in that layer's expansion, and the variable that holds it."""

    place: int
    variable: Port
    order: Order


class Recorded(NamedTuple):
    """What a layer's forward pass has left for its backward pass."""

    layer: int
    bottoms: tuple[Shape, ...]
    tops: tuple[Shape, ...]
    entries: tuple[TapeEntry, ...] = ()


class Unit(NamedTuple):
    mode: Mode
    # The layers to run forward. The tops of host layers without bottoms are inputs; other host layers are called.
    layers: range = range(0)
    inputs: NamedShapes = ()
    # The blobs to give out, as they are when the range ends.
    observe: tuple[str, ...] = ()
    # For RECORD, the layers whose tape is wanted.
    taped: tuple[int, ...] = ()
    # Layers before those that have run forward already, and only go backward here; and what they left, if they need to.
    earlier: range = range(0)
    recorded: tuple[Recorded, ...] = ()
    # The gradients of blobs that come in, and those to give out.
    seeds: NamedShapes = ()
    observe_diffs: tuple[str, ...] = ()
    # Layers whose backward pass reads these blobs as they are by then, and not as they were going forward.
    rereads: tuple[tuple[int, tuple[str, ...]], ...] = ()
    # A param with lr_mult 0 can move only by momentum from a restored history, so it is usually skipped.
    update_frozen: bool = False
    # What host layers change going backward, for earlier layers to read.
    backward_edits: tuple[Edit, ...] = ()
    # Whether to do without kernels that may turn a NaN into a number. See `MAY_HIDE_NAN`.
    keeps_nan: bool = False

    def map_shapes(self, change: Callable[[Shape], Shape]) -> "Unit":
        """It visits them in the order of `shapes`."""
        return self._replace(
            inputs=tuple((name, change(shape)) for name, shape in self.inputs),
            seeds=tuple((name, change(shape)) for name, shape in self.seeds),
            recorded=tuple(
                each._replace(bottoms=tuple(map(change, each.bottoms)), tops=tuple(map(change, each.tops)))
                for each in self.recorded
            ),
        )

    @property
    def shapes(self) -> list[Shape]:
        named = [shape for _, shape in (*self.inputs, *self.seeds)]
        return named + [shape for each in self.recorded for shape in (*each.bottoms, *each.tops)]

    @property
    def sizes(self) -> list[int]:
        return [size for shape in self.shapes for size in shape]

    @property
    def structure(self) -> "Unit":
        """All that is left without the sizes. Units of one structure can often share a program."""
        return self.map_shapes(lambda shape: (0,) * len(shape))
