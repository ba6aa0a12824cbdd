"""Walks an ONNX graph. Shapes are known all the way, so that what follows from them and from constants is evaluated."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from caffec.compiler.rewrites.spelling import Vocabulary
from caffec.compiler.rewrites.spelling.draft import Blob, Draft, Names, silenced
from caffec.compiler.rewrites.spelling.refusals import Refusal, Unspellable, refuse_all
from caffec.compiler.rewrites.spelling.views import View, stored
from caffec.diagnostics import Diagnostic, quoted
from caffec.formats.weights import LayerWeights
from caffec.importers.onnx.reading import blaming, reads
from caffec.importers.onnx.rules import Site, rules
from caffec.importers.onnx.running import evaluate
from caffec.ir.types import Shape
from caffec.proto import Message, new

# For each of these operators, the input whose numbers it never looks at.
_UNREAD_INPUTS = {"Shape": 0, "Size": 0, "CastLike": 1, "EyeLike": 0}
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# Shape inference is shown the constants up to this size.
_MAX_SHOWN = 10_000
_EXACT_TYPES = (np.float32, np.float64)


def convert(model: Message, vocabulary: Vocabulary) -> list[LayerWeights]:
    """The layers for a model from `read_model`."""
    walk, graph = _Walk(model, vocabulary), model.graph
    layers = [walk.add_input(each) for each in graph.input]
    walk.run(graph)
    inputs, outputs = ([each.name for each in ends] for ends in (graph.input, graph.output))
    blobs = {name: walk.blob(name) for name in outputs if name not in inputs}
    blob_names, layer_names = Names([*inputs, *outputs]), Names(inputs)
    if walk.refusals:
        ends = walk.tensors_before_refusals(inputs, outputs)
        raise refuse_all([walk.refusals[label] for label in walk.nodes if label in walk.refusals], "operator", ends)
    layers += walk.draft.finish({name: x for name, x in blobs.items() if x}, blob_names, layer_names)
    return silenced(layers, outputs, vocabulary, layer_names)


class _Walk:
    def __init__(self, model: Message, vocabulary: Vocabulary) -> None:
        self.draft = Draft(vocabulary)
        self.model = model
        self.opsets = {each.domain: each.version for each in model.opset_import}
        # By name: tensors and lists of them, and their types. After a refusal, one of unknown shape has no entry.
        self.values: dict[str, Any] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        # By label, which is a node's name as a layer can have it.
        self.nodes: dict[str, Message] = {}
        self.refusals: dict[str, Refusal] = {}
        self._labels = Names(each.name for each in model.graph.input)

    def add_input(self, declaration: Message) -> LayerWeights:
        name, tensor = declaration.name, declaration.type.tensor_type
        shape = tuple(dim.dim_value for dim in tensor.shape.dim)
        with blaming(f"the input {quoted(name)} has an unknown type"):
            dtype = self.dtypes[name] = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype not in _EXACT_TYPES and dtype.kind not in "biu":
            message = f"the input {quoted(name)} is of type {dtype}, and Caffe would not round as the model does"
            raise Diagnostic("cannot-spell", message, help="export the model in float32")
        self.values[name] = Blob(self.draft, shape, name=name)
        return LayerWeights(
            new("LayerParameter", name=name, type="Input", top=[name], input_param={"shape": [{"dim": shape}]})
        )

    def run(self, graph: Message) -> None:
        for each in graph.initializer:
            with blaming(f"the tensor {quoted(each.name)}"):
                self._set(each.name, onnx.numpy_helper.to_array(each))
        for node in graph.node:
            label = self.draft.label = self._labels.fresh(_layer_name(_name_of(node)))
            self.nodes[label] = node
            with blaming(f"the node {quoted(_name_of(node))} ({quoted(node.op_type)[1:-1]})"):
                self._visit(node, label)

    def _set(self, name: str, value: Any, dtype: np.dtype[Any] | None = None) -> None:
        self.values[name] = value
        self.dtypes[name] = dtype or (value[0] if isinstance(value, list) else value).dtype
        if isinstance(value, Blob) and not value.name:
            value.name = name

    def _visit(self, node: Message, label: str) -> None:
        is_standard = not node.domain and onnx.defs.has(node.op_type)
        if not all(name in self.values for name in reads(node)):
            if not (is_standard and (node.op_type in rules or node.op_type in _UNREAD_INPUTS)):
                self._refuse(label, Unspellable("has no spelling"))
        elif not is_standard:
            self._refuse(label, Unspellable(f"is not a standard operator that ONNX {onnx.__version__} knows"))
        elif node.op_type == "If" and isinstance(condition := self.values[node.input[0]], np.ndarray):
            [branch] = (
                each.g for each in node.attribute if each.name == ("else_branch", "then_branch")[bool(condition)]
            )
            self.run(branch)
            for name, result in zip(node.output, branch.output, strict=True):
                if result.name in self.values:
                    self._set(name, self.values[result.name], self.dtypes[result.name])
        elif (constants := self._constant_inputs(node)) is not None:
            for name, result in zip(node.output, evaluate(node, self.opsets, constants), strict=True):
                if name:
                    self._set(name, result)
        else:
            self._spell(node, label)

    def _constant_inputs(self, node: Message) -> dict[str, Any] | None:
        if node.op_type.startswith(_RANDOM) or any(each.HasField("g") for each in node.attribute):
            return None
        inputs: dict[str, Any] = {}
        for position, name in enumerate(node.input):
            x = self.values.get(name, [])
            if position == _UNREAD_INPUTS.get(node.op_type) and isinstance(x, Blob | View):
                x = np.broadcast_to(np.zeros((), self.dtypes[name]), x.shape)
            if not all(isinstance(each, np.ndarray) for each in (x if isinstance(x, list) else [x])):
                return None
            inputs |= {name: x} if name else {}
        return inputs

    def _spell(self, node: Message, label: str) -> None:
        schema = onnx.defs.get_schema(node.op_type, self.opsets[""])
        types = self._infer(node, schema)
        shapes = [_shape_of(types.get(name)) for name in node.output]
        dtypes = [_dtype_of(types.get(name)) for name in node.output]
        results: Sequence[Any] = ()
        while label not in self.refusals:
            inputs, input_types = ([table.get(name) for name in node.input] for table in (self.values, self.dtypes))
            try:
                results = self._by_rule(Site(node, schema, inputs, input_types, shapes, self.model.producer_name))
                break
            except Unspellable as cause:
                # A view is stored when it is first read, so the fault may be an earlier node's. This one tries again.
                if not cause.label or cause.label == label or not self._store_views(node.input):
                    self._refuse(label, cause)
        for number, (name, shape, dtype) in enumerate(zip(node.output, shapes, dtypes, strict=True)):
            if number < len(results) and name:
                self._set(name, results[number], dtype or self.dtypes[node.input[0]])
            elif name in self._read:
                self._refuse(label, Unspellable(f"gives its output {schema.outputs[: number + 1][-1].name}"))
                if shape is not None and dtype:
                    self._set(name, Blob(self.draft, shape) if math.prod(shape) else np.zeros(shape, dtype), dtype)

    @functools.cached_property
    def _read(self) -> set[str]:
        graphs, names = [self.model.graph], set[str]()
        for graph in graphs:
            graphs += [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
            names.update(*(node.input for node in graph.node), (each.name for each in graph.output))
        return names - {""}

    def _infer(self, node: Message, schema: Any) -> dict[str, Message]:
        types, shown = {}, {}
        for name in reads(node):
            x, number = self.values[name], onnx.helper.np_dtype_to_tensor_dtype(self.dtypes[name])
            types[name] = onnx.helper.make_tensor_type_proto(number, None if isinstance(x, list) else x.shape)
            if isinstance(x, list):
                types[name] = onnx.helper.make_sequence_type_proto(types[name])
            elif isinstance(x, np.ndarray) and x.ndim < 2 and x.size <= _MAX_SHOWN:
                shown[name] = onnx.numpy_helper.from_array(x)
        if not (schema.has_type_and_shape_inference_function or schema.has_function):
            return {}
        imports = list(self.model.opset_import)
        return onnx.shape_inference.infer_node_outputs(schema, node, types, shown, opset_imports=imports)

    def _by_rule(self, site: Site) -> Sequence[Any]:
        rule = rules.find(site.node.op_type)
        if rule is None:
            raise Unspellable("has no spelling")
        if (shape := site.inferred[0]) is not None and 0 in shape and len(site.inferred) == 1:
            return [np.zeros(shape, site.dtypes[0])]
        for x, dtype in zip(site.inputs, site.dtypes, strict=True):
            if isinstance(x, Blob | View) and dtype not in _EXACT_TYPES and not rule.any_type:
                raise Unspellable(f"computes in {dtype}")
        results = rule.spell(site)
        return results if isinstance(results, tuple) else [results]

    def _refuse(self, label: str, cause: Unspellable) -> None:
        node = self.nodes[label]
        self.refusals.setdefault(label, Refusal(node.op_type, _name_of(node), cause))

    def _store_views(self, names: Iterable[str]) -> bool:
        """Whether there were any."""
        return bool([self.blob(name) for name in names if isinstance(self.values.get(name), View)])

    def blob(self, name: str) -> Blob | None:
        """What cannot be stored is refused, and a blob that nothing produces stands in for it."""
        x = self.values.get(name)
        if isinstance(x, list):
            raise Diagnostic("cannot-spell", f"the output {quoted(name)} is a sequence, which no blob can be")
        if x is None:
            return None
        try:
            self.draft.label = self.draft.label if isinstance(x, View) else _layer_name(name)
            blob = self.values[name] = stored(x, self.draft)
        except Unspellable as cause:
            if cause.label not in self.nodes:
                raise Diagnostic("cannot-spell", f"the output {quoted(name)} {cause.reason}") from None
            self._refuse(cause.label, cause)
            blob = self.values[name] = Blob(self.draft, x.shape)
        return blob

    def tensors_before_refusals(self, inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
        """Where to cut the graph so that no refused node is left. Storing those tensors may show up more."""
        while True:
            late: set[str] = set()
            ends: list[str] = []
            for label, node in self.nodes.items():
                if label in self.refusals or late.intersection(reads(node)):
                    late.update(node.output)
                    ends += reads(node)
            computed = {name for name, x in self.values.items() if isinstance(x, Blob | View)} - late - set(inputs)
            ends = [name for name in dict.fromkeys([*ends, *outputs]) if name in computed]
            if not self._store_views(ends):
                return ends


def _name_of(node: Message) -> str:
    return str(node.name or next(iter(node.output), ""))


def _layer_name(name: str) -> str:
    """Toolchains and HDF5 take a slash for part of a path."""
    return re.sub(r"[^\w.]+", "_", name).strip("_") or "layer"


def _shape_of(inferred: Message | None) -> Shape | None:
    if inferred is None or not inferred.tensor_type.HasField("shape"):
        return None
    dims = inferred.tensor_type.shape.dim
    return tuple(dim.dim_value for dim in dims) if all(dim.HasField("dim_value") for dim in dims) else None


def _dtype_of(inferred: Message | None) -> Any:
    number = inferred and inferred.tensor_type.elem_type
    return onnx.helper.tensor_dtype_to_np_dtype(number) if number else None
