"""A described net and its programs, as JSON data and bytes.

Records are written as lists of their fields, and read by their type annotations, so there is no second schema. Reading
checks only that each field has its type, and raises TypeError, ValueError or LookupError if not. Whether a program fits
together is for `specialise` and the verifier to find.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from caffec import proto
from caffec.diagnostics import Diagnostic, Origin, quoted
from caffec.ir.description import NetInfo, Param, ParamUse
from caffec.ir.graph import IndexCheck, Port, Role, Section
from caffec.ir.net import Layer, LayerGraph, NetState
from caffec.ir.opset import Op, op_types
from caffec.ir.program import MAX_INTEGER, Function, IntegerSymbol, Program, Shapes, StoredProgram
from caffec.ir.sizes import SizeRule, Symbol
from caffec.ir.types import ITEMSIZES, Array, Shape, numpy_type
from caffec.ir.unit import Unit
from caffec.registry import load_plugins


class Serialised(NamedTuple):
    data: Any
    # A NetParameter with the layers as they run.
    layers: bytes
    # The programs' constants, one after another.
    constants: bytes


class _ParamRecord(NamedTuple):
    key: str
    shape: Shape
    # A constant, or a FillerParameter in hexadecimal.
    filler: float | str
    owner: int
    learnable: bool
    multipliers: dict[str, float]
    always_differentiated: bool


class _UseRecord(NamedTuple):
    param: int
    shape: Shape
    owned: bool


class _ProgramRecord(NamedTuple):
    structure: Unit
    dtype: str
    sizes: SizeRule
    main: Function
    prepare: Function
    constants: tuple[tuple[Port, Shape, str], ...]
    checks: tuple[tuple[Port, IndexCheck], ...]
    shapes: Shapes
    reuses_operands: bool


class _NetRecord(NamedTuple):
    sharing: dict[str, list[str]]
    outputs: list[str]
    # Which layers are in the file.
    peers: list[int]
    params: list[_ParamRecord]
    uses: list[list[_UseRecord]]
    bottom_shapes: list[tuple[Shape, ...]]
    top_shapes: list[tuple[Shape, ...]]


# All that the passes over layers have found out about each.
_LAYER_FIELDS = [each.name for each in dataclasses.fields(Layer) if each.name not in ("message", "origin", "peers")]


def serialise(info: NetInfo, programs: Sequence[StoredProgram]) -> Serialised:
    net = info.net
    writer, params = _Writer(net.layers), {param: number for number, param in enumerate(info.params)}
    record = _NetRecord(
        net.sharing,
        net.outputs,
        [writer.layers[layer] for layer in _running_peers(net)],
        [_param_record(param, writer.layers[param.owner]) for param in params],
        [[_UseRecord(params[use.param], use.shape, use.owned) for use in uses] for uses in info.uses],
        info.bottom_shapes,
        info.top_shapes,
    )
    data = {
        "layers": [writer.write([getattr(layer, name) for name in _LAYER_FIELDS]) for layer in net.layers],
        "net": writer.write(record),
        "programs": [writer.write(_program_record(*each)) for each in programs],
        "ops": writer.ops,
    }
    settings = {"name": net.name, "force_backward": net.force_backward, "debug_info": net.debug_info}
    layers = proto.new("NetParameter", layer=[layer.message for layer in net.layers], **settings)
    constants = b"".join(array.tobytes() for _, program in programs for array in program.constants.values())
    return Serialised(data, layers.SerializePartialToString(), constants)


def deserialise(serialised: Serialised, state: NetState, origin: Origin) -> tuple[NetInfo, list[StoredProgram]]:
    """`origin` is that of the net's file. The ops of the programs' engines must have been imported."""
    data, message = serialised.data, proto.message_class("NetParameter").FromString(serialised.layers)
    reader, hints = _Reader(), typing.get_type_hints(Layer)
    for written, fields in zip(message.layer, data["layers"], strict=True):
        facts = {name: _parser(hints[name])(reader, x) for name, x in zip(_LAYER_FIELDS, fields, strict=True)}
        reader.layers.append(Layer(written, origin.at("layer", facts["number"]), **facts))
    record, layers = _parser(_NetRecord)(reader, data["net"]), reader.layers
    peers = tuple(layers[index] for index in record.peers)
    for layer in peers:
        layer.peers = peers
    net = LayerGraph(message.name, state, layers, message.force_backward, message.debug_info)
    net.sharing, net.outputs = record.sharing, record.outputs
    params = [_param(each, layers) for each in record.params]
    uses = [[ParamUse(params[param], shape, owned) for param, shape, owned in each] for each in record.uses]
    info = NetInfo(net, params, uses, record.bottom_shapes, record.top_shapes)
    for layer, shapes, _, _ in zip(layers, info.top_shapes, info.bottom_shapes, uses, strict=True):
        info.blob_shapes.update(zip(layer.tops, shapes, strict=True))

    reader.ops = [(_op_type(name), fields) for name, fields in data["ops"]]
    programs, start = [], 0
    for each in (_parser(_ProgramRecord)(reader, entry) for entry in data["programs"]):
        constants: dict[Port, Array] = {}
        for port, shape, dtype in each.constants:
            if min(shape, default=0) < 0:
                raise ValueError(f"{shape} is not a shape")
            numbers = np.frombuffer(serialised.constants, numpy_type(dtype), math.prod(shape), start)
            constants[port], start = numbers.reshape(shape), start + numbers.size * ITEMSIZES[dtype]
        program = Program(
            each.dtype, each.sizes, each.main, each.prepare, constants, each.checks, each.shapes, each.reuses_operands
        )
        programs.append(StoredProgram(each.structure, program))
    return info, programs


def have_same_layers(a: LayerGraph, b: LayerGraph) -> bool:
    def facts(net: LayerGraph) -> list[Any]:
        layers = [[getattr(layer, name) for name in ("message", *_LAYER_FIELDS)] for layer in net.layers]
        return [layers, net.sharing, net.outputs, [layer.number for layer in _running_peers(net)]]

    return facts(a) == facts(b)


def _running_peers(net: LayerGraph) -> list[Layer]:
    running = set(net.layers)
    return [layer for layer in net.layers[0].peers if layer in running]


def _param_record(param: Param, owner: int) -> _ParamRecord:
    filler = float(param.filler) if isinstance(param.filler, int | float) else param.filler.SerializeToString().hex()
    traits = (param.learnable, param.multipliers, param.always_differentiated)
    return _ParamRecord(param.key, param.shape, filler, owner, *traits)


def _param(record: _ParamRecord, layers: Sequence[Layer]) -> Param:
    filler: Any = record.filler
    if isinstance(filler, str):
        filler = proto.message_class("FillerParameter").FromString(bytes.fromhex(filler))
    return Param(record.key, record.shape, filler, layers[record.owner], *record[4:])


def _program_record(structure: Unit, program: Program) -> _ProgramRecord:
    dtypes = {each.port: each.dtype for each in (*program.main.arguments, *program.prepare.arguments)}
    constants = tuple((port, array.shape, dtypes[port]) for port, array in program.constants.items())
    functions = (program.dtype, program.sizes, program.main, program.prepare)
    return _ProgramRecord(structure, *functions, constants, program.checks, program.shapes, program.reuses_operands)


class _Writer:
    """Most of a net's ops occur many times, so they are listed once and named by their place."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = {layer: index for index, layer in enumerate(layers)}
        self.ops: list[Any] = []
        self._numbers: dict[str, int] = {}

    def write(self, thing: Any) -> Any:
        match thing:
            case Symbol(term):
                return {"term": term}
            case Op():
                written = [thing.name, self._fields(thing)]
                if self._numbers.setdefault(repr(written), len(self.ops)) == len(self.ops):
                    self.ops.append(written)
                return self._numbers[repr(written)]
            case Role(layer, section):
                return [self.layers[layer] if layer else None, section]
            case range():
                return [thing.start, thing.stop]
            case dict():
                return {key: self.write(value) for key, value in thing.items()}
            case tuple() | list():
                return [self.write(part) for part in thing]
            case np.generic():
                return thing.item()
        return self._fields(thing) if dataclasses.is_dataclass(thing) else thing

    def _fields(self, record: Any) -> list[Any]:
        return [self.write(getattr(record, each.name)) for each in dataclasses.fields(record)]


class _Reader:
    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.ops: list[tuple[Any, Any]] = []
        self._parsed: dict[int, Op] = {}

    def op(self, number: int) -> Op:
        if number not in self._parsed:
            kind, fields = self.ops[number]
            self._parsed[number] = _parser(kind, whole=True)(self, fields)
        return self._parsed[number]


class _DeferredFunction(Function):
    """Read when it is first used. A plan holds programs for several batch sizes, and most runs need one."""

    def __init__(self, reader: _Reader, data: Any) -> None:
        vars(self).update(_reader=reader, _data=data)

    def __getattr__(self, name: str) -> Any:
        if name not in Function.__dataclass_fields__:
            raise AttributeError(name)
        vars(self).update(vars(_parser(Function, whole=True)(self._reader, self._data)))
        return vars(self)[name]


_Parser = Callable[[_Reader, Any], Any]


def _checked(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise TypeError(f"{str(data)[:40]} is not of type {kinds[0].__name__}")
    return data


def _parse_integer(_: _Reader, data: Any) -> int | Symbol:
    if type(data) is int and -MAX_INTEGER <= data <= MAX_INTEGER:
        return data
    return IntegerSymbol(_checked(_checked(data, dict)["term"], int))


def _parse_real(_: _Reader, data: Any) -> Any:
    return Symbol(_checked(data["term"], int)) if type(data) is dict else _checked(data, float, int)


def _op_type(name: str) -> type[Op]:
    if name not in op_types:
        load_plugins()
    if name not in op_types:
        message = f"the plan uses the op {quoted(str(name))}, which is not known"
        raise Diagnostic("unknown-op", message, help="load the plugin that defines it, or compile the net again")
    return op_types[name]


def _parse_role(reader: _Reader, data: Any) -> Role:
    index, section = data
    return Role(None if index is None else reader.layers[index], Section(section))


_PARSERS: dict[Any, _Parser] = {
    int: _parse_integer,
    float: _parse_real,
    bool: lambda _, data: _checked(data, bool),
    str: lambda _, data: _checked(data, str),
    range: lambda _, data: range(*(_checked(end, int) for end in data)),
    Op: _Reader.op,
    Function: _DeferredFunction,
    Role: _parse_role,
}


@functools.cache
def _parser(kind: Any, whole: bool = False) -> _Parser:
    """`whole` reads a record field by field, even if it has a parser of its own."""
    if kind in _PARSERS and not whole:
        return _PARSERS[kind]
    container, arguments = typing.get_origin(kind), typing.get_args(kind)
    if container is types.UnionType:
        return lambda _, data: _checked(data, *arguments)
    if container is dict:
        parse = _parser(arguments[1])
        return lambda reader, data: {key: parse(reader, value) for key, value in _checked(data, dict).items()}
    if container is list or (container is tuple and arguments[-1] is ...):
        parse = _parser(arguments[0])
        return lambda reader, data: container([parse(reader, part) for part in _checked(data, list)])
    if container is None and issubclass(kind, Enum):
        return lambda _, data: kind(data)
    if container is None:
        names = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
        arguments = tuple(map(typing.get_type_hints(kind).get, names))
    parsers, make = [_parser(each) for each in arguments], kind if container is None else lambda *parts: parts
    return lambda reader, data: make(*[parse(reader, part) for parse, part in zip(parsers, data, strict=True)])
