"""A net that runs: any range of its layers, forward or backward, with any blobs observed."""

import functools
import secrets
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from caffec.backends import Device, backends
from caffec.compiler.net.describe import describe
from caffec.compiler.pipeline import Compiler, Observer, build_layers, ignore_passes
from caffec.compiler.unit import Mode, Unit
from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.grammar import Document
from caffec.ir.graph import GRADIENT_NORM, ITERATION, LOSS, RANDOM_KEY, RATE, Graph, Kind, Port
from caffec.ir.net import NetState
from caffec.ir.options import Options
from caffec.ir.specialise import specialise
from caffec.ir.types import Array, Shape
from caffec.layers import HostContext
from caffec.proto import Message
from caffec.runtime import segments
from caffec.runtime.executor import Executor
from caffec.runtime.footprint import check_memory
from caffec.runtime.hosts import Hosts
from caffec.runtime.segments import Segment
from caffec.runtime.tape import Tape
from caffec.runtime.weights import Weights, check_fillers

Feed = Mapping[str, ArrayLike]


class Result(NamedTuple):
    blobs: dict[str, Array]
    loss: float


class Net:
    """Constructing one checks the net and opens its data sets, but touches no device and fills no weights.

    A net is not thread-safe. Arrays that it returns are the caller's to keep.
    """

    def __init__(
        self,
        document: Document,
        state: NetState,
        options: Options,
        *,
        solver: Message | None = None,
        shapes: Mapping[str, Shape] | None = None,
        seed: int | None = None,
        rank: int = 0,
        ranks: int = 1,
        observe_passes: Observer = ignore_passes,
    ) -> None:
        self.options = options
        self.seed = secrets.randbits(32) if seed is None else seed
        self.rank = rank
        self.ranks = ranks
        # Forward passes so far. With the seed it decides every random number that an op draws.
        self.passes = 0
        # What the layers without bottoms last gave, or were fed. Feeding it again repeats a pass.
        self.last_batch: dict[str, Array] = {}
        # The L2 norm of all gradients at the last update, if the solver clips them.
        self.gradient_norm = 0.0
        table = backends.get(options.backend).kernels(options)
        self.graph = build_layers(document, state, table, observe_passes)
        self.all_layers = range(len(self.graph.layers))
        self.hosts = Hosts(self.graph, self._host_context, shapes or {})
        self.info = describe(self.graph, options.dtype, self.hosts.probe)
        check_fillers(self.info)
        self.compiler = Compiler(self.info, table, options, solver, ranks)
        self._check_memory = functools.cache(functools.partial(check_memory, self.compiler))
        self._cut = functools.lru_cache(256)(functools.partial(segments.cut, self.graph, self.hosts.layers))
        self._tape = Tape(self.graph)

    @functools.cached_property
    def device(self) -> Device:
        return backends.get(self.options.backend).open(self.options)

    @functools.cached_property
    def weights(self) -> Weights:
        self._check_memory()
        weights = self._new_weights()
        for index, host in self.hosts.layers.items():
            for use, array in zip(self.info.uses[index], host.params, strict=True):
                if use.owned:
                    weights.assign(use.param, array)
        return weights

    @functools.cached_property
    def executor(self) -> Executor:
        return Executor(self.compiler, self.device, self.weights.variable)

    @functools.cached_property
    def is_one_unit(self) -> bool:
        """Whether forward and backward can be one program: no host layer reads a blob or has params."""
        return not any(self.graph.layers[index].bottoms or self.info.uses[index] for index in self.hosts.layers)

    def forward(
        self,
        feed: Feed | None = None,
        layers: range | None = None,
        observe: Collection[str] | None = None,
        record: bool = False,
    ) -> Result:
        """Run `layers` (all) and give the `observe`d blobs (the net's outputs) as they are at the end.

        `feed` holds the blobs that the range reads from earlier layers. A layer without bottoms runs
        unless all its tops are fed. With `record`, `backward` can follow.
        """
        return self._forward(Mode.RECORD if record else Mode.FORWARD, feed, layers, observe, {})

    def backward(
        self, diffs: Feed | None = None, layers: range | None = None, observe: Collection[str] = ()
    ) -> dict[str, Array]:
        """Run `layers` in reverse, adding to the params' gradients, and give the gradients of the `observe`d blobs.

        `diffs` holds gradients of blobs that the range writes; loss weights are added to them. A blob that
        no gradient reaches is left out of the result.
        """
        pending = self._arrays(diffs)
        for segment in reversed(self._cut(self.all_layers if layers is None else layers, ())):
            if segment.on_host:
                self._host_backward(segment.layers[0], pending)
                continue
            seeds = {name: pending.pop(name) for name in sorted(segment.writes.intersection(pending))}
            if any(self.info.backward.layers[index] for index in segment.layers):
                pending.update(self._unit_backward(segment, seeds, observe))
            for index in segment.sources:
                self._host_backward(index, pending)
        return {name: pending[name] for name in observe if name in pending}

    def accumulate_gradients(self, feed: Feed | None = None, observe: Collection[str] | None = None) -> Result:
        """A whole forward and backward pass."""
        if self.is_one_unit:
            return self._forward(Mode.GRADIENTS, feed, None, observe, {})
        result = self.forward(feed, None, observe, record=True)
        self.backward()
        return result

    def update(self, rate: float, iteration: int, update_frozen: bool = False) -> None:
        """Apply the solver to the accumulated gradients, which then hold what was subtracted."""
        self._execute(Unit(Mode.UPDATE, update_frozen=update_frozen), {RATE: rate, ITERATION: iteration})

    def step(
        self, rate: float, iteration: int, feed: Feed | None = None, observe: Collection[str] | None = None
    ) -> Result:
        """Forward, backward and update as one program, for a net that `is_one_unit`. No gradient is stored."""
        return self._forward(Mode.STEP, feed, None, observe, {RATE: rate, ITERATION: iteration})

    def declared_units(self, mode: Mode) -> list[Unit]:
        """The units that a whole pass at the declared shapes compiles."""
        return segments.declared_units(self.info, self._cut(self.all_layers, tuple(self.graph.outputs)), mode)

    def graphs(self, mode: Mode) -> list[Graph]:
        """The lowered graphs of a whole pass at the declared shapes. Making them needs no device."""
        found = [specialise(self.compiler.compile(unit), unit.sizes) for unit in self.declared_units(mode)]
        return [each.graph for each in found if each]

    def reseed(self, seed: int) -> None:
        """Draw as a net made with this seed would. Data sets start again from their first record."""
        self.seed = seed
        self.hosts.renew_sources(self._host_context)

    def close(self) -> None:
        self.hosts.close()

    def _new_weights(self) -> Weights:
        return Weights(self.info, self.device, self.options.dtype, self.seed)

    def _execute(
        self, unit: Unit, inputs: Mapping[Port, ArrayLike], meanwhile: Callable[[], None] | None = None
    ) -> dict[Port, Array]:
        """Every unit runs through here, for a subclass to see."""
        outputs = self.executor.run(unit, inputs, meanwhile)
        if GRADIENT_NORM in outputs:
            self.gradient_norm = float(outputs.pop(GRADIENT_NORM))
        return outputs

    def _host_context(self, index: int) -> HostContext:
        identity = f"{self.seed}/{self.graph.state.phase}/{index}"
        return HostContext(self.options.dtype, zlib.crc32(identity.encode()), self.rank, self.ranks)

    def _forward(
        self,
        mode: Mode,
        feed: Feed | None,
        layers: range | None,
        observe: Collection[str] | None,
        controls: dict[Port, ArrayLike],
    ) -> Result:
        self._check_memory()
        observed = tuple(self.graph.outputs if observe is None else observe)
        blobs, loss = self._arrays(feed), 0.0
        controls[RANDOM_KEY] = ((self.seed + self.rank) % 2**32, self.passes % 2**32)
        self.passes += 1
        for segment in self._cut(self.all_layers if layers is None else layers, observed):
            for index in segment.sources:
                fed = {name: blobs[name] for name in self.graph.layers[index].tops if name in blobs}
                if len(fed) < max(len(self.graph.layers[index].tops), 1):
                    self._host_forward(index, blobs, mode)
                    blobs.update(fed)
                self.last_batch.update((name, blobs[name]) for name in self.graph.layers[index].tops)
            self._require(segment.reads, blobs)
            if segment.on_host:
                layer = self.graph.layers[segment.layers[0]]
                self._host_forward(segment.layers[0], blobs, mode)
                weighted = zip(layer.tops, layer.loss_weights, strict=True)
                loss += sum(weight * float(blobs[top].sum()) for top, weight in weighted if weight)
            else:
                loss += self._unit_forward(mode, segment, blobs, controls)
        self._require(observed, blobs)
        return Result({name: blobs[name] for name in observed}, loss)

    def _unit_forward(
        self, mode: Mode, segment: Segment, blobs: dict[str, Array], controls: dict[Port, ArrayLike]
    ) -> float:
        unit = segments.forward_unit(segment, mode, {name: array.shape for name, array in blobs.items()})
        inputs = controls | {Port(Kind.BLOB, name): blobs[name] for name, _ in unit.shapes}
        staging = segment.sources and self.device.stages_inputs
        outputs = self._execute(unit, inputs, self._stage_next_batch if staging else None)
        blobs.update((port.name, array) for port, array in outputs.items() if port.kind is Kind.BLOB)
        if mode is Mode.RECORD:
            self._tape.arrays.update((port, array) for port, array in outputs.items() if port.kind is Kind.TAPE)
            self._tape.bottom_shapes.update(self.executor.shapes(unit).bottoms)
        return float(outputs.get(LOSS, 0.0))

    def _stage_next_batch(self) -> None:
        """It is only looked at, so the data layers' positions stay where a snapshot needs them."""
        batches = [batch for host in self.hosts.layers.values() if (batch := host.upcoming()) is not None]
        if batches:
            self.device.stage([top for batch in batches for top in batch])

    def _unit_backward(self, segment: Segment, seeds: dict[str, Array], observe: Collection[str]) -> dict[str, Array]:
        self._tape.require(index for index in segment.layers if index not in segment.sources)
        shapes = {name: array.shape for name, array in seeds.items()}
        unit = segments.backward_unit(self.info, segment, shapes, observe, self._tape.bottom_shapes)
        diffs = {Port(Kind.DIFF, name): diff for name, diff in seeds.items()}
        outputs = self._execute(unit, self._tape.arrays | diffs)
        return {port.name: array for port, array in outputs.items()}

    def _host_forward(self, index: int, blobs: dict[str, Array], mode: Mode) -> None:
        self._lend_params(index)
        bottoms = self.hosts.forward(index, blobs)
        self._take_back_params(index)
        if mode is Mode.RECORD:
            tops = [blobs[name] for name in self.graph.layers[index].tops]
            self._tape.host_blobs[index] = ([array.copy() for array in bottoms], tops)

    def _host_backward(self, index: int, pending: dict[str, Array]) -> None:
        layer, uses = self.graph.layers[index], self.info.uses[index]
        if not self.info.backward.layers[index] or not (layer.bottoms or uses):
            for name in layer.in_place_tops:
                pending.pop(name, None)
            return
        self._tape.require([index])
        self._lend_params(index)
        bottoms, tops = self._tape.host_blobs[index]
        wanted = self.info.backward.bottoms[index]
        gradients = self.hosts.backward(index, bottoms, tops, wanted, pending)
        self._take_back_params(index)
        for use, gradient in zip(uses, gradients, strict=False):
            if gradient is not None:
                variable = self.weights.gradient(use.param)
                variable.write(variable.read() + np.reshape(gradient, variable.shape))

    def _lend_params(self, index: int) -> None:
        uses = self.info.uses[index]
        self.hosts.layers[index].params = [self.weights.data(use.param).read().reshape(use.shape) for use in uses]

    def _take_back_params(self, index: int) -> None:
        """A Python layer may have edited them."""
        for use in self.info.uses[index]:
            self.weights.data(use.param).commit()

    def _arrays(self, feed: Feed | None) -> dict[str, Array]:
        self._require(feed or (), self.info.blob_shapes)
        return {name: np.asarray(numbers, self.options.dtype) for name, numbers in (feed or {}).items()}

    def _require(self, names: Collection[str], available: Collection[str]) -> None:
        for name in names:
            if name not in self.info.blob_shapes:
                advice = suggest(name, self.info.blob_shapes)
                raise Diagnostic("unknown-blob", f"the net has no blob {quoted(name)}", help=advice)
            if name not in available:
                raise Diagnostic("missing-blob", f"blob {quoted(name)} is neither given nor made by the layers run")
