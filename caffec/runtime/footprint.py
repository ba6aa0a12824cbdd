"""Refuses a net that needs more of the host's memory than there is, before any of it is allocated.

The system grants memory that it does not have, and kills the process once that is used.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.cores import usable_memory
from caffec.compiler.pipeline import Compiler
from caffec.diagnostics import Diagnostic
from caffec.ir.graph import Graph, Kind
from caffec.ir.net import Layer
from caffec.runtime.data import sources

_PURPOSES = {Kind.GRADIENT: "gradients", Kind.HISTORY: "solver history", Kind.DERIVED: "prepared weights"}


class _Need(NamedTuple):
    size: int
    purpose: str
    layer: Layer | None


def check_memory(compiler: Compiler, graphs: Sequence[Graph] = ()) -> None:
    """For the net's data batches and weights, and for what a program adds to them. A GPU refuses for itself."""
    needs = list(_batches(compiler))
    if compiler.options.backend == "cpu":
        itemsize = np.dtype(compiler.options.dtype).itemsize
        needs += [_Need(math.prod(param.shape) * itemsize, "weights", param.owner) for param in compiler.info.params]
        if graphs:
            needs += _program_needs(graphs)
    total, limit = sum(need.size for need in needs), usable_memory()
    if total <= limit:
        return
    by_purpose = dict.fromkeys((need.purpose for need in needs), 0)
    for need in needs:
        by_purpose[need.purpose] += need.size
    message = f"needs {_size_text(total)} of memory, but this process may use {_size_text(limit)}"
    layer = max((need for need in needs if need.layer), key=lambda need: need.size, default=needs[0]).layer
    problem = Diagnostic("out-of-memory", f"the net {message}")
    if layer:
        problem = layer.problem("out-of-memory", f"is the largest part of a net that {message}")
    problem.notes = (", ".join(f"{purpose} {_size_text(size)}" for purpose, size in by_purpose.items()),)
    problem.help = "use a smaller batch, input or layer; iter_size adds up the gradients of small batches"
    raise problem


def _batches(compiler: Compiler) -> Iterator[_Need]:
    """The batch in use, and those that are read ahead."""
    itemsize = np.dtype(compiler.options.dtype).itemsize
    for layer, shapes in zip(compiler.info.net.layers, compiler.info.top_shapes, strict=True):
        if layer.type in sources:
            batches = 1 + sources.get(layer.type).batches_ahead(layer)
            yield _Need(batches * sum(map(math.prod, shapes)) * itemsize, "data batches", layer)


def _program_needs(graphs: Sequence[Graph]) -> Iterator[_Need]:
    values = [value for graph in graphs for node in graph.nodes for value in node.outputs]
    largest = max(values, key=lambda value: value.storage.size, default=None)
    owner = largest.producer.role.layer if largest and largest.producer else None
    yield _Need(max(graph.arena_size for graph in graphs), "blobs", owner)
    for port, value in (graphs[-1].inputs | graphs[-1].outputs).items():
        layer = value.producer.role.layer if value.producer else None
        if port.kind is not Kind.PARAM and (port.is_variable or port in graphs[-1].outputs):
            yield _Need(value.nbytes, _PURPOSES.get(port.kind, "blobs"), layer)


def _size_text(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
