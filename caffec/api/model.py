"""Inference from Python: `caffec.load` and what it gives."""

import dataclasses
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffec import proto, system
from caffec.api.nets import Weights, open_net, open_trained
from caffec.api.planning import draft_plan, read_plan
from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.formats.files import FilePath
from caffec.formats.plan import Plan, is_plan
from caffec.garbage import collection_paused
from caffec.ir.net import TEST, NetState
from caffec.ir.options import Options
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers import layer_types
from caffec.proto import Document
from caffec.runtime import progress
from caffec.runtime.net import Net
from caffec.runtime.opening import phase_name
from caffec.runtime.shortcut import Shortcut

_models: "weakref.WeakSet[Model]" = weakref.WeakSet()


class Model:
    """A net with its weights. Any thread may call `run`; the calls take turns. It can be pickled."""

    def __init__(self, net: Net, plan: Plan) -> None:
        self._net = net
        self._source = plan.net.message, plan.shapes
        self._lock = threading.Lock()
        # For the latest pass, with the `outputs` that it was asked for.
        self._shortcut: Shortcut | None = None
        self._asked: tuple[str, ...] | None = None
        _models.add(self)
        sources = [host.layer for host in net.hosts.layers.values() if not host.layer.bottoms]
        self._feedable = {top: layer for layer in sources for top in layer.tops}
        # The blobs that `run` must be given, with the shapes that the net declares for them.
        self.inputs: dict[str, Shape] = {
            top: shape
            for layer, shapes in zip(net.graph.layers, net.info.top_shapes, strict=True)
            if layer_types.get(layer.type).is_input
            for top, shape in zip(layer.tops, shapes, strict=True)
        }
        self.outputs: list[str] = list(net.graph.outputs)

    def run(
        self, inputs: Mapping[str, ArrayLike] | None = None, outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """The net's outputs, or the blobs named, as new arrays. Inputs may change shape from call to call."""
        asked = None if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs)
        with self._lock:
            shortcut = self._shortcut
            if shortcut and type(inputs) is dict and asked == self._asked and (blobs := shortcut.run(inputs)):
                self._net.passes += 1
                return blobs
        feed = self._feed({} if inputs is None else inputs)
        with self._lock:
            # It would keep its program, and the arena, from being freed.
            shortcut = self._shortcut = None
            blobs = self._net.forward(feed, observe=asked).blobs
            self._shortcut, self._asked = self._net.shortcut(feed, asked), asked
            return blobs

    def _feed(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            example = quoted(next(iter(self._feedable), "data"))
            raise Diagnostic("bad-input", "inputs must be a dict by blob name", help=f"write run({{{example}: x}})")
        feed = {name: self.input_array(name, numbers) for name, numbers in inputs.items()}
        for name in self.inputs:
            if name not in feed:
                raise Diagnostic(
                    "missing-input", f"the input {quoted(name)} was not given", self._feedable[name].span()
                )
        return feed

    def close(self) -> None:
        """Release the data sets that the net reads, if any."""
        with self._lock:
            self._net.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy needs none of the files that this model came from, and goes on from where it is."""
        net, (message, shapes) = self._net, self._source
        with self._lock:
            arrays = [net.weights.data(param).copy() for param in net.info.params]
            parts = (message.SerializePartialToString(), shapes, net.graph.state, net.options)
            return _unpickle, (*parts, arrays, progress.capture(net))

    def input_array(self, name: str, numbers: ArrayLike) -> Array:
        """The numbers as `run` takes them for this input, or an error if it does not."""
        if name not in self._feedable:
            advice = suggest(str(name), self._feedable) or "its inputs are " + ", ".join(map(quoted, self._feedable))
            raise Diagnostic("unknown-input", f"the net has no input {quoted(str(name))}", help=advice)
        try:
            array = np.asarray(numbers).astype(self._net.options.dtype, casting="same_kind", copy=False)
        except (TypeError, ValueError):
            raise Diagnostic("bad-input", f"the input {quoted(name)} is not an array of real numbers") from None
        declared = self.inputs.get(name)
        # An image without its batch axis would often run, as a batch of channels. Axes of 1 at the end mean nothing.
        if declared and array.ndim < len(declared) and any(size != 1 for size in declared[array.ndim :]):
            message = (
                f"the input {quoted(name)} has shape {shape_text(array.shape)}, too few axes for {shape_text(declared)}"
            )
            index = ", ".join(["None"] * (len(declared) - array.ndim))
            raise Diagnostic("bad-input", message, help=f"the first axis is the batch: for one item, pass x[{index}]")
        self._feedable[name].check_size(array.shape)
        return array


def _unpickle(
    message: bytes,
    shapes: dict[str, Shape],
    state: NetState,
    options: Options,
    arrays: Sequence[Array],
    saved: dict[str, Any],
) -> Model:
    document = Document(proto.message_class("NetParameter").FromString(message))
    net = open_net(document, state, options, shapes=shapes, seed=saved["seed"])
    for param, array in zip(net.info.params, arrays, strict=True):
        net.weights.assign(param, array)
    progress.resume(net, saved)
    return Model(net, Plan(document, "", options, {state.phase: state}, shapes=shapes))


def _renew_locks() -> None:
    """The thread that held one has not come along. The run that it had begun has changed nothing yet."""
    for model in _models:
        model._lock = threading.Lock()


system.at_fork(after_in_child=_renew_locks)


@collection_paused()
def load(
    source: FilePath | Plan,
    *,
    weights: Weights = None,
    threads: int | None = None,
    backend: str | None = None,
    gpu: int | None = None,
    phase: str | None = None,
    stages: Sequence[str] = (),
    level: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] = (),
    dtype: str | None = None,
) -> Model:
    """Open a plan or a prototxt, in phase TEST. What is given here overrides the plan; `gpu` implies "cuda"."""
    if isinstance(source, Plan) or is_plan(source):
        if stages or level is not None or shapes or outputs:
            raise Diagnostic("usage", "a plan's stages, level, shapes and outputs are chosen when it is compiled")
        plan = source if isinstance(source, Plan) else read_plan(source)
    else:
        plan = draft_plan(
            source, Options(), phase=phase or TEST, stages=stages, level=level, shapes=shapes, outputs=outputs
        )
    options = dataclasses.replace(
        plan.options,
        threads=threads,
        backend=backend or (plan.options.backend if gpu is None else "cuda"),
        gpu=gpu or 0,
        dtype=dtype or plan.options.dtype,
    )
    return Model(open_trained(plan, phase_name(phase or TEST), options, weights), plan)
