"""Runs a pass again, to get what it did not give out the first time. It leaves no trace, and calls no host layer."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from caffe._live.params import Using
from caffec.ir.graph import Kind, Port
from caffec.ir.types import Array
from caffec.runtime.net import Net
from caffec.runtime.run import Run
from caffec.runtime.weights import Scope

NO_GRADIENT = np.zeros((), np.float32)


class _Replay:
    def __init__(self, net: Net, scope: Scope) -> None:
        self._net = net
        self._checkpoint = net.weights.checkpoint(scope)

    @contextlib.contextmanager
    def _back_then(self) -> Iterator[None]:
        """The variables go back to what they were, and afterwards to what they are."""
        with Using(self._net):
            now, norm = self._net.weights.checkpoint(Scope.ALL), self._net.gradient_norm
            try:
                self._checkpoint.restore()
                self._net.calls.pull_params()
                yield
            finally:
                now.restore()
                self._net.gradient_norm = norm


class ForwardReplay(_Replay):
    """Of a range of layers going forward; or of the whole net, if backward and perhaps an update followed at once."""

    def __init__(
        self, net: Net, layers: range, feed: Mapping[str, Array], run: Run, scope: Scope = Scope.FORWARD
    ) -> None:
        super().__init__(net, scope)
        self.run = run
        self._layers = layers
        self._feed = feed
        self._blobs: dict[str, Array] | None = None
        self._diffs: dict[str, Array] | None = None

    def data(self, name: str) -> Array:
        """A script that reads a second blob often goes on to read the rest, so then one program gives them all."""
        if self._blobs is None or name not in self._blobs:
            layers = [self._net.graph.layers[index] for index in self._layers]
            names = [name] if self._blobs is None else dict.fromkeys(top for each in layers for top in each.tops)
            with self._back_then():
                self._blobs = self._net.forward(self._feed, self._layers, names, run=self.run).blobs
        return self._blobs.pop(name)

    def record(self, layers: Sequence[int]) -> None:
        with self._back_then():
            self._net.forward(self._feed, self._layers, (), layers, self.run)

    def diff(self, name: str) -> Array:
        if self._diffs is None:
            with self._back_then():
                self._diffs = self._net.blob_gradients(self._net.info.blob_shapes, self._feed, self.run)
        return self._diffs.get(name, NO_GRADIENT)

    def updates(self, rate: float, iteration: int) -> dict[Port, Array]:
        """What a step subtracted from each param, under the port of the param's gradient."""
        net = self._net
        with self._back_then():
            net.clear_gradients()
            net.accumulate_gradients(self._feed, (), self.run)
            net.update(rate, iteration)
            return {port: variable.copy() for port, variable in net.weights.of_kind(Kind.GRADIENT).items()}


class BackwardReplay(_Replay):
    """Of a range of layers with no host layer among them."""

    def __init__(
        self,
        net: Net,
        layers: range,
        seeds: Mapping[str, Array],
        edited: Mapping[int, Mapping[str, Array]],
        forwards: Mapping[int, ForwardReplay],
    ) -> None:
        super().__init__(net, Scope.FORWARD)
        self._layers = layers
        self._seeds = seeds
        self._edited = edited
        self._forwards = forwards
        self._diffs: dict[str, Array] | None = None

    def diff(self, name: str) -> Array:
        if self._diffs is None:
            net = self._net
            complete_tape(net, self._forwards)
            names = [bottom for index in self._layers for bottom in net.graph.layers[index].bottoms]
            with self._back_then():
                self._diffs = net.backward(self._seeds, self._layers, names, edited=self._edited)
        return self._diffs.get(name, NO_GRADIENT)


def complete_tape(net: Net, forwards: Mapping[int, ForwardReplay]) -> bool:
    """Put on the tape what each of these layers left in its pass. Gives whether anything was missing."""
    was_missing = False
    # Recording some layers can cost others a value that they shared.
    while stale := [replay for index, replay in forwards.items() if net.tape.run_of(index) is not replay.run]:
        stale[0].record([index for index, replay in forwards.items() if replay is stale[0]])
        was_missing = True
    return was_missing
