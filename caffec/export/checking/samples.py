"""Random inputs that a net accepts, and random weights under which every layer has something to compute."""

import math
from typing import NamedTuple

import numpy as np

from caffec.compiler.net.expansion import expand_alone
from caffec.ir.description import NetInfo
from caffec.ir.graph import Value
from caffec.ir.opset import Slice
from caffec.ir.types import Array, Shape
from caffec.runtime.net import Net

# In pixels.
_MAX_COORDINATE = 128


class _Indices(NamedTuple):
    limit: int
    # Whether only a part of the blob is indices: the image number that leads each region's corners.
    in_regions: bool


def draw_inputs(info: NetInfo, shapes: dict[str, Shape], generator: np.random.Generator) -> dict[str, Array]:
    """Standard normal numbers, but for the blobs that a layer takes for labels or indices."""
    indices = _find_indices(info) if shapes else {}
    return {name: _draw(shape, indices.get(name), generator) for name, shape in shapes.items()}


def _draw(shape: Shape, indices: _Indices | None, generator: np.random.Generator) -> Array:
    if indices is None:
        return generator.standard_normal(shape)
    limit = max(indices.limit, 1)
    if not indices.in_regions or len(shape) < 2:
        return generator.integers(limit, size=shape)
    regions = np.sort(generator.uniform(0, _MAX_COORDINATE, shape), axis=1)
    regions[:, 0] = generator.integers(limit, size=regions[:, 0].shape)
    return regions


def _find_indices(info: NetInfo) -> dict[str, _Indices]:
    """From the layers that check indices, back through those that have no weights, such as Split and Reshape."""
    found: dict[str, _Indices] = {}
    for index, layer in reversed(list(enumerate(info.net.layers))):
        if layer.engine == "host":
            continue
        passed_on = [found.pop(top) for top in layer.tops if top in found]
        needs = [(name, each) for name in layer.bottoms for each in passed_on if not info.uses[index]]
        graph, expanded = expand_alone(info, index)
        for port, check in graph.checks.items():
            sources = _ancestors(graph.outputs[port])
            indices = _Indices(check.limit, any(value.made_by(Slice) for value in sources))
            needs += [(name, indices) for name, x in zip(layer.bottoms, expanded.bottoms, strict=True) if x in sources]
        for name, indices in needs:
            found[name] = min(indices, found.get(name, indices))
    return found


def _ancestors(value: Value) -> set[Value]:
    seen, stack = set(), [value]
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            stack += value.producer.inputs if value.producer else []
    return seen


def draw_weights(net: Net, seed: int) -> None:
    """In place of the fillers', which in a deploy net are zeros: any kernel gets those right."""
    generator = np.random.default_rng([seed, 1])
    for param in net.info.params:
        if param.owner.engine == "host":
            continue
        if sum(size > 1 for size in param.shape) > 1:
            numbers = generator.standard_normal(param.shape, np.float32) / math.sqrt(math.prod(param.shape[1:]) or 1)
        else:
            # It may be a variance or a count.
            numbers = generator.uniform(0.5, 1.0, param.shape)
        net.weights.assign(param, numbers)
