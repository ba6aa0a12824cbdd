"""Walks a net that may not compile, and learns what it can of each layer."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from caffec.api.planning import check_shape_names
from caffec.backends import backends
from caffec.compiler.net.expansion import expand_layer
from caffec.compiler.net.filter_layers import filter_layers
from caffec.compiler.net.insert_splits import insert_splits
from caffec.compiler.net.params import ParamTable
from caffec.compiler.net.select_engines import select_engines
from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.diagnostics import Diagnostic
from caffec.formats.files import FilePath
from caffec.formats.weights import StoredLayer, WeightsFile
from caffec.grammar import Skipped, parse_file
from caffec.grammar.upgrade import upgrade_net
from caffec.ir import cost
from caffec.ir.description import NetInfo, Param, ParamUse
from caffec.ir.graph import Graph, Kind, Port
from caffec.ir.net import Layer, LayerGraph, NetState
from caffec.ir.options import Options
from caffec.ir.types import Shape
from caffec.layers import HostContext, layer_types
from caffec.proto import Document, Message
from caffec.runtime.hosts import Hosts
from caffec.runtime.loading import has_fixed_weights, match_weights

_STAND_IN_SIZE = 128


@dataclass(eq=False)
class LayerFacts:
    layer: Layer
    # None where a problem here or earlier leaves them unknown.
    top_shapes: Sequence[Shape] | None = None
    uses: list[ParamUse] = field(default_factory=list)
    # Known even where the shapes are not.
    has_params: bool = False
    # None for a host layer.
    flops: int | None = None

    @property
    def parameters(self) -> int:
        """Shared ones count for their first user."""
        return sum(math.prod(use.shape) for use in self.uses if use.owned)


@dataclass
class Inspection:
    name: str
    phase: str
    layers: list[LayerFacts] = field(default_factory=list)
    unsupported: list[Layer] = field(default_factory=list)
    without_weights: list[Layer] = field(default_factory=list)
    problems: list[Diagnostic] = field(default_factory=list)


def read_leniently(path: FilePath) -> tuple[Document, list[Diagnostic]]:
    """A net in today's format, and the errors of the fields that were left out of it."""
    skipped: Skipped = {}
    document = parse_file(path, "NetParameter", skipped)
    if skipped and not (document.message.layer or document.message.layers):
        raise next(iter(skipped))
    return upgrade_net(document), list(skipped)


def inspect_net(
    document: Document, state: NetState, shapes: Mapping[str, Shape], files: Sequence[WeightsFile]
) -> Inspection:
    net = filter_layers(document, state)
    if not net.layers:
        raise Diagnostic("empty-net", f"the net has no layers in phase {state.phase}", help="is this the right file?")
    check_shape_names(document, shapes)
    walk = _Walk(net, shapes)
    for layer in net.layers:
        walk.visit(layer)
    try:
        insert_splits(filter_layers(document, state))
    except Diagnostic as problem:
        walk.result.problems.append(problem)
    if files:
        _match_weights(walk.result, files)
    return walk.result


class _Walk:
    def __init__(self, net: LayerGraph, shapes: Mapping[str, Shape]) -> None:
        self.result = Inspection(net.name, net.state.phase)
        self._state = net.state
        self._given = shapes
        self._blobs: dict[str, Shape] = {}
        self._params = ParamTable()
        self._table = backends.get("cpu").kernels(Options(optimize=False))

    def visit(self, layer: Layer) -> None:
        facts = LayerFacts(layer)
        self.result.layers.append(facts)
        if layer.type not in layer_types:
            self.result.unsupported.append(layer)
        else:
            try:
                self._describe(facts)
            except Diagnostic as problem:
                self.result.problems.append(problem)
        # Otherwise a top that is written in place is taken to keep its shape.
        if facts.top_shapes is not None:
            self._blobs.update(zip(layer.tops, facts.top_shapes, strict=False))
        elif not layer.bottoms:
            self._blobs.update((top, self._given[top]) for top in layer.tops if top in self._given)

    def _describe(self, facts: LayerFacts) -> None:
        layer = facts.layer
        alone = LayerGraph("", self._state, [layer])
        select_engines(alone, self._table)
        bottoms = [self._blobs[name] for name in layer.bottoms if name in self._blobs]
        known = len(bottoms) == len(layer.bottoms)
        if layer_types.get(layer.type).expand is None:
            if known:
                self._probe(facts, alone, bottoms)
        elif known:
            _expand(facts, bottoms, self._params, first_visit=True)
        else:
            # Made-up shapes still show whether it has weights.
            guess = LayerFacts(layer)
            shape = (1, layer.message.convolution_param.group, _STAND_IN_SIZE, _STAND_IN_SIZE)
            with contextlib.suppress(Diagnostic):
                _expand(guess, [shape] * len(layer.bottoms), ParamTable(), first_visit=False)
            facts.has_params = guess.has_params

    def _probe(self, facts: LayerFacts, alone: LayerGraph, bottoms: list[Shape]) -> None:
        with contextlib.closing(Hosts(alone, HostContext(shapes=self._given))) as hosts:
            try:
                facts.top_shapes, params = hosts.probe(0, bottoms)
            except Diagnostic as problem:
                if not bottoms and not layer_types.get(facts.layer.type).is_input:
                    problem.notes = (*problem.notes, "to go on without it, give its shape: --shape data=64,3,224,224")
                raise
            # A Python layer's own code may raise anything.
            except Exception as error:
                raise facts.layer.problem("layer-failed", f"failed in its setup: {error!r}") from error
        facts.uses = [self._params.declare(facts.layer, place, shape, 0.0, True) for place, shape in enumerate(params)]
        facts.has_params = bool(params)


def _expand(facts: LayerFacts, bottoms: Sequence[Shape], params: ParamTable, first_visit: bool) -> None:
    graph, uses = Graph("float32"), []

    def declare(position: int, shape: Shape, filler: Message | float, learnable: bool) -> Port:
        facts.has_params = True
        uses.append(params.declare(facts.layer, position, shape, filler, learnable))
        graph.input(uses[-1].param.port, uses[-1].param.shape, invariant=True)
        return uses[-1].param.port

    tops = expand_layer(graph, 0, facts.layer, [graph.value(shape) for shape in bottoms], declare, first_visit).tops
    graph.outputs = {Port(Kind.BLOB, str(position)): top for position, top in enumerate(tops)}
    remove_dead_nodes(graph)
    facts.top_shapes, facts.uses = [top.shape for top in tops], uses
    facts.flops = sum(cost.flops(node) for node in graph.nodes if not node.outputs[0].invariant)


def _match_weights(result: Inspection, files: Sequence[WeightsFile]) -> None:
    named: set[Layer] = set()
    filled: set[Param] = set()
    for file in files:
        stored: dict[str, deque[StoredLayer]] = defaultdict(deque)
        for each in file.layers:
            if each.blobs:
                stored[each.name].append(each)
        for facts in result.layers:
            if not (facts.has_params and stored[facts.layer.name]):
                continue
            named.add(facts.layer)
            info = NetInfo(LayerGraph("", NetState(), [facts.layer]), uses=[facts.uses])
            try:
                filled |= match_weights(info, WeightsFile(file.name, [stored[facts.layer.name].popleft()])).keys()
            except Diagnostic as problem:
                result.problems.append(problem)
    for facts in result.layers:
        borrows_all = facts.uses and all(use.param in filled for use in facts.uses)
        if facts.has_params and facts.layer not in named and not borrows_all and not has_fixed_weights(facts.uses):
            result.without_weights.append(facts.layer)
