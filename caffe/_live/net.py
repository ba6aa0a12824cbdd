"""The runtime's net, made to keep its blobs up to date whoever runs it: a script or a solver."""

import contextlib
import functools
import gc
import math
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from caffe._live.blobs import Blobs
from caffe._live.edits import Edits
from caffe._live.python_params import Twin
from caffe._live.replay import Replay, Stage
from caffe._live.variables import LiveWeights
from caffe._live.views import Clock, Interest
from caffec.backends import backends
from caffec.compiler.autodiff.tape import blob_ports
from caffec.compiler.net.expand import expand
from caffec.compiler.unit import Job, Mode, Unit
from caffec.ir.graph import RANDOM_KEY, Graph, Kind, Port
from caffec.ir.options import Options
from caffec.ir.types import Array
from caffec.layers.python import PythonLayer
from caffec.runtime.net import Feed, Net, Result

# A net with fewer numbers than this in its blobs and weights is not worth a run of the cycle collector.
_LARGE = 2**20


@dataclass
class Callbacks:
    before: list[Callable[[int], object]] = field(default_factory=list)
    after: list[Callable[[int], object]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.before or self.after)

    def around(self, indices: range) -> Iterator[range]:
        """Each layer as a range of its own, to be run between the calls."""
        for index in indices:
            for callback in self.before:
                callback(index)
            yield range(index, index + 1)
            for callback in self.after:
                callback(index)


class LiveNet(Net):
    weights: LiveWeights
    _existing: ClassVar[weakref.WeakSet["LiveNet"]] = weakref.WeakSet()

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        # Scripts count on `del net` to make room for the next one, but a net's parts refer to each other.
        if any(net._size() > _LARGE for net in self._existing):
            gc.collect()
        super().__init__(*arguments, **keywords)
        self.clock = Clock()
        self.blobs = Blobs(self.info, self.clock)
        self._edits = Edits(self.info, self.blobs)
        self.forward_callbacks = Callbacks()
        self.backward_callbacks = Callbacks()
        # While this is set, another pass is sure to follow before the script can look.
        self.unseen = False
        self.interest_in_updates = Interest(self.clock)
        self._interest_in_tape = Interest(self.clock)
        # For each layer that has run and needs backward: the pass that can give its tape, or None once it has.
        self._taped_by: dict[int, Replay | None] = {}
        # A fused step stores no gradients. This is the one whose updates they are to hold.
        self._owed_updates: Replay | None = None
        self._twins: list[Twin] = []
        self._moves_seen = LiveWeights.moves
        self._existing.add(self)

    @property
    def is_one_unit(self) -> bool:
        """A solver fuses forward and backward only if this holds, so it does not while a script is in between."""
        if self.forward_callbacks or self.backward_callbacks or not super().is_one_unit:
            return False
        return not self._watched_diffs(self.all_layers) and not self._seeds(self.all_layers)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The script's edits to the weights count from here, and what happens to them inside shows afterwards."""
        if self._moves_seen != LiveWeights.moves:
            self._moves_seen = LiveWeights.moves
            self.executor.unbind()
        for twin in self._twins:
            twin.notice_edits()
        self.weights.notice_edits()
        try:
            yield
        finally:
            self._twins = list(self._python_twins())

    def fill_weights(self) -> None:
        """Draw the weights that no file has given, so that every later pass can name their versions."""
        with self.in_use():
            for param in self.info.params:
                self.weights.data(param)

    def move_to(self, options: Options) -> None:
        table = backends.get(options.backend).kernels(options)
        self.device = backends.get(options.backend).open(options)
        for index, layer in enumerate(self.graph.layers):
            if index not in self.hosts.layers:
                layer.engine = table.choose_engine(layer)
        self.weights.move_to(self.device, options)
        self.options, self.compiler = options, replace(self.compiler, table=table, options=options)
        for cached in ("executor", "_stage"):
            self.__dict__.pop(cached, None)

    def expanded(self, unit: Unit) -> Job:
        """The unit as ops, compiled no further."""
        job = Job(self.info, unit, self.compiler.table, self.options, None)
        expand.run(Graph(self.options.dtype), job)
        return job

    def settle_gradients(self) -> None:
        """Make the params' gradients what they would be in Caffe."""
        if self._owed_updates:
            self.interest_in_updates.note_use(missed=True)
            updates, self._owed_updates = self._owed_updates.updates(), None
            self.weights.clear_gradients()
            for port, array in updates.items():
                self.weights.variable(port, array.shape).write(array)

    def clear_gradients(self) -> None:
        with self.in_use():
            self._owed_updates = None
            self.weights.clear_gradients()

    def accumulate_gradients(self, feed: Feed | None = None, observe: Collection[str] | None = None) -> Result:
        # Only a solver calls this, after it has cleared the gradients.
        self._owed_updates = None
        return super().accumulate_gradients(feed, observe)

    def update(self, rate: float, iteration: int, update_frozen: bool = False) -> None:
        with self.in_use():
            self.settle_gradients()
            super().update(rate, iteration, update_frozen)

    def backward(
        self, diffs: Feed | None = None, layers: range | None = None, observe: Collection[str] = ()
    ) -> dict[str, Array]:
        layers = self.all_layers if layers is None else layers
        found = {}
        for part in self.backward_callbacks.around(layers[::-1]) if self.backward_callbacks else [layers]:
            with self.in_use():
                self.settle_gradients()
                self._complete_tape(part)
                wanted = [*observe, *self._watched_diffs(part)]
                found.update(super().backward({**self._seeds(part), **(diffs or {})}, part, wanted))
        return {name: found[name] for name in observe if name in found}

    @functools.cached_property
    def _stage(self) -> Stage:
        return Stage(self.compiler, self.device)

    def _size(self) -> int:
        weights = sum(math.prod(param.shape) for param in self.info.params)
        return weights + sum(blob.count for blob in self.blobs.values())

    def _new_weights(self) -> LiveWeights:
        return LiveWeights(self.info, self.device, self.options, self.seed)

    def _python_twins(self) -> Iterator[Twin]:
        for index, host in self.hosts.layers.items():
            if isinstance(host, PythonLayer):
                for use, blob in zip(self.info.uses[index], host.instance.blobs, strict=False):
                    yield Twin(blob.data, self.weights.data(use.param))
                    yield Twin(blob.diff, self.weights.gradient(use.param))

    def _watched_diffs(self, layers: range) -> list[str]:
        return [name for name in self.blobs.backward_use(layers).computed if self.blobs[name].diff_slot.is_watched]

    def _seeds(self, layers: range) -> dict[str, Array]:
        """Caffe keeps a loss weight in the blob's diff, and the runtime adds it by itself."""
        blobs = {name: self.blobs[name] for name in self.blobs.backward_use(layers).seeds}
        seeds = {name: blob.diff - blob.diff_slot.fill for name, blob in blobs.items() if not blob.diff_slot.is_blank}
        return {name: seed for name, seed in seeds.items() if seed.any()}

    def _complete_tape(self, layers: range) -> None:
        """A layer that has never run forward goes backward from what its bottoms hold."""
        needed = [index for index in layers if self.info.backward.layers[index]]
        self._edits.notice()
        edited = [index for index in needed if self._edits.touch(index) and self._fits_tape(index)]
        for index in layers:
            layer = self.graph.layers[index]
            self._tape.bottom_shapes.setdefault(index, tuple(self.blobs[name].shape for name in layer.bottoms))
            if (index in needed and index not in self._taped_by) or (index in edited and index in self.hosts.layers):
                self._tape_from(index, self._contents(layer.bottoms))
            elif index in edited and (bottoms := self._edits.bottoms_to_retape(index)):
                self._tape_from(index, bottoms)
        replays = {index: replay for index in needed if (replay := self._taped_by[index])}
        self._interest_in_tape.note_use(missed=bool(replays))
        for replay in set(replays.values()):
            indices = [index for index, each in self._taped_by.items() if each is replay]
            prefixes = tuple(f"{index}/" for index in indices)
            self._tape.arrays.update(
                (port, array) for port, array in replay.tape().items() if port.name.startswith(prefixes)
            )
            self._taped_by.update(dict.fromkeys(indices))
        for index in edited:
            self._edit_tape(index, self._edits.taped_blobs(index))

    def _fits_tape(self, index: int) -> bool:
        """A blob that has been reshaped since the layer ran has no meaning for it."""
        shapes = tuple(self.blobs[name].shape for name in self.graph.layers[index].bottoms)
        return index in self.hosts.layers or shapes == self._tape.bottom_shapes.get(index)

    def _edit_tape(self, index: int, arrays: dict[str, Array]) -> None:
        if arrays:
            shapes = tuple(zip(self.graph.layers[index].bottoms, self._tape.bottom_shapes[index], strict=True))
            (layer,) = self.expanded(Unit(Mode.FORWARD, range(index, index + 1), shapes)).expanded
            for name, port in blob_ports(layer):
                if name in arrays and port in self._tape.arrays and arrays[name].size == self._tape.arrays[port].size:
                    self._tape.arrays[port] = arrays[name].reshape(self._tape.arrays[port].shape)

    def _contents(self, names: Collection[str]) -> dict[str, Array]:
        return {name: self.blobs[name].data.copy() for name in names}

    def _tape_from(self, index: int, bottoms: dict[str, Array]) -> None:
        layer = self.graph.layers[index]
        if index in self.hosts.layers:
            arrays = [bottoms[name] for name in layer.bottoms], list(self._contents(layer.tops).values())
            self._tape.host_blobs[index] = arrays
            if isinstance(host := self.hosts.layers[index], PythonLayer):
                host.replace_data(*arrays)
            self._taped_by[index] = None
            return
        unit = Unit(Mode.RECORD, range(index, index + 1), tuple((name, x.shape) for name, x in bottoms.items()))
        inputs: dict[Port, ArrayLike] = {Port(Kind.BLOB, name): array for name, array in bottoms.items()}
        self._tape.bottom_shapes[index] = tuple(bottoms[name].shape for name in layer.bottoms)
        self._taped_by[index] = self._replay(unit, inputs | {RANDOM_KEY: (0, 0)})

    def _replay(self, unit: Unit, inputs: Mapping[Port, ArrayLike]) -> Replay:
        kinds = (Kind.PARAM, Kind.STATE, Kind.HISTORY) if unit.mode is Mode.STEP else (Kind.PARAM, Kind.STATE)
        return Replay(self._stage, unit, inputs, self.weights.versions(kinds))

    def _forward(
        self,
        mode: Mode,
        feed: Feed | None,
        layers: range | None,
        observe: Collection[str] | None,
        controls: dict[Port, ArrayLike],
    ) -> Result:
        layers = self.all_layers if layers is None else layers
        observe = self.graph.outputs if observe is None else observe
        self.clock.now += not self.unseen
        if mode is Mode.FORWARD and self._interest_in_tape.is_keen:
            mode = Mode.RECORD
        if not self.forward_callbacks:
            return self._forward_part(mode, feed or {}, layers, observe, controls)
        this_pass, loss = self.passes, 0.0
        for part in self.forward_callbacks.around(layers):
            self.passes, layer = this_pass, self.graph.layers[part.start]
            given = {name: feed[name] for name in layer.tops if name in feed} if feed and not layer.bottoms else {}
            loss += self._forward_part(mode, given, part, layer.tops, controls).loss
        return Result({name: self.blobs[name].data.copy() for name in observe}, loss)

    def _forward_part(
        self, mode: Mode, feed: Feed, layers: range, observe: Collection[str], controls: dict[Port, ArrayLike]
    ) -> Result:
        use = self.blobs.forward_use(layers)
        # Copies, because a replay needs them as they are now.
        fed = self._contents([name for name in use.fed if name not in feed])
        self._edits.note_forward(layers)
        # What a layer writes in place over an input, the next pass reads.
        carried = {self.blobs[name].data_slot for name in use.fed}
        watched = [name for slot, name in use.computed.items() if slot in carried or slot.is_watched]
        with self.in_use():
            result = super()._forward(mode, {**fed, **feed}, layers, dict.fromkeys([*observe, *watched]), controls)
        return Result({name: result.blobs[name] for name in observe}, result.loss)

    def _execute(
        self, unit: Unit, inputs: Mapping[Port, ArrayLike], meanwhile: Callable[[], None] | None = None
    ) -> dict[Port, Array]:
        replay = None if self.unseen or unit.mode is Mode.UPDATE else self._replay(unit, inputs)
        outputs = super()._execute(unit, inputs, meanwhile)
        if unit.mode not in (Mode.BACKWARD, Mode.UPDATE):
            self._show_data(unit, outputs, replay)
        if replay and unit.mode not in (Mode.FORWARD, Mode.RECORD):
            self._show_diffs(unit, outputs, replay)
        if unit.mode is Mode.STEP:
            self._owed_updates = replay
        return outputs

    def _show_data(self, unit: Unit, outputs: dict[Port, Array], replay: Replay | None) -> None:
        shapes = self.executor.shapes(unit)
        for name, shape in shapes.blobs:
            if self.blobs[name].shape != shape:
                self.blobs[name].resize(shape)
        for slot, name in self.blobs.forward_use(unit.layers).computed.items():
            array = outputs.get(Port(Kind.BLOB, name))
            if array is not None:
                slot.put(array)
            elif replay:
                slot.owe(functools.partial(replay.data, name))
        if replay or unit.mode is Mode.RECORD:
            self._tape.bottom_shapes.update(shapes.bottoms)
            needed = [index for index, _ in shapes.bottoms if self.info.backward.layers[index]]
            self._taped_by.update(dict.fromkeys(needed, None if unit.mode is Mode.RECORD else replay))

    def _show_diffs(self, unit: Unit, outputs: dict[Port, Array], replay: Replay) -> None:
        for name in self.blobs.backward_use(unit.layers).computed:
            blob, port = self.blobs[name], Port(Kind.DIFF, name)
            if port in outputs:
                blob.diff_slot.put(outputs[port])
            elif unit.mode is Mode.BACKWARD and name in unit.observe:
                blob.diff_slot.put(np.zeros(blob.count, np.float32))
            else:
                blob.diff_slot.owe(functools.partial(replay.diff, name, blob.count))

    def _host_forward(self, index: int, blobs: dict[str, Array], mode: Mode) -> None:
        layer, needs_backward = self.graph.layers[index], self.info.backward.layers[index]
        super()._host_forward(index, blobs, Mode.RECORD if needs_backward else mode)
        for name, array in self.hosts.layers[index].overwritten_bottoms().items():
            self.blobs[name].data_slot.put(array)
        self._taped_by[index] = None
        for name in layer.tops:
            if layer.bottoms or name not in self.blobs.kept:
                self.blobs[name].resize(blobs[name].shape)
                self.blobs[name].data_slot.owe(blobs[name].view)

    def _host_backward(self, index: int, pending: dict[str, Array]) -> None:
        super()._host_backward(index, pending)
        for name in self.blobs.backward_use(range(index, index + 1)).computed:
            if name in pending:
                self.blobs[name].diff_slot.put(pending[name])
