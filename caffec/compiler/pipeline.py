"""The order of the passes: from a parsed file to layers, and from a unit of layers to a program."""

from collections.abc import Callable
from dataclasses import dataclass

from caffec import grammar
from caffec.compiler.autodiff.differentiate import differentiate
from caffec.compiler.autodiff.update import add_update
from caffec.compiler.lowering.layouts import assign_layouts
from caffec.compiler.lowering.lower import lower
from caffec.compiler.lowering.memory import plan_memory
from caffec.compiler.net.describe import NetInfo
from caffec.compiler.net.expand import expand
from caffec.compiler.net.filter_layers import filter_layers
from caffec.compiler.net.find_aliases import find_aliases
from caffec.compiler.net.insert_splits import insert_splits
from caffec.compiler.net.select_engines import select_engines
from caffec.compiler.optimisation.fold import fold
from caffec.compiler.optimisation.fuse import fuse
from caffec.compiler.optimisation.hoist import hoist
from caffec.compiler.optimisation.simplify import simplify
from caffec.compiler.unit import Job, Program, Unit
from caffec.garbage import collection_paused
from caffec.grammar import Document
from caffec.grammar.upgrade import upgrade_net
from caffec.ir.graph import Graph
from caffec.ir.kernels import KernelTable
from caffec.ir.net import LayerGraph, NetState
from caffec.ir.options import Options
from caffec.ir.printer import graph_text, net_text
from caffec.ir.verifier import verify, verify_memory
from caffec.proto import Message

# These see the one graph that there is until `hoist` splits off the preparation...
_WHOLE_PASSES = [expand, differentiate, add_update, simplify, fold, lower, hoist]
# ...and these see each half.
_HALF_PASSES = [fuse, assign_layouts, plan_memory]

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
    observe("parse", lambda: grammar.to_text(document.message))
    upgraded = upgrade_net(document)
    observe("upgrade", lambda: grammar.to_text(upgraded.message))
    net = filter_layers(upgraded, state)
    observe("filter", lambda: net_text(net))
    insert_splits(net)
    observe("splits", lambda: net_text(net))
    select_engines(net, table)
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

    @collection_paused()
    def compile(self, unit: Unit, observe: Observer = ignore_passes) -> Program:
        program = Program(Graph(self.options.dtype), Graph(self.options.dtype))
        job = Job(self.info, unit, self.table, self.options, self.solver, program, self.ranks)

        def text() -> str:
            return program_text(program, f"{self.info.net.state.phase} {unit.mode}")

        for each in _WHOLE_PASSES + _HALF_PASSES:
            each.run(program.graph, job)
            if each in _HALF_PASSES:
                each.run(program.prepare, job)
            observe(each.name, text)
        for graph in (program.prepare, program.graph):
            verify(graph)
            verify_memory(graph)
        return program


def program_text(program: Program, title: str) -> str:
    prepare = [graph_text(program.prepare, f"{title} prepare")] if program.prepare.nodes else []
    return "\n".join([*prepare, graph_text(program.graph, title)])
