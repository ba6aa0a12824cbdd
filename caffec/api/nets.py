"""Opens nets and solvers: from a plan's programs where they suit, and otherwise through the compiler."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import secrets
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from caffec import proto
from caffec.backends import backends
from caffec.diagnostics import Diagnostic, warn
from caffec.formats.files import FilePath
from caffec.formats.mapping import spilled
from caffec.formats.plan import CompiledNet, Plan, check_options, check_weights_may_change, saved_options
from caffec.ir.description import NetInfo
from caffec.ir.net import TEST, LayerGraph, NetState
from caffec.ir.options import Options
from caffec.ir.program import StoredProgram
from caffec.ir.serialise import deserialise, have_same_layers, serialise
from caffec.ir.types import Shape
from caffec.ir.verifier import verify_net
from caffec.layers import HostContext, layer_types
from caffec.log import quiet
from caffec.proto import Document, Message
from caffec.runtime.hosts import Hosts
from caffec.runtime.loading import check_weights, read_weight_files
from caffec.runtime.net import Net
from caffec.runtime.programs import MISFITS, Compiler, Programs, damaged_program
from caffec.runtime.weights import check_fillers
from caffec.version import VERSION

if TYPE_CHECKING:
    from caffec.compiler import pipeline
    from caffec.compiler.pipeline import Observer
    from caffec.runtime.training import Settings, Solver

Weights = FilePath | Iterable[FilePath] | None

_MIN_SPILLED_BYTES = 32 << 20


def open_net(
    document: Document,
    state: NetState,
    options: Options,
    *,
    solver: Message | None = None,
    shapes: Mapping[str, Shape] | None = None,
    seed: int | None = None,
    rank: int = 0,
    ranks: int = 1,
    plan: Plan | None = None,
    observe_passes: Observer | None = None,
) -> Net:
    """Check a net and open its data sets. `shapes` overrides what the layers without bottoms declare.

    If the document is that of a `plan`, its programs are used as far as they go.
    """
    table = backends.get(options.backend).kernels(options)
    is_planned = plan and plan.net is document
    stored_info, stored = _stored(plan, state, options, solver, ranks) if plan and is_planned else (None, [])

    def make_layers() -> LayerGraph:
        from caffec.compiler.pipeline import build_layers, ignore_passes

        return build_layers(document, state, table, observe_passes or ignore_passes)

    def make_info() -> NetInfo:
        from caffec.compiler.net.describe import describe

        # The verifier has found that what is stored is safe to run. The compiler relies on more than that.
        if stored_info:
            _restore_peers(graph, make_layers())
        described = describe(graph, options.dtype, hosts.probe)
        check_fillers(described)
        return described

    @functools.cache
    def info_to_compile() -> NetInfo:
        if info is stored_info and serialise(make_info(), []) != serialise(info, []):
            raise damaged_program(ValueError("its shapes and params are not those of its net"))
        return info

    graph = stored_info.net if stored_info else make_layers()
    seed = secrets.randbits(32) if seed is None else seed
    hosts = Hosts(graph, HostContext(options.dtype, seed, rank, ranks, shapes or {}))
    if stored_info and all(_is_as_described(stored_info, hosts, index) for index in hosts.layers):
        info = stored_info
    else:
        info, stored = make_info(), []
    make_compiler = functools.partial(_compiler, info_to_compile, solver, ranks, observe_passes)
    return Net(info, hosts, Programs(options, make_compiler, stored), rank)


def open_twin(net: Net, document: Document, options: Options) -> Net:
    """The net of `document` again, with other options and weights of its own. It shares the host layers of `net`."""
    from caffec.compiler.net.describe import describe
    from caffec.compiler.pipeline import build_layers

    with quiet():
        graph = build_layers(document, net.graph.state, backends.get(options.backend).kernels(options))
        info = describe(graph, options.dtype, net.hosts.probe)

    def make_compiler(options: Options) -> Compiler:
        # The same layers run on bytes, with weights that are rounded alike.
        compiler = _compiler(lambda: info, None, 1, None, options)
        compiler.table = dataclasses.replace(compiler.table, int8_limit=net.programs.table.int8_limit)
        return compiler

    return Net(info, net.hosts, Programs(options, make_compiler))


def open_plan(plan: Plan, phase: str, options: Options, shapes: Mapping[str, Shape] | None = None) -> Net:
    """One of its nets, with no weights yet. `shapes` are the plan's unless given."""
    shapes = plan.shapes if shapes is None else shapes
    return open_net(plan.net, plan.state(phase), check_options(options), shapes=shapes, seed=0, plan=plan)


def open_trained(
    plan: Plan, phase: str, options: Options, weights: Weights, shapes: Mapping[str, Shape] | None = None
) -> Net:
    """A net whose every layer has its weights, from the files given or else from the plan."""
    net = open_plan(plan, phase, options, shapes)
    files = read_weight_files(weights)
    if files:
        check_weights_may_change(options)
    if not (files or plan.weights) and net.info.params:
        warn(Diagnostic("no-weights", "no weights were given, so the net runs untrained", help="give a .caffemodel"))
    net.device  # noqa: B018 (a missing GPU is reported now, not at the first run)
    arrays = check_weights(net.info, files or plan.weights, complete=True)
    # Inference reads packed copies. The originals are needed again only if another size calls for another packing.
    is_packed = phase == TEST and net.programs.table.target is not None
    if files and is_packed and sum(array.nbytes for array in arrays.values()) >= _MIN_SPILLED_BYTES:
        # Without room on the disk they stay in memory.
        with contextlib.suppress(OSError):
            arrays, files = dict(zip(arrays, spilled(list(arrays.values())), strict=True)), []
    for param, array in arrays.items():
        net.weights.assign(param, array)
    return net


def open_solver(settings: Settings, options: Options, plan: Plan | None = None, **keywords: Any) -> Solver:
    """The keywords are those of `Solver`."""
    from caffec.runtime.training import Solver

    shapes = input_shapes(plan) if plan else None
    return Solver(settings, functools.partial(open_net, options=options, shapes=shapes, plan=plan), **keywords)


def input_shapes(plan: Plan) -> dict[str, Shape]:
    """The plan's shapes that hold when data layers read their data sets, which have shapes of their own."""
    types = [(layer, layer_types.find(layer.type)) for layer in plan.net.message.layer]
    inputs = {top for layer, layer_type in types if layer_type and layer_type.declares_shapes for top in layer.top}
    return {name: shape for name, shape in plan.shapes.items() if name in inputs}


def store(net: Net, solver: Message | None) -> CompiledNet:
    """The programs that a net has so far. `solver` is given if they depend on it."""
    return CompiledNet(*_compiled_for(net.options, solver), serialise(net.info, list(net.programs)))


def _compiled_for(options: Options, solver: Message | None) -> tuple[str, Any, int | None]:
    target = backends.get(options.backend).kernels(options).target
    checksum = None if solver is None else zlib.crc32(solver.SerializePartialToString(deterministic=True))
    # No program depends on the operating system.
    return VERSION, repr(target and (target.processor, target.features)), checksum


def _stored(
    plan: Plan, state: NetState, options: Options, solver: Message | None, ranks: int
) -> tuple[NetInfo | None, list[StoredProgram]]:
    phase = next((name for name, each in plan.states.items() if each == state), "")
    compiled = plan.compiled.get(phase)
    if compiled is None or ranks > 1 or saved_options(options) != saved_options(plan.options):
        return None, []
    if compiled[:-1] != _compiled_for(options, solver):
        return None, []
    from google.protobuf.message import DecodeError

    try:
        layers = proto.message_class("NetParameter").FromString(compiled.content.layers).layer
        if not all(layer_types.find(layer.type) for layer in layers):
            # The compiler names the layer whose plugin is missing, and shows its line.
            return None, []
        info, programs = deserialise(compiled.content, state, plan.net.origin)
        verify_net(info)
        check_fillers(info)
        if any((layer.engine == "host") != (layer_types.get(layer.type).expand is None) for layer in info.net.layers):
            # A plugin has changed the kind of a layer.
            return None, []
        if any(program.dtype != options.dtype for _, program in programs):
            raise ValueError("a program computes in another type")
    except (*MISFITS, DecodeError, RecursionError) as error:
        raise damaged_program(error) from None
    return info, programs


def _restore_peers(stored: LayerGraph, built: LayerGraph) -> None:
    """A plan's programs leave out the layers that were cut away, but compiling looks at them."""
    if not have_same_layers(stored, built):
        raise damaged_program(ValueError("its layers are not those of its net"))
    own = {layer.number: layer for layer in stored.layers[0].peers}
    peers = tuple(own.get(layer.number, layer) for layer in built.layers[0].peers)
    for layer in peers:
        layer.peers = peers


def _is_as_described(info: NetInfo, hosts: Hosts, index: int) -> bool:
    """A data set or a Python layer may have changed since the plan was compiled."""
    tops, params = hosts.probe(index, info.bottom_shapes[index])
    return tuple(tops) == info.top_shapes[index] and list(params) == [use.shape for use in info.uses[index]]


def _compiler(
    get_info: Callable[[], NetInfo], solver: Message | None, ranks: int, observe: Observer | None, options: Options
) -> pipeline.Compiler:
    from caffec.compiler import pipeline

    info, table = get_info(), backends.get(options.backend).kernels(options)
    # The net may have moved to another backend.
    for layer in info.net.layers:
        if layer.engine != "host":
            layer.engine = table.choose_engine(layer)
    return pipeline.Compiler(info, table, options, solver, ranks, observe or pipeline.ignore_passes)
