"""The order of the passes: from a parsed file to layers, and from a unit of layers to a program."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from caffec import proto
from caffec.compiler.autodiff.commit import commit
from caffec.compiler.autodiff.differentiate import differentiate
from caffec.compiler.autodiff.tape import recorded_layers
from caffec.compiler.autodiff.update import add_update
from caffec.compiler.lowering.in_place import update_in_place
from caffec.compiler.lowering.layouts import assign_layouts
from caffec.compiler.lowering.lower import lower
from caffec.compiler.lowering.partition import partition
from caffec.compiler.net.allow_winograd import allow_winograd
from caffec.compiler.net.expand import expand
from caffec.compiler.net.filter_layers import filter_layers
from caffec.compiler.net.find_aliases import find_aliases
from caffec.compiler.net.insert_splits import insert_splits
from caffec.compiler.net.select_engines import select_engines
from caffec.compiler.optimisation.fold import fold
from caffec.compiler.optimisation.fuse import fuse
from caffec.compiler.optimisation.fuse_bias import fuse_bias
from caffec.compiler.optimisation.fuse_casts import fuse_casts
from caffec.compiler.optimisation.fuse_moments import fuse_moments
from caffec.compiler.optimisation.fuse_sums import fuse_sums
from caffec.compiler.optimisation.hoist import hoist
from caffec.compiler.optimisation.idioms import rewrite_idioms
from caffec.compiler.optimisation.move_masks import move_masks
from caffec.compiler.optimisation.narrow import narrow
from caffec.compiler.optimisation.quantise import quantise
from caffec.compiler.optimisation.share_casts import share_casts
from caffec.compiler.optimisation.simplify import simplify
from caffec.compiler.passes import Job
from caffec.diagnostics import InternalError
from caffec.garbage import collection_paused
from caffec.grammar.upgrade import upgrade_net
from caffec.ir.description import NetInfo
from caffec.ir.graph import Graph
from caffec.ir.kernels import KernelTable
from caffec.ir.net import LayerGraph, NetState
from caffec.ir.options import Options
from caffec.ir.printer import net_text, program_text
from caffec.ir.program import Function, Program, Shapes
from caffec.ir.sizes import SizeTrace, symbolic
from caffec.ir.specialise import preparation, specialise
from caffec.ir.types import Shape
from caffec.ir.unit import Unit
from caffec.proto import Document, Message

# These see the one graph that there is until `hoist` splits off the preparation...
_WHOLE_PASSES = [
    expand,
    differentiate,
    add_update,
    commit,
    rewrite_idioms,
    move_masks,
    simplify,
    quantise,
    fold,
    fuse_bias,
    narrow,
    lower,
    share_casts,
    hoist,
]
# ...and these see each half.
_HALF_PASSES = [fuse, fuse_moments, fuse_casts, partition, fuse_sums, assign_layouts, update_in_place]

PASS_NAMES = [
    "parse",
    "upgrade",
    "filter",
    "splits",
    "engines",
    *(each.name for each in _WHOLE_PASSES + _HALF_PASSES),
]

# Called after each pass with its name and a function that prints the IR.
Observer = Callable[[str, Callable[[], str]], None]


def ignore_passes(name: str, text: Callable[[], str]) -> None:
    pass


@collection_paused()
def build_layers(
    document: Document, state: NetState, table: KernelTable, observe: Observer = ignore_passes
) -> LayerGraph:
    observe("parse", lambda: proto.to_text(document.message))
    upgraded = upgrade_net(document)
    observe("upgrade", lambda: proto.to_text(upgraded.message))
    net = filter_layers(upgraded, state)
    observe("filter", lambda: net_text(net))
    insert_splits(net)
    observe("splits", lambda: net_text(net))
    select_engines(net, table)
    allow_winograd(net)
    find_aliases(net)
    observe("engines", lambda: net_text(net))
    return net


@dataclass(eq=False)
class Compiler:
    """Compiles units of one net."""

    info: NetInfo
    table: KernelTable
    options: Options
    solver: Message | None = None
    ranks: int = 1
    observe: Observer = ignore_passes

    @collection_paused()
    def compile(self, unit: Unit, free: Container[int] = ()) -> Program:
        """A program for the unit. As far as it can, it also suits other sizes along the `free` axes of its shapes."""
        trace, graph = SizeTrace(), Graph(self.options.dtype)
        traced = unit.map_shapes(lambda shape: tuple(trace.input(n, axis in free) for axis, n in enumerate(shape)))
        job = Job(self.info, traced, self.table, self.options, self.solver, self.ranks)
        title = f"{self.info.net.state.phase} {unit.mode}"
        for each in _WHOLE_PASSES + _HALF_PASSES:
            each.run(graph, job)
            if job.prepare and each in _HALF_PASSES:
                each.run(job.prepare, job)
            if each is not update_in_place:
                self.observe(each.name, lambda: program_text(graph, job.prepare, title))
        prepare = job.prepare or Graph(graph.dtype)
        program = Program(
            graph.dtype,
            trace.rule(),
            Function.of(graph, bool(free)),
            Function.of(prepare, bool(free)),
            graph.constants | prepare.constants,
            symbolic(tuple(graph.checks.items())),
            symbolic(Shapes(tuple((name, x.shape) for name, x in job.blobs.items()), recorded_layers(graph, job))),
            self.options.optimize,
            bool(free),
        )
        self.observe(update_in_place.name, lambda: listing(program, unit, title))
        return program

    def blob_shapes(self, unit: Unit) -> dict[str, Shape]:
        """What a forward unit would give its blobs. It is expanded, and compiled no further."""
        job = Job(self.info, unit, self.table, self.options)
        expand.run(Graph(self.options.dtype), job)
        return {name: value.shape for name, value in job.blobs.items()}


def listing(program: Program, unit: Unit, title: str) -> str:
    """The program at the sizes of the unit that it was compiled for, with its buffers."""
    specialised = specialise(program, unit.sizes)
    if specialised is None:
        raise InternalError("a program does not suit its own sizes")
    return program_text(specialised.graph, preparation(program), title)
