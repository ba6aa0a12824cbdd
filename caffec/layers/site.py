"""What a layer function sees of the net around it."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from caffec.diagnostics import Diagnostic, warn
from caffec.ir import ops, opset
from caffec.ir.graph import RANDOM_KEY, Graph, IndexCheck, Kind, Port, Value
from caffec.ir.net import TRAIN, Layer
from caffec.ir.types import Shape, shape_text
from caffec.proto import Message

# Given the blob's position in the layer, its shape, its filler and whether it is learnable.
ParamResolver = Callable[[int, Shape, "Message | float", bool], Port]


class LayerSite:
    def __init__(self, layer: Layer, index: int, graph: Graph, resolve: ParamResolver, first_visit: bool) -> None:
        self.layer = layer
        self.message = layer.message
        self.graph = graph
        self.params: list[Port] = []
        self.states: list[Value] = []
        self._index = index
        self._resolve = resolve
        self._first_visit = first_visit
        self._ports: dict[Value, Port] = {}
        self._draws = 0

    @property
    def training(self) -> bool:
        return self.layer.phase == TRAIN

    @property
    def top_count(self) -> int:
        return len(self.layer.tops)

    def error(self, code: str, message: str, *path: str | int, help: str | None = None) -> Diagnostic:
        """An error to raise. The message continues `layer "name" `, and the path leads to the field at fault."""
        return self.layer.problem(code, message, *path, help=help)

    def warn(self, code: str, message: str, *path: str | int, help: str | None = None) -> None:
        """A layer is expanded once for each shape, but warns only once."""
        if self._first_visit:
            warn(self.layer.problem(code, message, *path, help=help))

    def axis(self, axis: int, x: Value, *path: str | int) -> int:
        """An axis of `x`, which may count from the end, counted from 0."""
        if not -x.rank <= axis < x.rank:
            raise self.error("bad-axis", f"uses axis {axis} of a blob of shape {shape_text(x.shape)}", *path)
        return axis % x.rank

    def constant(self, numbers: ArrayLike) -> Value:
        return self.graph.constant(numbers)

    def param(self, shape: Shape, filler: Message | float = 0.0, *, learnable: bool = True) -> Value:
        """The layer's next blob. `filler` is a FillerParameter or a constant."""
        port = self._resolve(len(self.params), shape, filler, learnable)
        self.params.append(port)
        return self._read(port, shape)

    def state(self, shape: Shape) -> Value:
        """A variable that starts at zero and carries over from one forward pass to the next.

        If its shape changes, it keeps its numbers in row order, as far as they go.
        """
        port = Port(Kind.STATE, f"{self._index}/{len(self.states)}")
        self.graph.input(port, shape)
        self.states.append(self._read(port, shape))
        return self.states[-1]

    def assign(self, variable: Value, value: Value) -> None:
        """Make `value` what a state, or a param that is not learnable, holds after this pass."""
        port = self._ports[variable]
        self.graph.outputs[port] = ops.reshape(value, self.graph.inputs[port].shape)

    def uniform(self, shape: Shape) -> Value:
        """Random numbers in [0, 1), new on each forward pass."""
        salt = zlib.crc32(f"{self._index}/{self._draws}".encode())
        self._draws += 1
        return ops.emit(opset.Uniform(shape, salt, self.graph.dtype), self.graph.input(RANDOM_KEY, (2,), "uint32"))

    def check_indices(self, indices: Value, limit: int, what: str, ignored: int | None = None) -> None:
        """Make the run fail if an index, once truncated, is neither in [0, limit) nor `ignored`."""
        whole = ops.trunc(indices)
        # Past 2**24 a float would round the limit, but holds each of these two parts exactly.
        good = (whole >= 0) * (whole - limit // 4096 * 4096 < limit % 4096)
        if ignored is not None:
            good = good + ops.equal(whole, ignored)
        lowest = float(np.finfo(np.float32).min)
        reportable = ops.where(ops.equal(indices, indices), ops.maximum(indices, lowest), math.inf)
        port = Port(Kind.CHECK, f"{self._index}/{what}")
        self.graph.outputs[port] = ops.max(ops.where(good, -math.inf, reportable))
        self.graph.checks[port] = IndexCheck(self._index, what, limit)

    def _read(self, port: Port, shape: Shape) -> Value:
        # An earlier layer that shares the variable may already have assigned to it.
        value = ops.reshape(self.graph.outputs.get(port, self.graph.inputs[port]), shape)
        self._ports[value] = port
        return value
