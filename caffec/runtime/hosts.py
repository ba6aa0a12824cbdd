"""A net's host layers: making them, calling them, and keeping their params equal to the net's."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from caffec.backends.images import ByteImages
from caffec.ir.net import Layer, LayerGraph
from caffec.ir.types import Array, Shape
from caffec.layers import HostContext, HostLayer, layer_types
from caffec.layers.blob import same_bits
from caffec.runtime import interrupts
from caffec.runtime.data import sources
from caffec.runtime.variables import Variable


class Reply(NamedTuple):
    """What a call to a host layer gave: its tops, or its bottoms' gradients."""

    arrays: Sequence[Array]
    # The bottoms that it edited.
    edits: Mapping[str, Array]


class Mirror:
    """Keeps an array of a host layer, which the layer and scripts may hold on to, equal to a variable."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._seen = array.copy()

    def push(self, variable: Variable) -> None:
        if not same_bits(self._array, self._seen):
            variable.write(self._array.reshape(variable.shape))
            self._seen = self._array.copy()

    def pull(self, variable: Variable) -> None:
        self._array[...] = self._seen[...] = variable.read().reshape(self._array.shape)


def host_class(layer: Layer) -> type[HostLayer]:
    return layer_types.get(layer.type).host or sources.get(layer.type)


def _array_unless_bytes(top: Any, dtype: str) -> Array | ByteImages:
    return top if isinstance(top, ByteImages) else np.asarray(top, dtype)


class Hosts:
    def __init__(self, net: LayerGraph, context: HostContext) -> None:
        """`context` has the net's seed, from which each layer's is made."""
        self._net = net
        self._context = context
        self.layers = {
            index: host_class(layer)(layer, self._context_of(index))
            for index, layer in enumerate(net.layers)
            if layer_types.get(layer.type).expand is None
        }
        self._unopened: set[int] = set()
        self._probed: dict[int, tuple[Sequence[Shape], Sequence[Shape]]] = {}
        self._bottoms: dict[int, dict[str, Array]] = {}
        self._unread: dict[int, list[Reply]] = {}
        self._as_top: Callable[[Any, str], Any] = np.asarray

    @property
    def seed(self) -> int:
        return self._context.seed

    @property
    def ranks(self) -> int:
        return self._context.ranks

    def probe(self, index: int, bottoms: Sequence[Shape]) -> tuple[Sequence[Shape], Sequence[Shape]]:
        """Set a layer up, once, and give the shapes of its tops and params."""
        if index not in self._probed:
            host, layer = self.layers[index], self._net.layers[index]
            layer_type = layer_types.get(layer.type)
            given = [None if layer.bottoms else self._context.shapes.get(name) for name in layer.tops]
            if layer_type.is_source and not layer_type.declares_shapes and given[0] is not None:
                # With its shape given, a data set need not be on the machine that compiles.
                self._unopened.add(index)
                tops = host.assumed_shapes(given[0])
            else:
                tops = host.setup(bottoms)
            tops = [tuple(shape if other is None else other) for shape, other in zip(tops, given, strict=True)]
            self._probed[index] = tops, [array.shape for array in host.params]
        return self._probed[index]

    def is_unopened(self, index: int) -> bool:
        return index in self._unopened

    def opened(self, index: int) -> HostLayer:
        if index in self._unopened:
            self.layers[index].setup([])
            self._unopened.discard(index)
        return self.layers[index]

    def send_bytes(self, wanted: bool) -> None:
        """Whether data layers are to give `ByteImages` where they can, for the tops that no host layer reads."""
        if not wanted and self._as_top is np.asarray:
            return
        from caffec.runtime.data.stream import RecordStream

        self._as_top = _array_unless_bytes if wanted else np.asarray
        read_on_host = {name for host in self.layers.values() for name in host.layer.bottoms}
        for host in self.layers.values():
            if isinstance(host, RecordStream):
                host.send_bytes(wanted and read_on_host.isdisjoint(host.layer.tops[:1]))

    def reseed(self, seed: int, restart: bool) -> None:
        """With `restart`, data layers are as they would be in a net made with this seed."""
        self._context = dataclasses.replace(self._context, seed=seed)
        for index, host in self.layers.items():
            if restart and host.reopens and not (host.layer.bottoms or host.params):
                host.close()
                self.layers[index] = type(host)(host.layer, self._context_of(index))
                self._unopened.add(index)
            else:
                host.reseed(self._context_of(index))
        self.send_bytes(self._as_top is not np.asarray)

    def forward(self, index: int, bottoms: Sequence[Array]) -> Reply:
        if self._unread.get(index):
            return self._unread[index].pop(0)
        host = self.opened(index)
        with interrupts.held_once():
            tops = host.forward(bottoms)
        if len(tops) != len(host.layer.tops):
            message = f"has {len(host.layer.tops)} tops, but gave {len(tops)}"
            raise host.layer.problem("wrong-top-count", message, "top")
        return Reply([self._as_top(top, self._context.dtype) for top in tops], self._take_edits(index, bottoms))

    def unread(self, index: int, batches: list[Reply]) -> None:
        """Make these what the next calls of `forward` give, for a layer that cannot `seek`."""
        self._unread[index] = batches + self._unread.get(index, [])

    def backward(
        self, index: int, top_diffs: Sequence[Array], wanted: Sequence[bool], current: Mapping[str, Array]
    ) -> tuple[list[Array | None], Mapping[str, Array]]:
        """The gradient of each bottom and then of each param, as far as there are any; and the bottoms it edited."""
        host = self.layers[index]
        host.replace_blobs(current)
        bottoms = [current[name] if name in current else self.bottom(index, name) for name in host.layer.bottoms]
        with interrupts.held_once():
            gradients = list(host.backward(top_diffs, bottoms, wanted))
        return gradients, self._take_edits(index, bottoms)

    def bottom(self, index: int, name: str) -> Array:
        """As the layer's last call left it."""
        return self._bottoms[index][name]

    def close(self) -> None:
        for host in self.layers.values():
            host.close()

    def _take_edits(self, index: int, bottoms: Sequence[Array]) -> dict[str, Array]:
        host = self.layers[index]
        edits = host.overwritten_bottoms()
        self._bottoms[index] = dict(zip(host.layer.bottoms, bottoms, strict=True)) | edits
        return edits

    def _context_of(self, index: int) -> HostContext:
        identity = f"{self._context.seed}/{self._net.state.phase}/{index}"
        return dataclasses.replace(self._context, seed=zlib.crc32(identity.encode()))
