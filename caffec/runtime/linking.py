"""A specialised graph, linked to the memory of its variables and of the arena, ready to run."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from caffec.backends import Device, Executable, Memory
from caffec.backends.base import Readback
from caffec.backends.images import ByteImages
from caffec.diagnostics import InternalError
from caffec.ir.graph import Graph, Kind, Node, Port, Storage, Value
from caffec.ir.opset import HostCall
from caffec.ir.types import ITEMSIZES, Array, numpy_type
from caffec.runtime.variables import Checkpoint, Clock, Variable, Writes, note_changes

# Given a host call and its operands, gives its results but the last.
Caller = Callable[[HostCall, list[Array]], Sequence[Array]]
# While a preparation runs, about this much of a mapped file is in memory.
_MAPPED_BYTES_AT_ONCE = 2 << 20
# A larger result goes straight to the caller's array, since a second copy would cost more than a wait.
_MAX_READBACK_BYTES = 256 << 10


class _Transfer:
    """Moves a dense value between the host and its place on the device."""

    def __init__(self, value: Value, memory: Memory, offset: int) -> None:
        self._shape, self._dtype = value.shape, numpy_type(value.dtype)
        self._memory, self._offset = memory, offset + value.layout.offset * ITEMSIZES[value.dtype]
        self._view = memory.host_view(self._offset, self._shape, self._dtype)
        self._nbytes = value.nbytes
        self._source: Memory | Readback = memory
        self._place = self._offset

    def write(self, numbers: ArrayLike) -> None:
        if self._view is not None:
            self._view[...] = numbers
        elif isinstance(numbers, ByteImages) and numbers.shape == self._shape and numbers.mean.dtype == self._dtype:
            self._memory.write_images(self._offset, numbers)
        else:
            self._memory.write(self._offset, np.asarray(numbers, self._dtype).reshape(self._shape))

    def read(self, destination: Array | None = None) -> Array:
        if destination is not None and math.prod(self._shape) <= destination.size:
            array = destination[: math.prod(self._shape)].reshape(self._shape)
        elif self._view is not None:
            return self._view.copy()
        else:
            array = np.empty(self._shape, self._dtype)
        self._source.read(self._place, array)
        return array

    @property
    def span(self) -> tuple[Memory, int, int]:
        return self._memory, self._offset, self._nbytes

    def read_from(self, readback: Readback, place: int) -> None:
        self._source, self._place = readback, place


class _Redirection:
    """Has kernels use the host's own array for a large input or output, where a `_Transfer` would copy it."""

    def __init__(self, executable: Executable, value: Value) -> None:
        self._executable, self._storage = executable, value.storage
        self._shape, self._dtype, self._size = value.shape, numpy_type(value.dtype), value.size

    def lend(self, numbers: ArrayLike) -> Array:
        """Gives the array that must outlast the run."""
        array = np.ascontiguousarray(numbers, self._dtype).reshape(self._shape)
        if not array.flags.aligned:
            array = array.copy()
        self._executable.redirect(self._storage, array)
        return array

    def receive(self, destination: Array | None) -> Array:
        """Gives the array that the run will fill."""
        if destination is not None and self._size <= destination.size and destination.dtype == self._dtype:
            array = destination[: self._size].reshape(self._shape)
        else:
            array = np.empty(self._shape, self._dtype)
        self._executable.redirect(self._storage, array)
        return array


class _Linked:
    def __init__(self, graph: Graph, variables: Mapping[Port, Variable], arena: Memory) -> None:
        self.arena = arena
        self.variables = variables
        self._memories = {port: variable.memory for port, variable in variables.items()}

    def has_moved(self, find: Callable[[Port], Variable]) -> bool:
        return any(find(port).memory is not memory for port, memory in self._memories.items())

    def _locate(self, storage: Storage) -> tuple[Memory, int]:
        return (self._memories[storage.variable], 0) if storage.variable else (self.arena, storage.offset)


def _no_call(call: HostCall, operands: list[Array]) -> Sequence[Array]:
    raise InternalError("a program calls a host layer, and nobody serves it")


class Main(_Linked):
    """Stretches of kernels, with host calls between them."""

    def __init__(self, device: Device, graph: Graph, variables: Mapping[Port, Variable], arena: Memory) -> None:
        for variable in variables.values():
            variable.make_resident()
        super().__init__(graph, variables, arena)
        written = {port: variables[port] for port in graph.outputs if port.is_variable and port.kind is not Kind.TAPE}
        self._changed = list(written.values())
        # What is derived needs no checkpoint: it goes stale when its sources are restored.
        protected = [variable for port, variable in written.items() if port.kind is not Kind.DERIVED]
        self._protected = Writes(protected, device) if protected else None
        self._parts: list[Executable | tuple[Node[HostCall], list[_Transfer], list[_Transfer]]] = []
        for are_calls, group in itertools.groupby(graph.nodes, key=lambda node: isinstance(node.op, HostCall)):
            nodes: list[Node[HostCall]] = list(group)  # type: ignore[arg-type]
            if are_calls:
                self._parts += [(x, [*map(self._transfer, x.inputs)], [*map(self._transfer, x.outputs)]) for x in nodes]
            else:
                self._parts.append(device.load(nodes, self._locate))
        self.nbytes = sum(part.nbytes for part in self._parts if isinstance(part, Executable))
        inputs, outputs = (
            {port: x for port, x in ports.items() if not port.is_variable} for ports in (graph.inputs, graph.outputs)
        )
        redirections = self._redirections([*inputs.values(), *outputs.values()])
        self._inputs, self._outputs = (
            [(port, self._transfer(x)) for port, x in ports.items() if x not in redirections]
            for ports in (inputs, outputs)
        )
        self._lent, self._received = (
            [(port, redirections[x]) for port, x in ports.items() if x in redirections] for ports in (inputs, outputs)
        )
        small = [transfer for port, transfer in self._outputs if 0 < outputs[port].nbytes <= _MAX_READBACK_BYTES]
        if len(small) > 1 and (readback := device.readback([transfer.span for transfer in small])):
            self._parts.append(readback)
            for place, transfer in enumerate(small):
                transfer.read_from(readback, place)

    def run(
        self,
        inputs: Mapping[Port, ArrayLike],
        destinations: Mapping[Port, Array] = {},
        call: Caller = _no_call,
        meanwhile: Callable[[], None] | None = None,
        timings: dict[Node, float] | None = None,
    ) -> dict[Port, Array]:
        """Gives the outputs that are not variables. Inputs that the graph lacks are ignored."""
        lent, results = [], {}
        for port, transfer in self._inputs:
            transfer.write(inputs[port])
        for port, redirection in self._lent:
            lent.append(redirection.lend(inputs[port]))
        for port, redirection in self._received:
            results[port] = redirection.receive(destinations.get(port))
        if self._protected:
            Checkpoint.protect_writes(self._protected)
        try:
            for part in self._parts:
                if isinstance(part, tuple):
                    _call(*part, call, timings)
                elif timings is None:
                    part.run()
                else:
                    _add_timings(timings, part.run_timed().items())
        finally:
            if self._changed:
                note_changes(self._changed)
        if meanwhile:
            meanwhile()
        for port, transfer in self._outputs:
            results[port] = transfer.read(destinations.get(port))
        return results

    def _redirections(self, ends: Sequence[Value]) -> dict[Value, _Redirection]:
        """For those that have a storage to themselves. With a host call, Python might change them midway."""
        if len(self._parts) != 1 or not isinstance(only := self._parts[0], Executable):
            return {}
        users = Counter(x.storage for x in ends)
        whole = (x for x in ends if users[x.storage] == 1 and x.nbytes == x.storage.size and not x.storage.variable)
        return {x: _Redirection(only, x) for x in whole if only.can_redirect(x.storage)}

    def _transfer(self, value: Value) -> _Transfer:
        return _Transfer(value, *self._locate(value.storage))


def _call(
    node: Node[HostCall],
    operands: list[_Transfer],
    results: list[_Transfer],
    call: Caller,
    timings: dict[Node, float] | None,
) -> None:
    start = time.perf_counter()
    arrays = call(node.op, [transfer.read() for transfer in operands])
    for transfer, array in zip(results, arrays, strict=False):
        transfer.write(array)
    results[-1].write(1)
    if timings is not None:
        _add_timings(timings, [(node, time.perf_counter() - start)])


def _add_timings(timings: dict[Node, float], more: Iterable[tuple[Node, float]]) -> None:
    for node, seconds in more:
        timings[node] = timings.get(node, 0.0) + seconds


class Preparation(_Linked):
    """Derives variables, such as packed weights, from others. It is linked only when it has to run."""

    def __init__(self, device: Device, graph: Graph, variables: Mapping[Port, Variable]) -> None:
        super().__init__(graph, variables, device.allocate(0))
        self.graph = graph
        # `Clock.latest_move` when its variables were last found to be where they were.
        self.checked_at = -1
        self._device = device
        self._fresh_until: float = -1
        self._is_constant = all(port.kind is Kind.CONSTANT for port in graph.inputs)
        self._writes = [variables[port] for port in graph.outputs]
        sources = {value: {variables[port]} for port, value in graph.inputs.items()}
        for node in graph.nodes:
            sources.update(dict.fromkeys(node.outputs, set[Variable]().union(*map(sources.__getitem__, node.inputs))))
        self._derivations = [(variables[port], source) for port, x in graph.outputs.items() for source in sources[x]]
        self._stretches: list[tuple[Executable, list[Variable]]] = []

    def is_stale(self) -> bool:
        """Whether anything that it writes is older than what it is made of. An update may have written both."""
        now = Clock.latest
        if now <= self._fresh_until:
            return False
        for derived, source in self._derivations:
            if derived.changed_at < source.changed_at or not derived.changed_at:
                return True
        self._fresh_until = math.inf if self._is_constant else now
        return False

    def link(self, arena: Memory) -> None:
        if self._stretches and arena is self.arena:
            return
        self.arena, stretches = arena, []
        nodes: list[Node] = []
        mapped: dict[Variable, None] = {}
        for node in self.graph.nodes:
            nodes.append(node)
            read = (self.variables[x.storage.variable] for x in node.inputs if x.storage.variable)
            mapped.update((variable, None) for variable in read if variable.is_mapped and node.engine)
            if sum(each.memory.size for each in mapped) > _MAPPED_BYTES_AT_ONCE or node is self.graph.nodes[-1]:
                stretches.append((self._device.load(nodes, self._locate), list(mapped)))
                nodes, mapped = [], {}
        self._stretches = stretches

    def unlink(self, nothing: Memory) -> None:
        self.arena, self._stretches = nothing, []

    def run(self) -> None:
        for executable, mapped in self._stretches:
            for variable in mapped[:1]:
                variable.check_file()
            executable.run()
            for variable in mapped:
                variable.release_pages()
        note_changes(self._writes)
