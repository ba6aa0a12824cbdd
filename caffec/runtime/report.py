"""Caffe's log lines about a net: how it was set up, and what it gave."""

import logging
import math
from collections.abc import Iterator, Mapping

import numpy as np

from caffec.diagnostics import printable
from caffec.ir.net import LayerGraph
from caffec.ir.types import Array
from caffec.log import logger
from caffec.runtime.net import Net


def log_setup(net: Net) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    lines, memory = [], 0
    for layer, shapes in zip(net.graph.layers, net.info.top_shapes, strict=True):
        lines.append(f"Creating Layer {layer.name}")
        lines += [f"{layer.name} <- {bottom}" for bottom in layer.bottoms]
        named = layer.tops[: len(layer.message.top)]
        lines += [f"{layer.name} -> {top}" + " (in-place)" * (top in layer.in_place_tops) for top in named]
        lines.append(f"Setting up {layer.name}")
        for shape, weight in zip(shapes, layer.loss_weights, strict=True):
            lines.append(f"Top shape: {''.join(f'{size} ' for size in shape)}({math.prod(shape)})")
            if weight:
                lines.append(f"    with loss weight {weight:g}")
            memory += math.prod(shape) * np.dtype(net.options.dtype).itemsize
        # Caffe's figure, the sum of all tops. The memory planner needs less.
        lines.append(f"Memory required for data: {memory}")
    for layer, needed in reversed(list(zip(net.graph.layers, net.info.backward.layers, strict=True))):
        lines.append(f"{layer.name} {'needs' if needed else 'does not need'} backward computation.")
    lines += [f"This network produces output {name}" for name in net.graph.outputs]
    logger.info("%s\nNetwork initialization done.", "\n".join(map(printable, lines)))


def output_lines(net: LayerGraph, blobs: Mapping[str, Array], weighted: bool = True) -> Iterator[str]:
    """`loss = 0.5 (* 1 = 0.5 loss)`, for each element of each output."""
    weights = {top: weight for layer in net.layers for top, weight in zip(layer.tops, layer.loss_weights, strict=True)}
    for name in net.outputs:
        weight = weights[name] if weighted else 0
        for value in blobs[name].reshape(-1).tolist():
            yield f"{printable(name)} = {value:g}" + (f" (* {weight:g} = {weight * value:g} loss)" if weight else "")


def log_outputs(title: str, net: LayerGraph, blobs: Mapping[str, Array]) -> None:
    if logger.isEnabledFor(logging.INFO):
        for number, line in enumerate(output_lines(net, blobs)):
            logger.info("    %s net output #%d: %s", title, number, line)
