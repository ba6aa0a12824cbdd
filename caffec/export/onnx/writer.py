"""Writes ONNX expressions as a ModelProto."""

from collections.abc import Mapping, Sequence
from typing import Any

from caffec.compiler.rewrites.spelling.draft import Names
from caffec.diagnostics import Diagnostic
from caffec.export.extras import require
from caffec.export.onnx import image
from caffec.export.onnx.batch import BATCH, Size
from caffec.export.onnx.tensors import FLOAT, INPUT, Tensor, narrow, needed_for, reshape, zeros_like
from caffec.version import VERSION

OPSET, IR_VERSION = 17, 8
# Protobuf's limit on a message, less room for the nodes.
_MAX_BYTES = 2**31 - 2**24

# With None for a size that depends on the data.
Ends = Mapping[str, tuple[Tensor, Sequence[Size | None]]]


def write_model(title: str, inputs: Ends, outputs: Ends, images: Sequence[str]) -> Any:
    """`images` are the inputs with a free height and width."""
    onnx = require("onnx", "onnx")
    outputs = {name: (_computed(tensor, inputs), shape) for name, (tensor, shape) in outputs.items()}
    tensors = needed_for([tensor for tensor, _ in outputs.values()])
    if sum(tensor.array.nbytes for tensor in tensors if tensor.array is not None) > _MAX_BYTES:
        raise Diagnostic("model-too-large", "the weights exceed the 2 GB that an ONNX file can hold")
    model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="caffec", producer_version=VERSION)
    model.opset_import.add(domain="", version=OPSET)
    graph, names = model.graph, Names([*inputs, *outputs])
    graph.name = title or "net"
    named = {tensor: name for name, (tensor, _) in outputs.items() if tensor.inputs}
    named |= {tensor: name for name, (tensor, _) in inputs.items()}
    # OpenCV 4 cannot be given an input that no node reads, such as one that only lends its shape to Crop.
    for name, (tensor, _) in inputs.items():
        if tensor not in tensors:
            unread = names.fresh(f"{name}/unread")
            graph.node.append(onnx.helper.make_node("Identity", [name], [unread], unread))
    for tensor in tensors:
        if tensor.op == INPUT:
            continue
        title = names.fresh(f"{tensor.label}/{tensor.op}".lstrip("/"))
        name = named.setdefault(tensor, title)
        if tensor.array is not None:
            graph.initializer.append(onnx.numpy_helper.from_array(tensor.array, name))
            continue
        results = [*(names.fresh(title) for _ in range(tensor.position)), name]
        operands = [named[each] for each in tensor.inputs]
        graph.node.append(onnx.helper.make_node(tensor.op, operands, results, title, **tensor.attributes))
    for name, (tensor, _) in outputs.items():
        if named[tensor] != name:
            graph.node.append(onnx.helper.make_node("Identity", [named[tensor]], [name], names.fresh(name)))
    # If the batch axis of a vector or a matrix has a name, OpenCV 4 takes every size for unknown, and loses track of
    # them at the first pooling.
    pools = any(tensor.op in ("MaxPool", "AveragePool") for tensor in tensors)
    for ends, declarations in ((inputs, graph.input), (outputs, graph.output)):
        for name, (_, shape) in ends.items():
            batch = None if pools and ends is inputs and len(shape) < 3 else "batch"
            sizes = [size if isinstance(size, int) else batch if size == BATCH else None for size in shape]
            sizes[2:] = image.NAMES if ends is inputs and name in images else sizes[2:]
            declarations.append(onnx.helper.make_tensor_value_info(name, FLOAT, sizes))
    return model


def _computed(output: Tensor, inputs: Ends) -> Tensor:
    """OpenCV 4 gives no output that is a constant, as SSD's priors are. So it gets a zero added, made from an input."""
    sources = [tensor for tensor, shape in inputs.values() if shape and 0 not in shape]
    if output.array is None or output.array.ndim < 2 or not sources:
        return output
    return output + zeros_like(narrow(reshape(sources[0], [1, -1]), 1, 0, 1))
