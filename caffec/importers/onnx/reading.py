"""Reads an ONNX file, which may be damaged, into a model with fixed input shapes and only the nodes that it needs."""

import contextlib
import graphlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from caffec.diagnostics import Diagnostic, printable, quoted, suggest
from caffec.formats import files, wire
from caffec.formats.files import FilePath
from caffec.ir.net import MAX_AXES, MAX_ELEMENTS
from caffec.ir.types import Shape, shape_text
from caffec.proto import Message

# What the library raises for a model that makes no sense.
_COMPLAINTS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.defs.SchemaError,
    ArithmeticError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)
_MAX_BYTES = 2**31 - 2**24
# Marks an input's first axis that was free in the file.
FREE_BATCH = "DATA_BATCH"


def damaged(what: str) -> Diagnostic:
    advice = "export or download it again; if ONNX Runtime runs it as it is, please report this model"
    return Diagnostic("damaged-file", f"the ONNX model is damaged: {what}", help=advice)


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turns the library's complaints into a diagnostic about this part of the model."""
    try:
        yield
    except Diagnostic:
        raise
    except _COMPLAINTS as error:
        raise damaged(f"{what}: {printable(str(error).strip().partition(chr(10))[0])}") from error


def read_model(path: FilePath, shapes: Mapping[str, Shape], outputs: Sequence[str] = ()) -> Message:
    """With its external data loaded, its functions inlined, and its nodes in order."""
    with files.reading_message(path, "ONNX") as data:
        # That tells a file that was cut short from one of another kind.
        list(wire.fields(data))
        try:
            model = onnx.ModelProto.FromString(bytes(data))
        except DecodeError:
            raise wire.Malformed("is damaged, or is no ONNX model") from None
        if not model.graph.output or not model.opset_import or not _names_are_text(model.graph):
            raise wire.Malformed("is incomplete, or is no ONNX model")
    for each in [*model.opset_import, *model.graph.node]:
        if each.domain == "ai.onnx":
            each.domain = ""
    if model.functions:
        with blaming("its functions cannot be inlined"):
            model = onnx.inliner.inline_local_functions(model)
    _cut(model.graph, outputs or [each.name for each in model.graph.output], is_chosen=bool(outputs))
    _load_external_data(model, Path(path).parent)
    _fix_shapes(model, shapes)
    return model


def _names_are_text(graph: Message) -> bool:
    """Protobuf gives bytes for a string that is not UTF-8."""
    names = [graph.name, *(each.name for each in (*graph.input, *graph.output, *graph.initializer))]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output, *(a.name for a in node.attribute)]
    return all(isinstance(name, str) for name in names)


def reads(node: Message) -> list[str]:
    """Its inputs, and what its subgraphs take from around them."""
    names = [name for name in node.input if name]
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        own = {each.name for each in (*graph.input, *graph.initializer)}.union(*(each.output for each in graph.node))
        used = [*(name for each in graph.node for name in reads(each)), *(each.name for each in graph.output)]
        names += [name for name in used if name not in own]
    return names


def _cut(graph: Message, outputs: Sequence[str], is_chosen: bool) -> None:
    producers = {name: number for number, node in enumerate(graph.node) for name in node.output if name}
    given = {each.name for each in (*graph.input, *graph.initializer)}
    if len(producers) < sum(bool(name) for node in graph.node for name in node.output) or given & producers.keys():
        raise damaged("two of its tensors have one name")
    for name in outputs if is_chosen else ():
        if name not in producers and name not in given:
            message = f"the model has no tensor {quoted(name)} to give as an output"
            raise Diagnostic("unknown-blob", message, help=suggest(name, producers))
    numbers, needed = _in_order(graph, producers, given, outputs)
    declared = {each.name: each.type.tensor_type.elem_type for each in graph.output}
    constants = {each.name for each in graph.initializer}
    _keep(graph.node, numbers)
    _keep(graph.initializer, [n for n, each in enumerate(graph.initializer) if each.name in needed])
    inputs = [(n, each.name) for n, each in enumerate(graph.input) if each.name not in constants]
    _keep(graph.input, [n for n, name in inputs if name in needed or not is_chosen])
    # The shapes that the file states need not hold for those that the inputs are given.
    del graph.value_info[:], graph.output[:]
    for name in dict.fromkeys(outputs):
        graph.output.append(
            onnx.helper.make_tensor_value_info(name, declared[name], None)
            if declared.get(name)
            else onnx.ValueInfoProto(name=name)
        )


def _in_order(
    graph: Message, producers: Mapping[str, int], given: set[str], outputs: Iterable[str]
) -> tuple[list[int], set[str]]:
    """The nodes that the outputs need, in the file's order as far as that allows, and the tensors."""
    needed, pending = set(outputs), list(outputs)
    sources: dict[int, set[int]] = {}
    while pending:
        name = pending.pop()
        if name in producers:
            names = reads(graph.node[producers[name]])
            sources[producers[name]] = {producers[each] for each in names if each in producers}
            pending += set(names) - needed
            needed.update(names)
        elif name not in given:
            raise damaged(f"nothing gives the tensor {quoted(name)}")
    if all(source < number for number, each in sources.items() for source in each):
        return sorted(sources), needed
    with blaming("its nodes form a cycle"):
        return list(graphlib.TopologicalSorter(sources).static_order()), needed


def _keep(field: Any, numbers: Sequence[int]) -> None:
    if list(numbers) != list(range(len(field))):
        kept = [field[number] for number in numbers]
        del field[:]
        field.extend(kept)


def _load_external_data(model: Message, folder: Path) -> None:
    tensors = [*model.graph.initializer, *(each.t for node in model.graph.node for each in node.attribute)]
    for location in {each.value for tensor in tensors for each in tensor.external_data if each.key == "location"}:
        with blaming("the name of its external data is not a path"):
            file = (folder / location).resolve()
        if not file.is_relative_to(folder.resolve()):
            message = f"the model's external data {quoted(location)} lies outside its folder, and was not read"
            raise Diagnostic("outside-folder", message, help="save the model again with its data beside it")
        if not file.is_file():
            message = f"the model's external data {quoted(os.fspath(folder / location))} does not exist"
            raise Diagnostic("missing-file", message, help="copy it along with the model")
    with blaming("its external data cannot be read"):
        external_data_helper.load_external_data_for_model(model, os.fspath(folder))
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MAX_BYTES:
        raise Diagnostic("model-too-large", "the weights exceed the 2 GB that a caffemodel can hold")


def _fix_shapes(model: Message, given: Mapping[str, Shape]) -> None:
    inputs = {each.name: each for each in model.graph.input}
    for name in given.keys() - inputs.keys():
        advice = suggest(name, inputs) or "its inputs are " + ", ".join(map(quoted, inputs))
        raise Diagnostic("unknown-blob", f"the model has no input {quoted(name)} to give a shape to", help=advice)
    noted = {each.key: each.value for each in model.metadata_props}
    for name, each in inputs.items():
        if not each.type.HasField("tensor_type"):
            raise Diagnostic("cannot-spell", f"the input {quoted(name)} is not a tensor, which a blob must be")
        shape = given.get(name) or _declared_shape(each, noted.get(f"caffec.shape.{name}", ""))
        if each.type.tensor_type.HasField("shape") and len(shape) != len(each.type.tensor_type.shape.dim):
            message = f"the input {quoted(name)} has {len(each.type.tensor_type.shape.dim)} axes, not {len(shape)}"
            raise Diagnostic("bad-shape", message)
        if len(shape) > MAX_AXES or not 0 < math.prod(shape) <= MAX_ELEMENTS:
            raise Diagnostic("bad-shape", f"no blob can hold the input {quoted(name)}, of shape {shape_text(shape)}")
        has_free_batch = any(dim.dim_value <= 0 for dim in each.type.tensor_type.shape.dim[:1])
        each.type.CopyFrom(onnx.helper.make_tensor_type_proto(each.type.tensor_type.elem_type, shape))
        if has_free_batch:
            each.type.tensor_type.shape.dim[0].denotation = FREE_BATCH


def _declared_shape(declaration: Message, noted: str) -> Shape:
    """A free first axis is a batch of 1. caffec's own exports note the sizes that their nets had."""
    dims, usual = declaration.type.tensor_type.shape.dim, noted.split(",")
    if len(usual) != len(dims) or not all(map(str.isdecimal, usual)):
        usual = ["1", *["0"] * len(dims)]
    shape = tuple(dim.dim_value if dim.dim_value > 0 else int(size) for dim, size in zip(dims, usual, strict=False))
    if any(dim.HasField("dim_value") and not dim.dim_value for dim in dims):
        advice = "give its shape with --shape"
        raise Diagnostic("bad-shape", f"the input {quoted(declaration.name)} has no elements", help=advice)
    if 0 in shape or not declaration.type.tensor_type.HasField("shape"):
        example = ",".join(str(size or "SIZE") for size in shape) or "N,C,H,W"
        message = f"the input {quoted(declaration.name)} has free sizes, and a Caffe net needs them fixed"
        raise Diagnostic("missing-shape", message, help=f"add --shape {printable(declaration.name)}={example}")
    return shape
