"""What is known of a net before any of it runs: its params, its declared shapes, and what runs backward."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from caffec.ir.graph import Kind, Port
from caffec.ir.net import Layer, LayerGraph
from caffec.ir.types import Shape
from caffec.proto import Message

_TRAINABLE, _LOSS = "trainable", "loss"


@dataclass(eq=False)
class Param:
    """One array of weights, however many layers use it. The first of them owns it."""

    key: str
    shape: Shape
    filler: Message | float
    owner: Layer
    # False for statistics, which their layer updates and the solver leaves alone.
    learnable: bool
    multipliers: dict[str, float] = field(default_factory=dict)
    # Whether a layer that uses it gives it a gradient even if it is frozen.
    always_differentiated: bool = False

    @property
    def lr_mult(self) -> float:
        return self.multipliers.get("lr_mult", 1.0) if self.learnable else 0.0

    @property
    def decay_mult(self) -> float:
        return self.multipliers.get("decay_mult", 1.0)

    @functools.cached_property
    def port(self) -> Port:
        return Port(Kind.PARAM, self.key)

    @functools.cached_property
    def gradient_port(self) -> Port:
        return Port(Kind.GRADIENT, self.key)

    def history_port(self, slot: int) -> Port:
        return Port(Kind.HISTORY, f"{self.key}/{slot}")


@dataclass(frozen=True)
class ParamUse:
    """One of a layer's blobs. A PERMISSIVE sharer may see it in another shape than its owner does."""

    param: Param
    shape: Shape
    owned: bool


@dataclass(frozen=True)
class BackwardNeeds:
    layers: list[bool]
    bottoms: list[list[bool]]


@dataclass(eq=False)
class NetInfo:
    net: LayerGraph
    params: list[Param] = field(default_factory=list)
    # These three have an entry for each layer.
    uses: list[list[ParamUse]] = field(default_factory=list)
    bottom_shapes: list[tuple[Shape, ...]] = field(default_factory=list)
    top_shapes: list[tuple[Shape, ...]] = field(default_factory=list)
    # Each blob's last shape, in the order the blobs first appear.
    blob_shapes: dict[str, Shape] = field(default_factory=dict)

    @functools.cached_property
    def backward(self) -> BackwardNeeds:
        return _find_backward_needs(self.net, [any(use.param.lr_mult for use in uses) for uses in self.uses])

    def is_differentiated(self, param: Param) -> bool:
        return param.learnable and bool(param.lr_mult or param.always_differentiated or self.net.force_backward)


def _find_backward_needs(net: LayerGraph, trainable: Sequence[bool]) -> BackwardNeeds:
    """A layer runs backward if it lies on a path from trainable params to a loss."""
    layers = net.layers
    if net.force_backward or not any(any(layer.loss_weights) for layer in layers):
        forced = net.force_backward
        return BackwardNeeds([forced] * len(layers), [[forced] * len(layer.bottoms) for layer in layers])

    # Imported here because it takes longer than compiling most nets for inference.
    import networkx as nx

    flow: nx.DiGraph[int | str] = nx.DiGraph()
    flow.add_nodes_from([_TRAINABLE, _LOSS])
    writer: dict[str, int] = {}
    producers = []
    for index, layer in enumerate(layers):
        producers.append([writer[name] for name in layer.bottoms])
        flow.add_edges_from((producer, index) for producer in producers[index])
        writer.update(dict.fromkeys(layer.written, index))
        if trainable[index]:
            flow.add_edge(_TRAINABLE, index)
        if any(layer.loss_weights):
            flow.add_edge(index, _LOSS)
    after_trainable = nx.descendants(flow, _TRAINABLE)

    wanted = []
    for index, layer in enumerate(layers):
        wanted.append(list(layer.message.propagate_down) or [p in after_trainable for p in producers[index]])
        reached = {producer for producer, wants in zip(producers[index], wanted[index], strict=True) if wants}
        flow.remove_edges_from((producer, index) for producer in set(producers[index]) - reached)
    needed = after_trainable & nx.ancestors(flow, _LOSS)
    return BackwardNeeds(
        [index in needed for index in range(len(layers))],
        [[wants and index in needed for wants in wanted[index]] for index in range(len(layers))],
    )
