"""Runs units of one net: compiles them, keeps the most recent, and binds them to memory."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from caffec.backends import Device, Executable, Memory
from caffec.compiler.pipeline import Compiler
from caffec.compiler.unit import Unit
from caffec.diagnostics import InternalError
from caffec.garbage import collection_paused
from caffec.ir.graph import Graph, Kind, Node, Port, Storage, Value
from caffec.ir.program import Program, Shapes
from caffec.ir.specialise import preparation, specialise
from caffec.ir.types import Array, Shape
from caffec.ir.verifier import verify_kernels, verify_memory
from caffec.runtime.footprint import check_memory
from caffec.runtime.variables import Clock, Variable

_PROGRAMS_KEPT = 32


@dataclass(eq=False)
class _Bound:
    """A graph on the device, and the variables that it reads and writes."""

    executable: Executable
    reads: list[Variable]
    writes: list[Variable]
    # The inputs that each run is given.
    fed: list[tuple[Port, Value]]
    fresh_at: int = -1

    def note_writes(self) -> None:
        for variable in self.writes:
            variable.note_change()

    def refresh(self) -> None:
        """Run, unless what it writes is newer than all that it reads."""
        now = Clock.latest
        if self.fresh_at == now:
            return
        if min(each.changed_at for each in self.writes) <= max(each.changed_at for each in self.reads):
            self.executable.run()
            self.note_writes()
        self.fresh_at = now


@dataclass(eq=False)
class _Entry:
    graph: Graph
    preparation: Graph
    shapes: Shapes
    main: _Bound | None = None
    prepare: _Bound | None = None
    # Keeps the program's constant and derived variables alive, even while it is not bound.
    variables: dict[Port, Variable] = field(default_factory=dict)


class Executor:
    def __init__(self, compiler: Compiler, device: Device, variable: Callable[[Port, Shape], Variable]) -> None:
        self.compiler = compiler
        self.device = device
        # While this is a dict, each run adds its kernels' seconds to it.
        self.timings: dict[Node, float] | None = None
        self._variable = variable
        self._programs: dict[Unit, list[Program]] = {}
        self._entries: OrderedDict[Unit, _Entry] = OrderedDict()
        # Named by content, so that programs share them; they go with the last program that uses them.
        self._by_content: weakref.WeakValueDictionary[Port, Variable] = weakref.WeakValueDictionary()
        # Programs run one at a time and keep nothing in the arena, so one serves them all.
        self._arena = device.allocate(0)

    def shapes(self, unit: Unit) -> Shapes:
        return self._entry(unit).shapes

    def _specialised(self, unit: Unit) -> _Entry:
        programs = self._programs.setdefault(unit.map_shapes(lambda shape: (0,) * len(shape)), [])
        for program in [*programs, None]:
            if program is None:
                programs.append(program := self.compiler.compile(unit, (0, *range(2, 32)) if programs else ()))
            if found := specialise(program, unit.sizes):
                entry = _Entry(found.graph, preparation(program), found.shapes)
                for graph in (entry.graph, entry.preparation) if self.compiler.options.verify_passes else ():
                    verify_kernels(graph, self.compiler.table)
                    verify_memory(graph)
                return entry
        raise InternalError("a program does not suit its own sizes")

    def run(
        self, unit: Unit, inputs: Mapping[Port, ArrayLike], meanwhile: Callable[[], None] | None = None
    ) -> dict[Port, Array]:
        """Gives the outputs that are not variables, as new arrays. Inputs that the program lacks are ignored.

        `meanwhile` is called once the device has its work, before the wait for the results.
        """
        entry = self._entry(unit)
        main = entry.main or self._bind_entry(entry)
        if entry.prepare:
            entry.prepare.refresh()
        for port, value in main.fed:
            self._arena.write(value.storage.offset, np.asarray(inputs[port], value.dtype).reshape(value.shape))
        for variable in main.writes:
            variable.expect_change()
        if self.timings is None:
            main.executable.run()
        else:
            for node, seconds in main.executable.run_timed().items():
                self.timings[node] = self.timings.get(node, 0.0) + seconds
        main.note_writes()
        if meanwhile:
            meanwhile()
        return self._outputs(entry)

    def bind(self, unit: Unit) -> None:
        """Do ahead of time what the unit's first run would begin with."""
        self._bind_entry(self._entry(unit))

    def unbind(self) -> None:
        """Bind each program afresh when it next runs, because a variable or the arena has been replaced."""
        for entry in self._entries.values():
            entry.main = entry.prepare = None

    def _entry(self, unit: Unit) -> _Entry:
        if unit not in self._entries:
            self._entries[unit] = self._specialised(unit)
            if len(self._entries) > _PROGRAMS_KEPT:
                self._entries.popitem(last=False)
        self._entries.move_to_end(unit)
        return self._entries[unit]

    @collection_paused()
    def _bind_entry(self, entry: _Entry) -> _Bound:
        check_memory(self.compiler, (entry.preparation, entry.graph))
        size = max(entry.graph.arena_size, entry.preparation.arena_size)
        if size > self._arena.size:
            self.unbind()
            # The old arena goes first, so that the two never exist together.
            self._arena = self.device.allocate(0)
            self._arena = self.device.allocate(size)
        entry.prepare = self._bind(entry, entry.preparation) if entry.preparation.nodes else None
        entry.main = self._bind(entry, entry.graph)
        return entry.main

    def _bind(self, entry: _Entry, graph: Graph) -> _Bound:
        def variables(ports: dict[Port, Value]) -> list[Variable]:
            found = {port: self._find(graph, port, value) for port, value in ports.items() if port.is_variable}
            entry.variables.update(found)
            return list(found.values())

        reads, writes = variables(graph.inputs), variables(graph.outputs)
        fed = [(port, value) for port, value in graph.inputs.items() if not port.is_variable]
        return _Bound(self.device.load(graph.nodes, lambda storage: self._locate(entry, storage)), reads, writes, fed)

    def _locate(self, entry: _Entry, storage: Storage) -> tuple[Memory, int]:
        return (entry.variables[storage.variable].memory, 0) if storage.variable else (self._arena, storage.offset)

    def _find(self, graph: Graph, port: Port, value: Value) -> Variable:
        if port.kind not in (Kind.CONSTANT, Kind.DERIVED):
            return self._variable(port, value.shape)
        variable = self._by_content.get(port)
        if variable is None:
            variable = self._by_content[port] = Variable(self.device, value.shape, value.dtype)
            if port.kind is Kind.CONSTANT:
                variable.write(graph.constants[port])
        return variable

    def _outputs(self, entry: _Entry) -> dict[Port, Array]:
        graph = entry.graph
        outputs: dict[Port, Array] = {}
        tape: dict[Value, Array] = {}
        for port, value in graph.outputs.items():
            if port.is_variable:
                continue
            # Only the tape may hold one array twice: users write to the other outputs.
            if port.kind is Kind.TAPE and value in tape:
                outputs[port] = tape[value]
                continue
            array = outputs[port] = np.empty(value.shape, value.dtype)
            memory, offset = self._locate(entry, value.storage)
            memory.read(offset, array)
            if port.kind is Kind.TAPE:
                tape[value] = array
            if port.kind is Kind.CHECK and array > -np.inf:
                check = graph.checks[port]
                raise check.problem(self.compiler.info.net.layers[check.layer], float(array))
        return outputs
