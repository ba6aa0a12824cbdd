"""Runs units of one net: finds their programs, links them to memory, and keeps the most recent."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike

from caffec.backends import Device
from caffec.diagnostics import InternalError
from caffec.garbage import collection_paused
from caffec.ir.description import NetInfo
from caffec.ir.graph import Graph, Kind, Node, Port, Value
from caffec.ir.program import Program, Shapes
from caffec.ir.specialise import preparation
from caffec.ir.types import Array
from caffec.ir.unit import Unit
from caffec.ir.verifier import verify_interface, verify_kernels, verify_memory, verify_preparation
from caffec.runtime import footprint, interrupts
from caffec.runtime.eviction import LinkedPrograms
from caffec.runtime.linking import Caller, Main, Preparation
from caffec.runtime.programs import Programs
from caffec.runtime.shortcut import Shortcut
from caffec.runtime.variables import Clock, Variable
from caffec.runtime.weights import Weights

# Of Python's objects.
_BYTES_PER_NODE = 1500


@dataclass(eq=False, slots=True)
class _Entry:
    program: Program
    graph: Graph
    shapes: Shapes
    # Kept even while the entry is not linked, since they hold the packed weights.
    variables: dict[Port, Variable]
    preparation: Preparation | None = None
    main: Main | None = None
    linked_at: int = -1

    @property
    def nbytes(self) -> int:
        return len(self.graph.nodes) * _BYTES_PER_NODE + (self.main.nbytes if self.main else 0)


class Executor:
    def __init__(self, info: NetInfo, programs: Programs, device: Device, weights: Weights) -> None:
        # While this is a dict, each run adds its kernels' seconds to it.
        self.timings: dict[Node, float] | None = None
        self._info = info
        self._programs = programs
        self._device = device
        self._weights = weights
        self._linked: LinkedPrograms[_Entry] = LinkedPrograms()
        self._entries = self._linked.entries
        self._preparations: weakref.WeakValueDictionary[Program, Preparation] = weakref.WeakValueDictionary()
        # Named by content, so that programs share them; they go with the last program that uses them.
        self._by_content: weakref.WeakValueDictionary[Port, Variable] = weakref.WeakValueDictionary()
        # Programs run one at a time and keep nothing in the arena, so one serves them all.
        self._arena = device.allocate(0)

    def run(
        self,
        unit: Unit,
        inputs: Mapping[Port, ArrayLike],
        call: Caller,
        meanwhile: Callable[[], None] | None,
        destinations: Mapping[Port, Array],
    ) -> tuple[dict[Port, Array], Graph, Shapes]:
        """Gives the outputs that are not variables: in their `destinations` if they fit, or else as new arrays.

        `meanwhile` is called once the device has its work, before the wait for the results.
        """
        entry = self._entries.get(unit)
        if entry is None or entry.main is None or entry.linked_at != Clock.latest_move:
            entry = self.link(unit)
        self._entries.move_to_end(unit)
        main, prepared = entry.main, entry.preparation
        if main is None:
            raise InternalError("a program was not linked")
        if prepared and prepared.is_stale():
            with interrupts.released(), self._programs.distrusting(entry.program):
                prepared.link(self._arena)
            prepared.run()
        return main.run(inputs, destinations, call, meanwhile, self.timings), entry.graph, entry.shapes

    def shortcut(self, unit: Unit, feed: Mapping[str, Array], observe: Sequence[str]) -> Shortcut | None:
        """For a unit that has just run, if its program takes nothing but the feed, and gives nothing but blobs."""
        entry = self._entries[unit]
        inputs = [(name, Port(Kind.BLOB, name), array.shape, array.dtype) for name, array in feed.items()]
        outputs = [(name, Port(Kind.BLOB, name)) for name in observe]
        takes = {port for port in entry.graph.inputs if not port.is_variable}
        fed, observed = {each[1] for each in inputs}, {port for _, port in outputs}
        if entry.main is None or not takes <= fed or entry.graph.outputs.keys() != observed:
            return None
        return Shortcut(entry.main, entry.preparation, entry.linked_at, inputs, outputs)

    @collection_paused()
    def link(self, unit: Unit) -> _Entry:
        """Do what the unit's first run begins with."""
        if unit not in self._entries:
            program, (graph, shapes) = self._programs.find(unit)
            self._verify(program, graph, lambda: verify_interface(graph, shapes, unit, self._info))
            self._linked.add(unit, _Entry(program, graph, shapes, {}))
        entry = self._entries[unit]
        with (
            self._programs.distrusting(entry.program),
            footprint.explaining(self._info, self._programs.options, entry.graph),
        ):
            self._link(entry)
        return entry

    def trim(self) -> None:
        """Drop the programs that were used longest ago, until the rest hold little enough. Call it between passes."""
        self._linked.trim(self._arena.size)

    def _verify(self, program: Program, graph: Graph, verify_ports: Callable[[], None]) -> None:
        if self._programs.options.verify_passes or self._programs.is_stored(program):
            with self._programs.distrusting(program):
                verify_kernels(graph, self._programs.table)
                verify_ports()
        if self._programs.options.verify_passes:
            verify_memory(graph)

    def _link(self, entry: _Entry) -> None:
        program, graph = entry.program, entry.graph
        prepared = entry.preparation or self._preparations.get(program)
        prepare = prepared.graph if prepared else preparation(program)
        size = max(graph.arena_size, prepare.arena_size)
        if size > self._arena.size or not (prepared or entry.variables):
            footprint.check_memory(self._info, self._programs.options, (prepare, graph))
        if not prepared:
            self._verify(program, prepare, lambda: verify_preparation(prepare, self._info))
        if size > self._arena.size:
            self._grow_arena(size)
        entry.variables = self.find_variables(graph)
        if entry.main is None or entry.main.has_moved(entry.variables.__getitem__):
            entry.main = None
            # Generating kernels can take seconds.
            with interrupts.released():
                entry.main = Main(self._device, graph, entry.variables, self._arena)
        if prepare.nodes and not (prepared and prepared.checked_at == Clock.latest_move):
            variables = self.find_variables(prepare)
            if prepared is None or prepared.has_moved(variables.__getitem__):
                prepared = self._preparations[program] = Preparation(self._device, prepare, variables)
            prepared.checked_at = Clock.latest_move
        entry.preparation, entry.linked_at = prepared, Clock.latest_move

    def _grow_arena(self, size: int) -> None:
        """The old arena goes first, so that the two never exist together."""
        self._arena = self._device.allocate(0)
        for entry in self._entries.values():
            entry.main = None
            if entry.preparation:
                entry.preparation.unlink(self._arena)
        self._arena = self._device.allocate(size)

    def find_variables(self, graph: Graph) -> dict[Port, Variable]:
        """Those that the graph reads or writes. Constants and derived ones last only while somebody holds them."""
        found = {}
        for port, value in [*graph.inputs.items(), *graph.outputs.items()]:
            if port.is_variable:
                variable = found[port] = self._find(graph, port, value)
                if variable.dtype != value.dtype or variable.memory.size < value.nbytes:
                    raise InternalError(f"the {port.kind} {port.name} has another type or size")
        return found

    def _find(self, graph: Graph, port: Port, value: Value) -> Variable:
        if port.kind not in (Kind.CONSTANT, Kind.DERIVED):
            return self._weights.variable(port, value.shape, value.dtype)
        variable = self._by_content.get(port)
        if variable is None:
            variable = Variable(self._device, value.shape, value.dtype)
            if port.kind is Kind.CONSTANT:
                variable.write(graph.constants[port])
            self._by_content[port] = variable
        return variable
