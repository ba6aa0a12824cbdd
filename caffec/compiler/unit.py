"""The unit of compilation, a range of layers at concrete shapes, and the program made from it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum

from caffec.compiler.net.describe import NetInfo
from caffec.compiler.net.expansion import ExpandedLayer
from caffec.ir.graph import Graph
from caffec.ir.kernels import KernelTable
from caffec.ir.options import Options
from caffec.ir.types import Shape
from caffec.proto import Message


class Mode(StrEnum):
    FORWARD = "forward"
    # Forward, and also give out the tape that BACKWARD programs of any of these layers will read.
    RECORD = "record"
    # From a tape and the gradients of some blobs, add to the params' gradients.
    BACKWARD = "backward"
    # Forward and backward at once, adding to the params' gradients.
    GRADIENTS = "gradients"
    # Apply the solver to the params' gradients, and leave there what was subtracted, as Caffe does.
    UPDATE = "update"
    # Forward, backward and update at once; the gradients are never stored.
    STEP = "step"


@dataclass(frozen=True)
class Unit:
    """It holds no host layer with bottoms. The tops of the other host layers are inputs."""

    mode: Mode
    layers: range = range(0)
    # The blobs that come in; for BACKWARD, the gradients that do.
    shapes: tuple[tuple[str, Shape], ...] = ()
    # The blobs to give out, as they are when the range ends; for BACKWARD, their gradients.
    observe: tuple[str, ...] = ()
    # For BACKWARD, the shapes that each layer's bottoms had going forward.
    bottom_shapes: tuple[tuple[Shape, ...], ...] = ()
    # A param with lr_mult 0 can move only by momentum from a restored history, so it is usually skipped.
    update_frozen: bool = False

    def map_shapes(self, change: Callable[[Shape], Shape]) -> "Unit":
        return replace(
            self,
            shapes=tuple((name, change(shape)) for name, shape in self.shapes),
            bottom_shapes=tuple(tuple(map(change, shapes)) for shapes in self.bottom_shapes),
        )

    @property
    def sizes(self) -> list[int]:
        shapes = [shape for _, shape in self.shapes] + [shape for each in self.bottom_shapes for shape in each]
        return [size for shape in shapes for size in shape]


@dataclass(eq=False)
class Job:
    """What the passes know while they turn a unit into a program."""

    info: NetInfo
    unit: Unit
    table: KernelTable
    options: Options
    solver: Message | None
    # How many processes average their gradients before each update.
    ranks: int = 1
    expanded: list[ExpandedLayer] = field(default_factory=list)
    # What `hoist` has moved out of the graph.
    prepare: Graph | None = None
    bottom_shapes: dict[int, tuple[Shape, ...]] = field(default_factory=dict)
    blob_shapes: dict[str, Shape] = field(default_factory=dict)
