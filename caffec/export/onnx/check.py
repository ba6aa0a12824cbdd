"""Runs an export in ONNX Runtime, and compares it with caffec."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from caffec.compiler.rewrites.spelling.draft import Names
from caffec.diagnostics import Diagnostic
from caffec.export.comparison import compare, declared_inputs, sample_inputs, stray_share
from caffec.export.extras import require
from caffec.export.onnx.batch import Linear, fixed
from caffec.export.onnx.convert import Export
from caffec.export.onnx.image import other_sizes, with_size
from caffec.ir.graph import Kind
from caffec.ir.types import Array, Shape
from caffec.runtime.net import Net

_OTHER_SIZES = 3


class Session:
    """ONNX Runtime on one model. Its errors become diagnostics."""

    def __init__(self, model: Any) -> None:
        self._runtime = require("onnxruntime", "onnx")
        self._model = model
        self._session: Any = None

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        try:
            if self._session is None:
                options = self._runtime.SessionOptions()
                options.log_severity_level = 4
                options.add_session_config_entry("session.intra_op.allow_spinning", "0")
                providers = ["CPUExecutionProvider"]
                self._session = self._runtime.InferenceSession(self._model.SerializeToString(), options, providers)
            results = self._session.run(None, dict(feed))
        # Its exceptions have no common base.
        except Exception as error:
            message = f"ONNX Runtime cannot run the exported net: {error}"
            raise Diagnostic("export-mismatch", message, notes=["no file was written"]) from error
        return {output.name: result for output, result in zip(self._model.graph.output, results, strict=True)}


def check_export(net: Net, export: Export) -> float:
    """The largest relative difference, at the declared shapes and at others. A mismatch is an error."""
    names = Names([*export.inputs, *export.outputs])
    taps = {tensor: names.fresh("tap") for bottoms in export.host_bottoms.values() for tensor in bottoms}
    model = replace(export, outputs=export.outputs | {name: (x, []) for x, name in taps.items()}).model()
    for output in model.graph.output[len(export.outputs) :]:
        output.type.tensor_type.ClearField("shape")
    session = Session(model)
    strays = stray_share(net)

    errors = []
    for shapes in _checked_shapes(net, export):
        feed = sample_inputs(shapes)
        results = session.run(zero_states(export, export.batch.size_in(shapes)) | feed)
        hosted = [net.graph.layers[index] for index in export.host_bottoms]
        for variable in net.weights.of_kind(Kind.STATE).values():
            variable.write(0)
        own = net.forward(feed, observe=[*net.graph.outputs, *(name for each in hosted for name in each.bottoms)]).blobs
        # A host layer gets the very bottoms that ONNX computed: it sorts scores that rounding could swap.
        for layer, (index, bottoms) in zip(hosted, export.host_bottoms.items(), strict=True):
            blobs = {name: results[taps[tensor]] for name, tensor in zip(layer.bottoms, bottoms, strict=True)}
            errors += [compare(name, array, own[name], strays) for name, array in blobs.items()]
            own.update(zip(layer.tops, net.hosts.layers[index].forward(list(blobs.values())), strict=True))
        errors += [compare(blob, results[name], own[blob], strays) for blob, name in export.output_names.items()]
    return max(errors, default=0.0)


def _checked_shapes(net: Net, export: Export) -> Iterator[dict[str, Shape]]:
    declared, axis = declared_inputs(net), export.batch
    yield declared
    if axis.inputs:
        yield axis.shapes(declared, axis.size_in(declared) + axis.step)
    if export.images:
        sizes = other_sizes(*declared[export.images[0]][2:])
        others = (with_size(axis.shapes(declared, axis.step), export.images, size) for size in sizes)
        yield from itertools.islice((shapes for shapes in others if _takes(net, shapes)), _OTHER_SIZES)


def _takes(net: Net, shapes: Mapping[str, Shape]) -> bool:
    try:
        net.forward(sample_inputs(shapes))
    except Diagnostic:
        return False
    return True


def zero_states(export: Export, batch: int) -> dict[str, Array]:
    """Zeros for every input that is no image of a free size, which is what a recurrent layer starts from."""
    return {
        name: np.zeros(fixed([int(n.at(batch)) if isinstance(n, Linear) else n for n in shape]), np.float32)
        for name, (_, shape) in export.inputs.items()
        if name not in export.images
    }
