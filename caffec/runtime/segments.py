"""Cuts a range of layers at the host layers that read blobs. What lies between is compiled as one unit."""

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass

from caffec.compiler.net.describe import NetInfo
from caffec.compiler.unit import Mode, Unit
from caffec.ir.net import LayerGraph
from caffec.ir.types import Shape


@dataclass(frozen=True)
class Segment:
    layers: range
    # True for a single host layer that has bottoms.
    on_host: bool
    # Host layers without bottoms. They run first, and the unit takes their tops as inputs.
    sources: tuple[int, ...]
    # The blobs it needs, those it changes if they are there, and all that it writes.
    reads: tuple[str, ...]
    aliases: tuple[str, ...]
    writes: frozenset[str]
    # What it computes that the caller observes or a later segment reads.
    results: tuple[str, ...]


def cut(net: LayerGraph, hosts: Container[int], layers: range, observe: Collection[str]) -> list[Segment]:
    cuts = [index for index in layers if index in hosts and net.layers[index].bottoms]
    bounds = sorted({layers.start, layers.stop, *cuts, *(index + 1 for index in cuts)})
    wanted = set(observe)
    segments = []
    for stop, start in zip(bounds[:0:-1], bounds[-2::-1], strict=True):
        segments.append(_segment(net, hosts, range(start, stop), start in cuts, wanted))
        wanted.update(segments[-1].reads)
    return segments[::-1]


def forward_unit(segment: Segment, mode: Mode, shapes: Mapping[str, Shape]) -> Unit:
    """`shapes` has those of the blobs that exist when the segment starts."""
    names = [*segment.reads, *(name for name in segment.aliases if name in shapes)]
    return Unit(mode, segment.layers, tuple((name, shapes[name]) for name in names), segment.results)


def backward_unit(
    info: NetInfo,
    segment: Segment,
    seeds: Mapping[str, Shape],
    observe: Collection[str],
    bottom_shapes: Mapping[int, tuple[Shape, ...]],
) -> Unit:
    """`seeds` has the shapes of the gradients that come from later layers."""
    # A data layer takes no gradient, so those of its tops are computed only if somebody asks.
    inert = {name for index in segment.sources if not info.uses[index] for name in info.net.layers[index].tops}
    return Unit(
        Mode.BACKWARD,
        segment.layers,
        tuple(seeds.items()),
        tuple(sorted((set(segment.reads) - inert).union(observe))),
        tuple(bottom_shapes.get(index, ()) for index in segment.layers),
    )


def declared_units(info: NetInfo, segments: Iterable[Segment], mode: Mode) -> list[Unit]:
    """The units of a whole pass in which every blob has its declared shape."""
    shapes: dict[str, Shape] = {}
    units = []
    for segment in segments:
        for index in segment.sources:
            shapes.update(zip(info.net.layers[index].tops, info.top_shapes[index], strict=True))
        if not segment.on_host:
            units.append(forward_unit(segment, mode, shapes))
        for index in segment.layers:
            shapes.update(zip(info.net.layers[index].tops, info.top_shapes[index], strict=True))
    return units


def _segment(net: LayerGraph, hosts: Container[int], layers: range, on_host: bool, wanted: set[str]) -> Segment:
    sources = () if on_host else tuple(index for index in layers if index in hosts)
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
    results = tuple(name for name in computed if name in wanted)
    optional = tuple(name for name in aliases if name not in reads)
    return Segment(layers, on_host, sources, tuple(reads), optional, frozenset(computed), results)
