"""A net as an object file and a header, for C and C++ programs."""

import dataclasses
from pathlib import Path

from caffec.backends.cpu.cores import check_threads
from caffec.backends.cpu.native import target_for
from caffec.backends.cpu.native.objects.placement import Program
from caffec.backends.cpu.native.objects.writer import write_object
from caffec.diagnostics import Diagnostic, quoted
from caffec.export.c_header import Declarations, check_header_is_ours, header_text, prefix_of
from caffec.export.comparison import constant_blobs, declared_inputs
from caffec.formats.atomic import all_or_none, replacing
from caffec.ir.graph import Kind, Port, row_count
from caffec.ir.options import Options
from caffec.ir.specialise import preparation
from caffec.ir.target import Target, named_target
from caffec.ir.unit import Mode, Unit
from caffec.layers import layer_types
from caffec.runtime import footprint
from caffec.runtime.linking import Preparation
from caffec.runtime.net import Net

DEFAULT_MAX_THREADS = 16


def object_options(options: Options) -> Options:
    """Those that a net must be opened with for `export_object`."""
    if options.dtype != "float32" or options.precision not in ("exact", "int8"):
        raise Diagnostic("usage", "an object file computes in float32 or int8")
    return dataclasses.replace(options, backend="cpu", optimize=True, host_calls=False)


def export_object(net: Net, path: Path, max_threads: int = DEFAULT_MAX_THREADS) -> Declarations:
    """For a net that has passed `check_layers`. The header goes beside the file, whose stem prefixes its functions."""
    check_threads(max_threads)
    header, target = path.with_suffix(".h"), _portable(target_for(net.options))
    prefix = check_names(path)
    program = _program(net)
    outputs = {name: program.main.outputs[Port(Kind.BLOB, name)].shape for name in program.outputs}
    bounded = {name for name in outputs if row_count(name) in program.main.outputs}
    declarations = Declarations(prefix, target, max_threads, declared_inputs(net), outputs, bounded)
    with all_or_none():
        with replacing(path) as temporary, temporary.open("wb") as file:
            write_object(file, program, prefix, target, max_threads)
        with replacing(header) as temporary:
            temporary.write_bytes(header_text(declarations).encode())
    return declarations


def check_names(path: Path) -> str:
    """Gives the prefix."""
    check_header_is_ours(path.with_suffix(".h"))
    return prefix_of(path)


def check_layers(net: Net) -> None:
    """Refuse a net that needs Python to run."""
    tables: set[str] = set()
    for layer in net.graph.layers:
        layer_type = layer_types.get(layer.type)
        before = f"export the layers before it, with --outputs {','.join(layer.message.bottom)}"
        if not (layer_type.expand or layer_type.bounded or layer_type.is_source):
            message = f"is of type {layer.type}, which runs as Python and cannot be put in an object file"
            advice = before if layer.bottoms else "make its tops inputs, with --outputs and --shape"
            raise layer.problem("not-exportable", message, "type", help=advice)
        for name in tables.intersection(layer.bottoms):
            raise layer.problem("not-exportable", f"reads {quoted(name)}, whose size depends on the data", help=before)
        tables.update(layer.tops if layer_type.bounded else ())
    if not net.graph.outputs:
        raise Diagnostic("not-exportable", "the net has no outputs to export")


def _portable(target: Target) -> Target:
    """This machine's own triple may name a system that objects are not written for, or one linker's conventions."""
    return dataclasses.replace(target, triple=named_target(target.name).triple)


def _program(net: Net) -> Program:
    """The preparation runs here, whatever the target."""
    inputs, outputs = declared_inputs(net), tuple(net.graph.outputs)
    constants = {name: array.astype("float32") for name, array in constant_blobs(net).items()}
    shapes = inputs | {name: array.shape for name, array in constants.items()}
    program, (main, _) = net.programs.find(Unit(Mode.FORWARD, net.all_layers, tuple(shapes.items()), outputs))
    prepare = preparation(program)
    footprint.check_memory(net.info, net.options, [prepare])
    variables = net.executor.find_variables(prepare)
    linked = Preparation(net.device, prepare, variables)
    linked.link(net.device.allocate(prepare.arena_size))
    linked.run()
    contents = {port: variable.read() for port, variable in (variables | net.executor.find_variables(main)).items()}
    contents.update((Port(Kind.BLOB, name), array) for name, array in constants.items())
    return Program(main, prepare, contents, list(inputs), outputs)
