"""A net that runs: any range of its layers, forward or backward, with any blobs observed."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from caffec.backends import Device, backends
from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.ir.description import NetInfo
from caffec.ir.graph import COMMITTED, GRADIENT_NORM, ITERATION, LOSS, MAY_HIDE_NAN, RANDOM_KEY, RATE, Graph, Kind, Port
from caffec.ir.net import write_through
from caffec.ir.options import Options
from caffec.ir.program import Shapes
from caffec.ir.types import Array, Shape
from caffec.ir.unit import Edit, Mode, Recorded, Unit
from caffec.layers import layer_types
from caffec.runtime import footprint, segments
from caffec.runtime.calls import Calls, Misprediction
from caffec.runtime.executor import Executor
from caffec.runtime.hosts import Hosts
from caffec.runtime.programs import Programs
from caffec.runtime.run import Abandoned, Feed, Result, Run
from caffec.runtime.segments import Segment
from caffec.runtime.shortcut import Shortcut
from caffec.runtime.tape import Rereads, Tape, felt_backward_edits, find_rereads
from caffec.runtime.weights import Scope, Weights

_MAX_ROUTES = 4096


class _Request(NamedTuple):
    mode: Mode
    layers: range
    observe: tuple[str, ...]
    # For RECORD, the layers to put on the tape, if not all.
    taped: tuple[int, ...] | None = None
    observe_diffs: tuple[str, ...] = ()


class _Leg:
    """A segment, with its unit but for the shapes."""

    def __init__(self, segment: Segment, unit: Unit, stand_ins: Mapping[str, Array] = {}) -> None:
        self.segment = segment
        self.unit = unit
        # For the inputs that its program never reads, so that their changing shapes do not link it again.
        self.stand_ins = stand_ins
        self.inputs = [(name, Port(Kind.BLOB, name)) for name in segment.reads + segment.aliases]
        self.outputs = [(name, Port(Kind.BLOB, name)) for name in unit.observe]
        # With the shapes that it last ran on.
        self.latest = unit


class _Route(NamedTuple):
    """How a request is run."""

    legs: list[_Leg]
    rereads: Rereads
    # The blobs that those name.
    reread: tuple[str, ...]


class Net:
    """A checked net with its data sets open. It touches no device and fills no weights until it has to.

    A net is not thread-safe. Arrays that it returns are the caller's to keep.
    """

    def __init__(self, info: NetInfo, hosts: Hosts, programs: Programs, rank: int = 0) -> None:
        self.info = info
        self.graph = info.net
        self.all_layers = range(len(info.net.layers))
        self.hosts = hosts
        self.programs = programs
        self.rank = rank
        # Forward passes so far. With the seed it decides every random number that an op draws.
        self.passes = 0
        # The L2 norm of all gradients at the last update, if the solver clips them.
        self.gradient_norm = 0.0
        self.tape = Tape(info)
        self._outputs = tuple(info.net.outputs)
        self._dtype = np.dtype(programs.options.dtype)
        # Host layers that a program does not call, because their tops' shapes vary or they edit their bottoms.
        self._apart = {index for index, host in hosts.layers.items() if layer_types.get(host.layer.type).resizes}
        self._edits: set[Edit] = set()
        # Ranks cannot start a backward pass again once they have begun to exchange it, so they expect the worst.
        self._backward_edits = tuple(sorted(felt_backward_edits(info, hosts.layers if hosts.ranks > 1 else ())))
        self._routes: dict[_Request, _Route] = {}

    @property
    def options(self) -> Options:
        return self.programs.options

    @property
    def seed(self) -> int:
        return self.hosts.seed

    @functools.cached_property
    def device(self) -> Device:
        return backends.get(self.options.backend).open(self.options)

    @functools.cached_property
    def weights(self) -> Weights:
        footprint.check_memory(self.info, self.options)
        weights = Weights(self.info, self.device, self.options.dtype, self.seed)
        for index, host in self.hosts.layers.items():
            for use, array in zip(self.info.uses[index], host.params, strict=True):
                if use.owned:
                    weights.assign(use.param, array)
        return weights

    @functools.cached_property
    def executor(self) -> Executor:
        self.hosts.send_bytes(self.device.stages_inputs)
        return Executor(self.info, self.programs, self.device, self.weights)

    @functools.cached_property
    def calls(self) -> Calls:
        return Calls(self.info, self.hosts, self.weights)

    @functools.cached_property
    def can_fuse(self) -> bool:
        """Whether a step need store no gradient. A host layer's params have theirs where the layer can see them."""
        return not any(self.info.uses[index] for index in self.hosts.layers)

    def begin(self) -> Run:
        """The next pass, for a caller that runs it in parts or may want to repeat it."""
        self.executor.trim()
        self.passes += 1
        return Run(((self.hosts.seed + self.rank) % 2**32, (self.passes - 1) % 2**32))

    def forward(
        self,
        feed: Feed | None = None,
        layers: range | None = None,
        observe: Collection[str] | None = None,
        record: bool | Sequence[int] = False,
        run: Run | None = None,
    ) -> Result:
        """Run `layers` (all) and give the `observe`d blobs (the net's outputs) as they are at the end.

        `feed` holds the blobs that the range reads from earlier layers. A layer without bottoms runs unless all its
        tops are fed. With `record`, `backward` can follow: for all the layers, or for those listed.
        """
        layers, taped = (
            self.all_layers if layers is None else layers,
            None if isinstance(record, bool) else tuple(record),
        )
        request = _Request(Mode.RECORD if record else Mode.FORWARD, layers, self._observed(observe), taped)
        return self._run(request, feed, run, {})[0]

    def shortcut(self, feed: Mapping[str, Array], observe: Collection[str] | None) -> Shortcut | None:
        """For the pass that `forward(feed, observe=observe)` has just run, unless a host layer had a part in it."""
        request = _Request(Mode.FORWARD, self.all_layers, self._observed(observe))
        legs, hosts = self._route(request).legs, [host.layer for host in self.hosts.layers.values()]
        is_fed = all(layer_types.get(layer.type).is_input and feed.keys() >= {*layer.tops} for layer in hosts)
        return self.executor.shortcut(legs[0].latest, feed, request.observe) if is_fed and len(legs) == 1 else None

    def backward(
        self,
        diffs: Feed | None = None,
        layers: range | None = None,
        observe: Collection[str] = (),
        run: Run | None = None,
        edited: Mapping[int, Mapping[str, Array]] | None = None,
    ) -> dict[str, Array]:
        """Run `layers` in reverse, adding to the params' gradients, and give the gradients of the `observe`d blobs.

        `diffs` holds gradients of blobs that the range writes; loss weights are added to them. A blob that no gradient
        reaches is left out of the result. `edited` has the `backward_reads` of layers that are to see edits to them.
        """
        layers, seeds = self.all_layers if layers is None else layers, self._arrays(diffs)
        blobs, rereads = dict(self.tape.blobs), self._route(_Request(Mode.RECORD, layers, ())).rereads
        rereads = {index: names for index, names in rereads.items() if index in layers and set(names) <= blobs.keys()}
        for index, current in (edited or {}).items():
            blobs.update(current)
            rereads[index] = tuple(current)
        unit = Unit(
            Mode.BACKWARD,
            inputs=tuple({name: blobs[name].shape for names in rereads.values() for name in names}.items()),
            earlier=layers,
            recorded=self.tape.recorded(layers),
            seeds=tuple((name, seeds[name].shape) for name in sorted(seeds)),
            observe_diffs=tuple(sorted(set(observe))),
            rereads=tuple(sorted(rereads.items())),
        )
        inputs = {Port(Kind.DIFF, name): array for name, array in seeds.items()}
        inputs.update((Port(Kind.BLOB, name), blobs[name]) for name, _ in unit.inputs)
        run = run or Run((0, 0))
        while True:
            try:
                outputs, _ = self._execute(unit._replace(backward_edits=self._backward_edits), inputs, run)
                return {port.name: array for port, array in outputs.items() if port.kind is Kind.DIFF}
            except Misprediction as news:
                self._learn(news)

    def clear_gradients(self) -> None:
        self.calls.push_params()
        self.weights.clear_gradients()
        self.calls.pull_params()

    def accumulate_gradients(
        self, feed: Feed | None = None, observe: Collection[str] | None = None, run: Run | None = None
    ) -> Result:
        """A whole forward and backward pass."""
        return self._run(_Request(Mode.GRADIENTS, self.all_layers, self._observed(observe)), feed, run, {})[0]

    def blob_gradients(self, names: Collection[str], feed: Feed | None, run: Run) -> dict[str, Array]:
        """`accumulate_gradients`, for the gradients of these blobs."""
        outputs = self._run(_Request(Mode.GRADIENTS, self.all_layers, (), None, tuple(names)), feed, run, {})[1]
        return {port.name: array for port, array in outputs.items() if port.kind is Kind.DIFF}

    def update(self, rate: float, iteration: int, update_frozen: bool = False) -> bool:
        """Apply the solver to the accumulated gradients, which then hold what was subtracted.

        If they are not all finite, it changes nothing and gives False.
        """
        unit = Unit(Mode.UPDATE, update_frozen=update_frozen)
        outputs, _ = self._execute(unit, {RATE: rate, ITERATION: iteration}, Run((0, 0)))
        return bool(outputs.get(COMMITTED, True))

    def step(
        self,
        rate: float,
        iteration: int,
        feed: Feed | None = None,
        observe: Collection[str] | None = None,
        run: Run | None = None,
    ) -> Result:
        """Forward, backward and update, all or nothing, for a net that `can_fuse`. No gradient is stored."""
        request = _Request(Mode.STEP, self.all_layers, self._observed(observe))
        return self._run(request, feed, run, {RATE: rate, ITERATION: iteration})[0]

    def propagate_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """Every blob's shape, as far as it follows from those given without running anything."""
        found = dict(shapes)
        for segment in segments.cut(self.graph, self.hosts.layers, self.hosts.layers, self.all_layers, ()):
            for index in segment.layers if segment.on_host else segment.sources:
                layer = self.graph.layers[index]
                tops = self.hosts.opened(index).reshape([found[name] for name in layer.bottoms])
                found.update(zip(layer.tops, map(tuple, tops or ()), strict=False))
            if not segment.on_host:
                inputs = tuple((name, found[name]) for name in segment.reads)
                found.update(self.programs.compiler.blob_shapes(Unit(Mode.FORWARD, segment.layers, inputs)))
        return found

    def declared_units(self, mode: Mode) -> Iterator[Unit]:
        """The units of a whole pass in which every blob has its declared shape."""
        shapes: dict[str, Shape] = {}
        recorded: list[Recorded] = []
        for leg in self._route(_Request(mode, self.all_layers, self._outputs)).legs:
            segment, unit = leg.segment, leg.unit
            for index in segment.sources:
                shapes.update(zip(self.graph.layers[index].tops, self.info.top_shapes[index], strict=True))
            unit = unit._replace(inputs=segment.inputs(shapes), recorded=tuple(recorded) if unit.earlier else ())
            if not segment.on_host:
                yield unit
            if unit.taped and mode is not Mode.RECORD:
                index = segment.layers.start
                declared = Recorded(index, self.info.bottom_shapes[index], self.info.top_shapes[index])
                recorded += [declared] if segment.on_host else self.programs.find(unit)[1].shapes.recorded
            for index in segment.layers:
                shapes.update(zip(self.graph.layers[index].tops, self.info.top_shapes[index], strict=True))

    def call_hosts_apart(self) -> None:
        """Call no host layer from within a program any more, as happens once its bottoms change shape."""
        self._apart.update(index for index, host in self.hosts.layers.items() if host.layer.bottoms)
        self._routes.clear()

    def graphs(self, mode: Mode) -> list[Graph]:
        """The lowered graphs of the `declared_units`. Making them needs no device."""
        return [self.programs.find(unit)[1].graph for unit in self.declared_units(mode)]

    def reseed(self, seed: int, restart: bool) -> None:
        """Draw as a net made with this seed would. With `restart`, data sets start again from their first record."""
        self.passes = 0
        self.hosts.reseed(seed, restart)

    def move_to(self, options: Options) -> None:
        device = backends.get(options.backend).open(options)
        self.weights.move_to(device)
        self.device, self.programs = device, Programs(options, self.programs.make_compiler)
        self.hosts.send_bytes(device.stages_inputs)
        self.executor = Executor(self.info, self.programs, device, self.weights)
        self.tape = Tape(self.info)

    def close(self) -> None:
        self.hosts.close()

    def _observed(self, observe: Collection[str] | None) -> tuple[str, ...]:
        return self._outputs if observe is None else tuple(observe)

    def _route(self, request: _Request) -> _Route:
        route = self._routes.get(request)
        if route is None:
            if len(self._routes) > _MAX_ROUTES:
                self._routes.clear()
            route = self._routes[request] = self._plan_route(request)
        return route

    def _plan_route(self, request: _Request) -> _Route:
        """In training, all segments but the last leave their tape, and the last holds all backward and the update."""
        mode, layers, observe, taped, observe_diffs = request
        self._require(observe, self.info.blob_shapes)
        trains = mode in (Mode.GRADIENTS, Mode.STEP)
        rereads = {} if mode is Mode.FORWARD else find_rereads(self.info, self.hosts.layers, self._edits)
        reread = tuple(dict.fromkeys(name for names in rereads.values() for name in names))
        # Nothing is gained by calling the last layer from within a program, unless backward follows there.
        apart = self._apart if trains else self._apart | {layers.stop - 1}
        cut = segments.cut(self.graph, self.hosts.layers, apart, layers, (*observe, *reread))
        if trains and (not cut or cut[-1].on_host):
            cut.append(Segment(range(layers.stop, layers.stop), False, (), (), (), (), ()))
        legs = []
        for segment in cut[:-1] if trains else cut:
            needs = [] if mode is Mode.FORWARD else [x for x in segment.layers if self.info.backward.layers[x]]
            needs = needs if taped is None else [index for index in needs if index in taped]
            unit = Unit(Mode.RECORD if needs else Mode.FORWARD, segment.layers, (), segment.results, tuple(needs))
            legs.append(_Leg(segment, unit, self._stand_ins(segment) if cut[1:] else {}))
        if trains:
            last = cut[-1]
            last = dataclasses.replace(last, aliases=tuple(sorted({*last.aliases, *reread} - {*last.reads})))
            results = tuple(name for name in last.results if name in observe)
            unit = Unit(mode, last.layers, (), results, (), range(layers.start, last.layers.start))
            unit = unit._replace(rereads=tuple(rereads.items()), backward_edits=self._backward_edits)
            legs.append(_Leg(last, unit._replace(observe_diffs=observe_diffs)))
        return _Route(legs, rereads, reread)

    def _stand_ins(self, segment: Segment) -> dict[str, Array]:
        layers, dtype = self.graph.layers, self.options.dtype
        used = {
            name for x in segment.layers if x not in segment.sources for name in layers[x].bottoms + layers[x].written
        }
        return {
            name: np.broadcast_to(np.zeros((), dtype), shape)
            for index in segment.sources
            if not (self.info.backward.layers[index] or any(layers[index].loss_weights))
            for name, shape in zip(layers[index].tops, self.info.top_shapes[index], strict=True)
            if name not in used
        }

    def _run(
        self, request: _Request, feed: Feed | None, run: Run | None, controls: dict[Port, ArrayLike]
    ) -> tuple[Result, dict[Port, Array]]:
        run, blobs = run or self.begin(), self._arrays(feed)
        controls[RANDOM_KEY] = run.key
        while True:
            route = self._route(request)
            # One program is all or nothing by itself.
            statistics = self.weights.checkpoint(Scope.STATISTICS) if len(route.legs) > 1 else None
            try:
                result, outputs = self._follow(route, request, dict(blobs), run, controls)
            except Abandoned:
                raise
            except BaseException as error:
                if statistics:
                    statistics.restore()
                if not isinstance(error, Misprediction):
                    raise
                self._learn(error)
                continue
            if statistics and not result.committed:
                statistics.restore()
            return result, outputs

    def _learn(self, news: Misprediction) -> None:
        self._apart.update(news.layers)
        self._edits.update(news.edits)
        self._backward_edits = tuple(sorted({*self._backward_edits, *news.backward_edits}))
        self._routes.clear()

    def _follow(
        self, route: _Route, request: _Request, blobs: dict[str, Array], run: Run, controls: dict[Port, ArrayLike]
    ) -> tuple[Result, dict[Port, Array]]:
        loss = 0.0
        outputs: dict[Port, Array] = {}
        shapes: dict[str, Shape] = {}
        for leg in route.legs:
            segment, unit = leg.segment, leg.latest
            for index in segment.sources:
                self.calls.run_source(index, blobs, run)
            if segment.on_host:
                self._require(segment.reads, blobs)
                loss += self._call_apart(unit, blobs, run)
                continue
            named, inputs = [], controls.copy()
            for name, port in leg.inputs:
                if name in blobs:
                    inputs[port] = array = leg.stand_ins.get(name, blobs[name])
                    named.append((name, array.shape))
                elif name in segment.reads:
                    self._require([name], blobs)
            if segment.calls and any(shape != self.info.blob_shapes[name] for name, shape in named):
                raise Misprediction(segment.calls)
            if unit.inputs != tuple(named):
                unit = leg.latest = unit._replace(inputs=tuple(named))
            if unit.earlier:
                unit, inputs[LOSS], loss = unit._replace(recorded=self.tape.recorded(unit.earlier)), loss, 0.0
            outputs, found = self._execute(unit, inputs, run, bool(segment.sources))
            for name, port in leg.outputs:
                if port in outputs:
                    blobs[name] = outputs[port]
            if unit.taped:
                self.tape.add(found.recorded, run)
            shapes.update(found.blobs)
            loss += float(outputs.get(LOSS, 0.0))
        if request.mode is Mode.RECORD:
            self.tape.blobs.update((name, blobs[name].copy()) for name in route.reread if name in blobs)
        if len(route.legs) > 1 or not shapes:
            shapes.update((name, array.shape) for name, array in blobs.items())
        observed = {}
        try:
            for name in request.observe:
                # A data layer's top may still be bytes.
                observed[name] = np.asarray(blobs[name])
        except KeyError:
            self._require(request.observe, blobs)
        return Result(observed, loss, shapes, bool(outputs.get(COMMITTED, True))), outputs

    def _call_apart(self, unit: Unit, blobs: dict[str, Array], run: Run) -> float:
        """Gives the layer's loss."""
        index = unit.layers.start
        layer = self.graph.layers[index]
        bottoms = [blobs[name] for name in layer.bottoms]
        tops, edits = self.calls.forward(index, bottoms, run)
        if news := {(index, name) for name in edits} - self._edits:
            raise Misprediction([index], news)
        blobs.update(zip(layer.tops, tops, strict=True))
        for top, names in layer.aliases.items():
            write_through(blobs, names, blobs[top], np.reshape)
        for bottom, array in edits.items():
            write_through(blobs, self.graph.sharing.get(bottom, [bottom]), array, np.reshape)
        if unit.taped:
            # A bottom that the backward program never meets keeps its declared shape, which spares a new link.
            wanted, declared = self.info.backward.bottoms[index], self.info.bottom_shapes[index]
            read = {*layer_types.get(layer.type).backward_reads(layer), *(name for _, name in self._backward_edits)}
            shapes = tuple(
                array.shape if wants or name in read else shape
                for name, array, wants, shape in zip(layer.bottoms, bottoms, wanted, declared, strict=True)
            )
            self.tape.add([Recorded(index, shapes, tuple(x.shape for x in tops))], run)
        return sum(weight * float(top.sum()) for top, weight in zip(tops, layer.loss_weights, strict=True) if weight)

    def _execute(
        self, unit: Unit, inputs: Mapping[Port, ArrayLike], run: Run, reads_data: bool = False
    ) -> tuple[dict[Port, Array], Shapes]:
        calls = self.calls
        calls.push_params()
        meanwhile = self._stage_next_batch if reads_data and self.device.stages_inputs else None
        serve = functools.partial(calls.serve, run)
        outputs, graph, shapes = self.executor.run(unit, inputs, serve, meanwhile, run.destinations)
        calls.pull_params()
        if MAY_HIDE_NAN in outputs and outputs[MAY_HIDE_NAN] > 0 and not unit.keeps_nan:
            return self._execute(unit._replace(keeps_nan=True), inputs, run)
        for port, check in graph.checks.items():
            if outputs[port] > -np.inf:
                raise check.problem(self.graph.layers[check.layer], float(outputs[port]))
        if GRADIENT_NORM in outputs:
            self.gradient_norm = float(outputs[GRADIENT_NORM])
        return outputs, shapes

    def _stage_next_batch(self) -> None:
        """It is only looked at, so the data layers' positions stay where a snapshot needs them."""
        batches = [batch for host in self.hosts.layers.values() if (batch := host.prefetched()) is not None]
        if batches:
            self.device.stage([top for batch in batches for top in batch])

    def _arrays(self, feed: Feed | None) -> dict[str, Array]:
        if not feed:
            return {}
        arrays = {}
        for name, numbers in feed.items():
            if name not in self.info.blob_shapes:
                self._require([name], ())
            arrays[name] = np.asarray(numbers, self._dtype)
        return arrays

    def _require(self, names: Collection[str], available: Collection[str]) -> None:
        absent = [name for name in names if name not in available]
        for name in sorted(absent, key=self.info.blob_shapes.__contains__):
            if name not in self.info.blob_shapes:
                advice = suggest(name, self.info.blob_shapes)
                raise Diagnostic("unknown-blob", f"the net has no blob {quoted(name)}", help=advice)
            raise Diagnostic("missing-blob", f"blob {quoted(name)} is neither given nor made by the layers run")
