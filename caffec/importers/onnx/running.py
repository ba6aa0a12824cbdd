"""Runs ONNX by its own libraries: single nodes on constants, and the whole model for the import's check."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from caffec.diagnostics import Diagnostic, printable
from caffec.importers.onnx.reading import FREE_BATCH, blaming
from caffec.ir.types import Array
from caffec.log import logger
from caffec.proto import Message

# The inputs and the outputs, by name.
Run = tuple[dict[str, Array], dict[str, Array]]


def evaluate(node: Message, opsets: Mapping[str, int], inputs: Mapping[str, Any]) -> list[Any]:
    declare = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph([node], "", [*map(declare, inputs)], [*map(declare, filter(None, node.output))])
    with np.errstate(all="ignore"):
        results = iter(ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, dict(inputs)))
    return [x if isinstance(x := next(results) if name else [], list) else np.asarray(x) for name in node.output]


def sample_runs(model: Message) -> list[Run]:
    """On numbers in [0, 1), and on wider ones of both signs unless the model has no finite results for those."""
    run, generator = _runner(model), np.random.default_rng(0)

    def sample(draw: Callable[[list[int]], Array]) -> Run:
        feed = {}
        for each in model.graph.input:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
            shape = [dim.dim_value for dim in each.type.tensor_type.shape.dim]
            numbers = (
                draw(shape) if dtype.kind == "f" else generator.integers(256 if dtype == np.uint8 else 2, size=shape)
            )
            feed[each.name] = np.asarray(numbers, np.float32).astype(dtype)
        try:
            with np.errstate(all="ignore"):
                results = run(feed)
        # Its exceptions have no common base.
        except Exception as error:
            message = f"the model does not run, so its import cannot be checked: {printable(str(error))}"
            raise Diagnostic("import-unchecked", message, notes=["no file was written"]) from error
        return feed, {each.name: np.asarray(x, np.float64) for each, x in zip(model.graph.output, results, strict=True)}

    runs = [sample(generator.random)]
    with contextlib.suppress(Diagnostic):
        wide = sample(lambda shape: generator.normal(0, 3, shape))
        runs += [wide] if all(np.isfinite(x).all() for x in wide[1].values()) else []
    return runs


def larger_batch_runs(model: Message) -> list[Run]:
    """With one more item. There are none if the model does not take that."""
    larger = copy.deepcopy(model)
    axes = [
        dim for each in larger.graph.input for dim in each.type.tensor_type.shape.dim if dim.denotation == FREE_BATCH
    ]
    for dim in axes:
        dim.dim_value += 1
    with contextlib.suppress(Diagnostic):
        return sample_runs(larger) if axes else []
    return []


def _runner(model: Message) -> Callable[[dict[str, Array]], Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return functools.partial(session.run, None)
    # It lags behind the newest opset, and lacks some operators in float64.
    except Exception:
        logger.info("ONNX Runtime cannot load the model, so ONNX's slower reference evaluator runs it")
        with blaming("it cannot be run"):
            return functools.partial(ReferenceEvaluator(model).run, None)
