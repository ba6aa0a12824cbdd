"""A net's host layers: making them, and running them between compiled ranges."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from caffec.ir.net import Layer, LayerGraph
from caffec.ir.types import Array, Shape
from caffec.layers import HostContext, HostLayer, layer_types
from caffec.layers.data import Input
from caffec.runtime.data import sources
from caffec.runtime.data.dummy_data import DummyData


class Hosts:
    def __init__(self, net: LayerGraph, context: Callable[[int], HostContext], shapes: Mapping[str, Shape]) -> None:
        """`shapes` overrides what the layers without bottoms declare."""
        hosted = [(index, layer) for index, layer in enumerate(net.layers) if _is_host(layer)]
        self.layers = {index: _make(layer, context(index), shapes) for index, layer in hosted}
        self._shapes = shapes
        self._net = net
        self._unopened: set[int] = set()

    def probe(self, index: int, bottoms: Sequence[Shape]) -> tuple[Sequence[Shape], Sequence[Shape]]:
        """The shapes of a layer's tops and params."""
        host = self.layers[index]
        layer = host.layer
        given = [] if layer.bottoms else [self._shapes.get(name) for name in layer.tops]
        if layer.type in sources and given and given[0] is not None and not isinstance(host, DummyData):
            # With its shape given, a data set need not be on the machine that compiles. Labels follow the batch.
            self._unopened.add(index)
            tops = [given[0][:1]] * len(layer.tops)
        else:
            tops = host.setup(bottoms)
        if given:
            tops = [shape if override is None else override for shape, override in zip(tops, given, strict=True)]
        if isinstance(host, Input):
            host.shapes = tops
        return [tuple(shape) for shape in tops], [array.shape for array in host.params]

    def opened(self, index: int) -> HostLayer:
        if index in self._unopened:
            self.layers[index].setup([])
            self._unopened.discard(index)
        return self.layers[index]

    def renew_sources(self, context: Callable[[int], HostContext]) -> None:
        """Replace the data layers, but for those that hold the caller's own arrays."""
        for index, host in self.layers.items():
            if host.layer.type in sources and host.layer.type != "MemoryData":
                host.close()
                self.layers[index] = _make(host.layer, context(index), self._shapes)
                self._unopened.add(index)

    def forward(self, index: int, blobs: dict[str, Array]) -> list[Array]:
        """Run a layer on `blobs`, and put its tops there. Gives the bottoms that it read."""
        host = self.opened(index)
        layer = host.layer
        bottoms = [blobs[name] for name in layer.bottoms]
        tops = host.forward(bottoms)
        if len(tops) != len(layer.tops):
            raise layer.problem("wrong-top-count", f"has {len(layer.tops)} tops, but gave {len(tops)}", "top")
        blobs.update((name, np.asarray(top, host.context.dtype)) for name, top in zip(layer.tops, tops, strict=True))
        for top, names in layer.aliases.items():
            _write_through(blobs, names, blobs[top])
        for bottom, array in host.overwritten_bottoms().items():
            _write_through(blobs, self._net.sharing.get(bottom, [bottom]), array)
        return bottoms

    def backward(
        self,
        index: int,
        bottoms: Sequence[Array],
        tops: Sequence[Array],
        wanted: Sequence[bool],
        diffs: dict[str, Array],
    ) -> Sequence[Array | None]:
        """Run a layer backward, and put its bottoms' gradients in `diffs`. Gives those of its params."""
        host = self.layers[index]
        layer = host.layer
        top_diffs = [np.full_like(top, weight) for top, weight in zip(tops, layer.loss_weights, strict=True)]
        for name, diff in zip(layer.tops, top_diffs, strict=True):
            if name in diffs:
                diff += diffs.pop(name) if name in layer.bottoms else diffs[name]
            for alias in layer.aliases.get(name, []):
                diff += diffs.pop(alias).reshape(diff.shape) if alias in diffs else 0
        gradients = host.backward(top_diffs, bottoms, wanted)
        for name, wants, gradient in zip(layer.bottoms, wanted, gradients, strict=False):
            if wants and gradient is not None:
                diffs[name] = np.asarray(gradient, host.context.dtype)
        return gradients[len(bottoms) :]

    def close(self) -> None:
        for host in self.layers.values():
            host.close()


def _write_through(blobs: dict[str, Array], names: Sequence[str], array: Array) -> None:
    """Give `array` to the blobs that are the same storage in Caffe, each in its own shape."""
    same_size = [name for name in names if name in blobs and blobs[name].size == array.size]
    blobs.update((name, array.reshape(blobs[name].shape)) for name in same_size)


def _is_host(layer: Layer) -> bool:
    return layer_types.get(layer.type).expand is None


def _make(layer: Layer, context: HostContext, shapes: Mapping[str, Shape]) -> HostLayer:
    host = (layer_types.get(layer.type).host or sources.get(layer.type, layer.span("type")))(layer, context)
    if isinstance(host, DummyData):
        host.given = shapes
    return host
