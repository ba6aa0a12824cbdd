"""Layers that run as Python on the host: data layers, a user's own, and those whose shapes depend on the data."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape


@dataclass(frozen=True)
class HostContext:
    """What a host layer may know of the run it is part of."""

    dtype: str = "float32"
    # Distinct for each layer of each net, and the same on every rank.
    seed: int = 0
    rank: int = 0
    ranks: int = 1
    # By blob name, the shapes that the caller gives in place of the declared ones.
    shapes: Mapping[str, Shape] = field(default_factory=dict)


class HostLayer(ABC):
    """One instance serves one layer of one net."""

    # Whether a resumed run may make a layer without bottoms anew, so that it has the seed of the saved run.
    reopens: ClassVar[bool] = True

    def __init__(self, layer: Layer, context: HostContext) -> None:
        self.layer = layer
        self.context = context
        # Learnable blobs, if `setup` makes any. The runtime keeps them equal to the net's weights, both ways.
        self.params: list[Array] = []
        # Likewise their gradients, for a layer that sets them by itself and does not give them from `backward`.
        self.param_diffs: list[Array] = []

    @abstractmethod
    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        """Check the layer, once, and give the shapes of its tops before any data has flowed."""

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape] | None:
        """The tops' shapes for new bottom shapes, or None if they stay as they last were."""
        return None

    @abstractmethod
    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        """The tops, of any shapes. The caller may keep them, and writes to neither them nor the bottoms."""

    @classmethod
    def batches_ahead(cls, layer: Layer) -> int:
        """How many batches a data source keeps ready, besides the one in use."""
        return 0

    def assumed_shapes(self, first: Shape) -> list[Shape]:
        """For a data layer whose data set is not opened: its tops' shapes, given the first. Labels follow the batch."""
        return [first, *[first[:1]] * (len(self.layer.tops) - 1)]

    def prefetched(self) -> list[Array] | None:
        """The very tops that the next `forward` will give, or [] if not ready yet. None if it never reads ahead."""
        return None

    def backward(
        self, top_diffs: Sequence[Array], bottoms: Sequence[Array], wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        """The gradient of each bottom, then of each param. None, or a short list, means no gradient."""
        return []

    def position(self) -> dict[str, Any]:
        """JSON data from which `seek` carries on exactly. It counts batches consumed, not prefetched."""
        return {}

    def seek(self, position: dict[str, Any]) -> None:  # noqa: B027
        """Carry on from an earlier `position`."""

    def reseed(self, context: HostContext) -> None:
        """Draw with the context's seed from now on, without moving in the data."""
        self.context = context

    def constant_tops(self) -> dict[str, float]:
        """The tops that in Caffe are filled once, with this number, and then keep what a script writes to them."""
        return {}

    def replace_blobs(self, blobs: Mapping[str, Array]) -> None:  # noqa: B027
        """Called before `backward` with those of the layer's `backward_reads` that have changed since `forward`."""

    def overwritten_bottoms(self) -> dict[str, Array]:
        """The bottoms, other than its tops, that the last `forward` or `backward` changed. Other layers see that."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Release files and threads."""
