"""Refuses a net that needs more of the host's memory than there is, before any of it is allocated.

The system grants memory that it does not have, and kills the process once that is used.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from caffec.backends.cpu.cores import usable_memory
from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.description import NetInfo
from caffec.ir.graph import Graph, Kind
from caffec.ir.net import Layer
from caffec.ir.options import Options
from caffec.ir.types import ITEMSIZES
from caffec.layers import layer_types
from caffec.runtime.hosts import host_class

_LAYERS_SHOWN = 5
_PURPOSES = {Kind.GRADIENT: "gradients", Kind.HISTORY: "solver history", Kind.DERIVED: "prepared weights"}


class _Need(NamedTuple):
    size: int
    purpose: str
    layer: Layer | None


def check_memory(info: NetInfo, options: Options, graphs: Sequence[Graph] = ()) -> None:
    """For the net's data batches and weights, and for what a program adds to them. A GPU refuses for itself."""
    needs, limit = _needs(info, options, graphs), usable_memory()
    if sum(need.size for need in needs) > limit:
        raise _out_of_memory(needs, f"this process may use {_size_text(limit)}")


@contextlib.contextmanager
def explaining(info: NetInfo, options: Options, *graphs: Graph) -> Iterator[None]:
    """An allocation may fail all the same, because of what else the process holds."""
    try:
        yield
    except MemoryError:
        raise _out_of_memory(_needs(info, options, graphs), "not that much is left") from None


def _needs(info: NetInfo, options: Options, graphs: Sequence[Graph]) -> list[_Need]:
    itemsize = ITEMSIZES[options.dtype]
    needs = []
    for layer, shapes in zip(info.net.layers, info.top_shapes, strict=True):
        if layer_types.get(layer.type).is_source:
            # The batch in use, and those that are read ahead.
            batches = 1 + host_class(layer).batches_ahead(layer)
            needs.append(_Need(batches * sum(map(math.prod, shapes)) * itemsize, "data batches", layer))
    if options.backend == "cpu":
        needs += [_Need(math.prod(param.shape) * itemsize, "weights", param.owner) for param in info.params]
        needs += _program_needs(graphs) if graphs else ()
    return needs


def _out_of_memory(needs: Sequence[_Need], shortage: str) -> Diagnostic:
    by_purpose: Counter[str] = Counter()
    by_layer: Counter[Layer] = Counter()
    for size, purpose, layer in needs:
        by_purpose[purpose] += size
        if layer:
            by_layer[layer] += size
    message = f"needs {_size_text(by_purpose.total())} of memory, but {shortage}"
    problem, largest = Diagnostic("out-of-memory", f"the net {message}"), by_layer.most_common(_LAYERS_SHOWN)
    if largest:
        problem = largest[0][0].problem("out-of-memory", f"is the largest part of a net that {message}")
    problem.notes = (
        ", ".join(f"{purpose} {_size_text(size)}" for purpose, size in by_purpose.items()),
        "the largest layers: " + ", ".join(f"{quoted(layer.name)} {_size_text(size)}" for layer, size in largest),
    )
    problem.help = "use a smaller batch, input or layer; iter_size adds up the gradients of small batches"
    return problem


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
