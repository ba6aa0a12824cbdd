"""Places a specialised program and its weights in an image."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Word
from caffec.backends.cpu.native.loader import make_schedule
from caffec.backends.cpu.native.objects.image import Copy, Image
from caffec.backends.cpu.native.threads import useful_threads
from caffec.diagnostics import InternalError
from caffec.ir.graph import RANDOM_KEY, Graph, Kind, Node, Port, Storage, Value, row_count
from caffec.ir.kernels import kernel_nodes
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


class Output(NamedTuple):
    address: int
    size: int
    # If only its first rows count: the address of their number, and the floats in each.
    rows: int = 0
    row_size: int = 0


class Cut(NamedTuple):
    """The program, with its tasks cut for some number of threads. Tasks that are too fine cost up to a tenth."""

    job: Word
    # Kernels read inputs where the caller has them. This table has a row for each word that points into one: the
    # word's address, the input's number, and the offset.
    references: Word
    reference_count: Word


class Interface(NamedTuple):
    """What the entry points need to know. The address of something that the net does not have is 0."""

    input_count: int
    # Those that share their storage, each with its number for a source.
    copied_inputs: Sequence[Copy]
    outputs: Sequence[Output]
    # Made before each run, since the arena keeps nothing.
    constants: Sequence[Copy]
    random_key: int
    # Floats that are above -inf if the data was bad.
    checks: Sequence[int]
    # The job that each instance runs once.
    setup: int
    # By rising number of threads. The last has as many as are of use.
    cuts: Mapping[int, Cut]


def place(program: Program, image: Image) -> Interface:
    main, contents, target = program.main, program.contents, image.target
    late, nodes = _prepared_late(program.prepare), kernel_nodes(main.nodes)
    for node in nodes:
        if node.engine != native.name:
            raise InternalError(f"no machine code runs {node.op}")
    places = {value.storage.variable: image.reserve(value.storage.size) for node in late for value in node.outputs}
    places.update((port, image.variable(contents[port])) for port in main.outputs if port.is_variable)
    arena = image.reserve(main.arena_size)
    # The program has dropped those that nothing reads.
    inputs = {n: x for n, name in enumerate(program.inputs) if (x := main.inputs.get(Port(Kind.BLOB, name)))}
    given_out = {value.storage for value in main.outputs.values()}
    in_place = {n: x.storage for n, x in inputs.items() if x.storage not in given_out and x.nbytes == x.storage.size}

    def locate(storage: Storage) -> int:
        if storage.variable is None:
            return arena + storage.offset
        if storage.variable not in places:
            places[storage.variable] = image.store(contents[storage.variable])
        return places[storage.variable]

    def start(value: Value) -> int:
        return locate(value.storage) + value.layout.offset * ITEMSIZES[value.dtype]

    def output(name: str) -> Output:
        value, rows = main.outputs[Port(Kind.BLOB, name)], main.outputs.get(row_count(name))
        return Output(start(value), value.size, *((start(rows), value.shape[-1]) if rows else ()))

    cuts = {} if nodes else {1: Cut(0, 0, 0)}
    for threads in _thread_counts(image.max_threads) if nodes else ():
        schedule = make_schedule(nodes, target, threads)
        if useful_threads(schedule, threads) < threads:
            break
        job, references = image.link(schedule, locate, threads, in_place)
        cuts[threads] = Cut(job, image.words(references), len(references))
    setup = image.link(make_schedule(late, target, max(cuts)), locate, max(cuts))[0] if late else 0
    return Interface(
        len(program.inputs),
        [Copy(start(value), number, value.nbytes) for number, value in inputs.items() if number not in in_place],
        [output(name) for name in program.outputs],
        [
            Copy(start(value), image.store(np.ascontiguousarray(contents[port])), value.nbytes)
            for port, value in main.inputs.items()
            if port.kind is Kind.BLOB and port in contents
        ],
        start(main.inputs[RANDOM_KEY]) if RANDOM_KEY in main.inputs else 0,
        [start(main.outputs[port]) for port in main.checks],
        setup,
        cuts,
    )


def _thread_counts(most: int) -> list[int]:
    return [*(2**power for power in range((most - 1).bit_length())), most]


def _prepared_late(prepare: Graph) -> list[Node]:
    """The nodes that are left for each instance to run, because their results would swell the file."""
    read = {value.storage for node in prepare.nodes for value in node.inputs}
    return [
        node
        for node in kernel_nodes(prepare.nodes)
        if node.engine == native.name
        and all(value.storage.variable for value in node.inputs)
        and all(value.storage.variable and value.storage not in read for value in node.outputs)
        and sum(x.nbytes for x in node.outputs) > _MAX_GROWTH * sum(x.storage.size for x in node.inputs)
    ]
