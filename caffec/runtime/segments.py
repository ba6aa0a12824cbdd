"""Cuts a range of layers into segments. Each is one program, or a host layer that is called between two."""

import itertools
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass

from caffec.ir.net import LayerGraph
from caffec.ir.types import Shape
from caffec.ir.unit import NamedShapes
from caffec.layers import layer_types


@dataclass(frozen=True)
class Segment:
    layers: range
    # True for a single host layer that has bottoms.
    on_host: bool
    # Host layers without bottoms. They run first, and the program takes their tops as inputs.
    sources: tuple[int, ...]
    # The host layers that the program calls.
    calls: tuple[int, ...]
    # The blobs it needs, and those it changes if they are there.
    reads: tuple[str, ...]
    aliases: tuple[str, ...]
    # What it computes that the caller observes or a later segment reads.
    results: tuple[str, ...]

    def inputs(self, shapes: Mapping[str, Shape]) -> NamedShapes:
        """`shapes` has those of the blobs that exist when the segment starts."""
        return tuple((name, shapes[name]) for name in (*self.reads, *self.aliases) if name in shapes)


def cut(
    net: LayerGraph, hosts: Collection[int], apart: Container[int], layers: range, observe: Collection[str]
) -> list[Segment]:
    """The host layers with bottoms that are in `apart` get segments of their own."""
    bounds, alone, has_called = {layers.start, layers.stop}, set(), False
    for index in (each for each in hosts if each in layers):
        layer = net.layers[index]
        if layer.bottoms and index in apart:
            alone.add(index)
            bounds.update((index, index + 1))
            has_called = False
        elif has_called and not layer.bottoms and not layer_types.get(layer.type).is_source:
            # A user's code runs in the order of the file.
            bounds.add(index)
            has_called = False
        else:
            has_called |= bool(layer.bottoms)
    wanted, segments, ends = set(observe), [], sorted(bounds, reverse=True)
    for stop, start in itertools.pairwise(ends):
        segments.append(_segment(net, hosts, range(start, stop), start in alone, wanted))
        wanted.update(segments[-1].reads)
    return segments[::-1]


def _segment(net: LayerGraph, hosts: Container[int], layers: range, on_host: bool, wanted: set[str]) -> Segment:
    hosted = [] if on_host else [index for index in layers if index in hosts]
    sources = tuple(index for index in hosted if not net.layers[index].bottoms)
    reads: dict[str, None] = {}
    computed: dict[str, None] = {}
    aliases: dict[str, None] = {}
    for index in layers:
        layer = net.layers[index]
        if index in sources:
            reads.update(dict.fromkeys(layer.tops))
            continue
        reads.update((name, None) for name in layer.bottoms if name not in computed or name in aliases)
        aliases.update((name, None) for name in layer.written[len(layer.tops) :] if name not in computed)
        computed.update(dict.fromkeys(layer.written))
    calls = tuple(index for index in hosted if index not in sources)
    optional = tuple(name for name in aliases if name not in reads)
    results = tuple(name for name in computed if name in wanted)
    return Segment(layers, on_host, sources, calls, tuple(reads), optional, results)
