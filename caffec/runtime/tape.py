"""What recorded forward passes have left for backward ones."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from caffec.ir.graph import Port
from caffec.ir.net import LayerGraph
from caffec.ir.types import Array, Shape


@dataclass
class Tape:
    net: LayerGraph
    # The values that compiled layers saved, and the shapes of the bottoms that each layer saw.
    arrays: dict[Port, Array] = field(default_factory=dict)
    bottom_shapes: dict[int, tuple[Shape, ...]] = field(default_factory=dict)
    # The bottoms and tops of each host layer.
    host_blobs: dict[int, tuple[list[Array], list[Array]]] = field(default_factory=dict)

    def require(self, layers: Iterable[int]) -> None:
        for index in layers:
            if index not in self.bottom_shapes and index not in self.host_blobs:
                raise self.net.layers[index].problem("no-forward", "cannot run backward before it has run forward")
