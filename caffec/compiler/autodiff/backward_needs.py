"""Which layers run backward, and which of their gradients are wanted."""

from collections.abc import Sequence
from dataclasses import dataclass

from caffec.ir.net import LayerGraph

_TRAINABLE, _LOSS = "trainable", "loss"


@dataclass(frozen=True)
class BackwardNeeds:
    layers: list[bool]
    bottoms: list[list[bool]]


def find_backward_needs(net: LayerGraph, trainable: Sequence[bool]) -> BackwardNeeds:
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
