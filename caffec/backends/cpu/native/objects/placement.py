"""Places a specialised program and its weights in an image."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.loader import make_schedule
from caffec.backends.cpu.native.objects.image import Copy, Image, LinkedJob
from caffec.backends.cpu.native.schedule import references
from caffec.backends.cpu.native.scheduler import job_words
from caffec.backends.cpu.native.threads import useful_threads
from caffec.diagnostics import InternalError
from caffec.ir.graph import RANDOM_KEY, Graph, Kind, Node, Port, Storage, Value, row_count
from caffec.ir.kernels import needs_kernel
from caffec.ir.types import ITEMSIZES, Array

# Weights that grow by more than this when prepared, as Winograd's filters do, are stored as they are.
_MAX_GROWTH = 1.5


class Program(NamedTuple):
    main: Graph
    prepare: Graph
    # Of the variables of both, once the preparation has run; and of the blobs that are the same in every run.
    contents: Mapping[Port, Array]
    inputs: Sequence[str]
    outputs: Sequence[str]


class Input(NamedTuple):
    """Kernels read it where the caller has it."""

    # Of a table with a row for each word of the job that points into it: the word's number, and the offset.
    references: int
    count: int
    # If it is an output too, its place in the arena, and its bytes.
    copy_to: int = 0
    nbytes: int = 0


class Output(NamedTuple):
    address: int
    size: int
    # If only its first rows count: the address of their number, and the floats in each.
    rows: int = 0
    row_size: int = 0


class Interface(NamedTuple):
    """What the entry points need to know. The address of something that the net does not have is 0."""

    inputs: Sequence[Input]
    outputs: Sequence[Output]
    # Made before each run, since the arena keeps nothing.
    constants: Sequence[Copy]
    random_key: int
    # Floats that are above -inf if the data was bad.
    checks: Sequence[int]
    # The first runs once for each instance.
    setup: LinkedJob | None
    job: LinkedJob | None
    useful_threads: int


def place(program: Program, image: Image) -> Interface:
    main, contents = program.main, program.contents
    late = _prepared_late(program.prepare)
    places = {value.storage.variable: image.reserve(value.storage.size) for node in late for value in node.outputs}
    places.update((port, image.variable(contents[port])) for port in main.outputs if port.is_variable)
    arena = image.reserve(main.arena_size)

    def locate(storage: Storage) -> int:
        if storage.variable is None:
            return arena + storage.offset
        if storage.variable not in places:
            places[storage.variable] = image.store(contents[storage.variable])
        return places[storage.variable]

    def start(value: Value) -> int:
        return locate(value.storage) + value.layout.offset * ITEMSIZES[value.dtype]

    def given(name: str) -> Input:
        value = main.inputs.get(Port(Kind.BLOB, name))
        if value and any(value.storage is each.storage for each in main.outputs.values()):
            return Input(0, 0, start(value), value.nbytes)
        if not (value and schedule and value.storage in schedule.buffers):
            return Input(0, 0)
        table = np.column_stack(references(job_words(schedule)[0], schedule.buffers.index(value.storage)))
        return Input(image.store(table), len(table))

    def output(name: str) -> Output:
        value, rows = main.outputs[Port(Kind.BLOB, name)], main.outputs.get(row_count(name))
        return Output(start(value), value.size, *((start(rows), value.shape[-1]) if rows else ()))

    constants = [
        Copy(start(value), image.store(np.ascontiguousarray(contents[port])), value.nbytes)
        for port, value in main.inputs.items()
        if port.kind is Kind.BLOB and port in contents
    ]
    nodes = _kernel_nodes(main)
    for node in nodes:
        if node.engine != native.name:
            raise InternalError(f"no machine code runs {node.op}")
    setup, schedule = (make_schedule(x, image.target, image.max_threads) if x else None for x in (late, nodes))
    return Interface(
        [given(name) for name in program.inputs],
        [output(name) for name in program.outputs],
        constants,
        start(main.inputs[RANDOM_KEY]) if RANDOM_KEY in main.inputs else 0,
        [start(main.outputs[port]) for port in main.checks],
        setup and image.link(setup, locate),
        schedule and image.link(schedule, locate),
        useful_threads(schedule, image.max_threads) if schedule else 1,
    )


def _kernel_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if needs_kernel(node) and node.outputs[0].size]


def _prepared_late(prepare: Graph) -> list[Node]:
    """The nodes that are left for each instance to run, because their results would swell the file."""
    read = {value.storage for node in prepare.nodes for value in node.inputs}
    return [
        node
        for node in _kernel_nodes(prepare)
        if node.engine == native.name
        and all(value.storage.variable for value in node.inputs)
        and all(value.storage.variable and value.storage not in read for value in node.outputs)
        and sum(x.nbytes for x in node.outputs) > _MAX_GROWTH * sum(x.storage.size for x in node.inputs)
    ]
