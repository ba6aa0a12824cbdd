"""Runs an export in ONNX Runtime, and compares it with caffec."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from caffec.compiler.rewrites.spelling.draft import Names
from caffec.diagnostics import Diagnostic
from caffec.export.comparison import compare, declared_inputs, sample_inputs, stray_share
from caffec.export.extras import require
from caffec.export.onnx.batch import Linear
from caffec.export.onnx.convert import Export
from caffec.export.onnx.writer import write_model
from caffec.ir.graph import Kind
from caffec.ir.types import Array
from caffec.runtime.net import Net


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
    """The largest relative difference, at the declared batch size and at another. A mismatch is an error."""
    names = Names([*export.inputs, *export.outputs])
    taps = {tensor: names.fresh("tap") for bottoms in export.host_bottoms.values() for tensor in bottoms}
    model = write_model(export.title, export.inputs, export.outputs | {name: (x, []) for x, name in taps.items()})
    for output in model.graph.output[len(export.outputs) :]:
        output.type.tensor_type.ClearField("shape")
    session = Session(model)
    strays = stray_share(net)

    declared, axis, errors = declared_inputs(net), export.batch, []
    first = axis.size_in(declared)
    for size in (first, first + axis.step) if axis.inputs else (first,):
        feed = sample_inputs(axis.shapes(declared, size))
        results = session.run(zero_states(export, size) | feed)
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


def zero_states(export: Export, batch: int) -> dict[str, Array]:
    """Zeros for every input, which is what a recurrent layer starts from."""
    return {
        name: np.zeros([int(size.at(batch)) if isinstance(size, Linear) else size for size in shape], np.float32)
        for name, (_, shape) in export.inputs.items()
    }
