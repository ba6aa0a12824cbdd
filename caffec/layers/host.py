"""Layers that run as Python between compiled ranges: data sources, and those whose shapes depend on data."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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


class HostLayer(ABC):
    """One instance serves one layer of one net."""

    def __init__(self, layer: Layer, context: HostContext) -> None:
        self.layer = layer
        self.context = context
        # Learnable blobs, if `setup` makes any. The runtime then replaces them with the live weights.
        self.params: list[Array] = []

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

    def upcoming(self) -> list[Array] | None:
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

    def overwritten_bottoms(self) -> dict[str, Array]:
        """The bottoms that the last `forward` changed although they are not its tops. Later layers see that."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Release files and threads."""
