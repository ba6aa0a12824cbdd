"""Runs a net for a script or a solver, and keeps its blobs up to date."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from caffe._live.blobs import BackwardUse, Blobs, ForwardUse
from caffe._live.edits import Edits
from caffe._live.params import Using, holds_gradient
from caffe._live.replay import NO_GRADIENT, BackwardReplay, ForwardReplay, complete_tape
from caffe._live.slots import ReadHistory, Session, Slot
from caffec.ir.description import ParamUse
from caffec.ir.graph import Kind, Port, Role, Section
from caffec.ir.types import Array
from caffec.layers import layer_types
from caffec.layers.python import PythonLayer
from caffec.runtime.hosts import Reply
from caffec.runtime.net import Net
from caffec.runtime.run import Abandoned, Feed, Result, Run
from caffec.runtime.variables import Variable
from caffec.runtime.weights import Scope, Weights

_WEIGHTS_PER_BLOB = 2
_FEW_WEIGHTS = 1 << 20
_LARGE_BLOB = 1 << 18

_is_watched = operator.attrgetter("is_watched")

T = TypeVar("T")
# A pass that runs in parts. It stops before each host layer, and names it.
Parts = Generator[Role, None, T]
Execute = Callable[[Feed, Collection[str], Run], Result]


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


class LiveNet:
    """A `Runner`. Host layers and callbacks may look at any blob, so a pass stops for each; only a step takes a chance.

    Nothing that it holds refers back to it, so its memory goes as soon as it is dropped.
    """

    def __init__(self, net: Net) -> None:
        self.net = net
        self.info = net.info
        self._session = Session()
        kept = {name: fill for host in net.hosts.layers.values() for name, fill in host.constant_tops().items()}
        self.blobs = Blobs(net.info, kept, self._session)
        self.forward_callbacks = Callbacks()
        self.backward_callbacks = Callbacks()
        # So many steps are sure to be followed by another before the script can look.
        self.hidden_steps = 0
        self._edits = Edits(net.info, self.blobs)
        self._whole_backward = self.blobs.backward_use(net.all_layers)
        self._calls = [x for x, host in net.hosts.layers.items() if not layer_types.get(host.layer.type).is_source]
        self._has_python = any(isinstance(host, PythonLayer) for host in net.hosts.layers.values())
        self._was_peeked_at = False
        # A solver's pass then gives out all its blobs, which costs less than keeping the weights for a replay.
        weights, blobs = (
            sum(map(math.prod, x)) for x in ([p.shape for p in net.info.params], net.info.blob_shapes.values())
        )
        self._is_mostly_weights = weights > _WEIGHTS_PER_BLOB * blobs + _FEW_WEIGHTS
        self._update_reads = ReadHistory(self._session)
        self._tape_reads = ReadHistory(self._session)
        # For each layer that has run and needs backward, the pass that can give its tape.
        self._forwards: dict[int, ForwardReplay] = {}
        # A fused step stores no gradients. This gives what they are to hold.
        self._deferred_updates: Callable[[], Mapping[Port, Array]] | None = None

    @property
    def weights(self) -> Weights:
        return self.net.weights

    @property
    def can_fuse(self) -> bool:
        wants_updates = self._update_reads.read_recently or holds_gradient(self.net)
        return self.net.can_fuse and not (wants_updates and self._is_seen) and self._can_run_whole

    def begin(self) -> Run:
        self._catch_up()
        self._session.passes += self._is_seen
        return self.net.begin()

    def using(self) -> Using:
        self._catch_up()
        return Using(self.net)

    def variable(self, use: ParamUse, part: str) -> Variable:
        """Behind a param's "data" or "diff"."""
        self._catch_up()
        if part == "data":
            return self.weights.data(use.param)
        self._settle_gradients()
        self._update_reads.note_read(missed=False)
        return self.weights.gradient(use.param)

    def reshape(self) -> None:
        self.blobs.resize(self.net.propagate_shapes({name: blob.shape for name, blob in self.blobs.items()}))

    def forward(
        self,
        feed: Feed | None = None,
        layers: range | None = None,
        observe: Collection[str] | None = None,
        record: bool = False,
        run: Run | None = None,
    ) -> Result:
        layers, run = self.net.all_layers if layers is None else layers, run or self.begin()
        observe = self.info.net.outputs if observe is None else observe
        record = record or self._tape_reads.read_recently
        if not (self._calls or self.forward_callbacks):
            return self._forward_part(feed or {}, layers, observe, record, run, Scope.FORWARD)
        return self._result(
            observe, _finish(self._forward_parts(feed or {}, layers, observe, record, run, Scope.FORWARD))
        )

    def backward(
        self,
        diffs: Feed | None = None,
        layers: range | None = None,
        observe: Collection[str] = (),
        run: Run | None = None,
    ) -> dict[str, Array]:
        self._catch_up()
        layers = self.net.all_layers if layers is None else layers
        return _finish(self._backward_parts(diffs or {}, layers, observe, run or Run((0, 0))))

    def clear_gradients(self) -> None:
        with self.using():
            self._deferred_updates = None
            self.net.clear_gradients()

    def accumulate_gradients(self, *, run: Run | None = None) -> Result:
        run = run or self.begin()
        if self._calls or not self._can_run_whole:
            return _finish(self._gradient_parts(run))
        return self._whole_pass(self.net.accumulate_gradients, run, Scope.FORWARD)[0]

    def update(self, rate: float, iteration: int, update_frozen: bool = False) -> bool:
        with self.using():
            self._settle_gradients()
            self.hidden_steps -= 1
            return self.net.update(rate, iteration, update_frozen)

    def step(self, rate: float, iteration: int, *, run: Run | None = None) -> Result:
        """One program, unless a Python layer looks at the net. The step then catches up, and goes on in parts."""
        run = run or self.begin()
        if not self._has_python:
            return self._fused_step(rate, iteration, run)
        parts, before = self._gradient_parts(run), self.weights.checkpoint(Scope.STATISTICS)

        def catch_up() -> None:
            self._session.before_access, self._was_peeked_at = None, True
            calling = run.calling
            before.restore()
            self.clear_gradients()
            while next(parts) != calling:
                pass
            run.calling, run.abandoned = calling, True

        self._session.before_access = lambda: catch_up() if run.calling else None
        result = None
        try:
            with contextlib.suppress(Abandoned):
                result = self._fused_step(rate, iteration, run)
            if result is None:
                summed = _finish(parts)
                result = summed._replace(committed=math.isfinite(summed.loss) and self.update(rate, iteration))
            return result
        finally:
            self._session.before_access = None
            if not (result and result.committed):
                before.restore()

    @property
    def _is_seen(self) -> bool:
        """Whether anybody can look at the results of the pass that is to come."""
        return self.hidden_steps <= 0 or bool(self._calls) or self._has_callbacks

    @property
    def _has_callbacks(self) -> bool:
        forward, backward = self.forward_callbacks, self.backward_callbacks
        return bool(forward.before or forward.after or backward.before or backward.after)

    @property
    def _can_run_whole(self) -> bool:
        """Whether forward and backward may be one program: it gives out no diffs, and takes none."""
        if self._was_peeked_at or self._has_callbacks or (self._is_mostly_weights and self._is_seen):
            return False
        if any(map(_is_watched, self._whole_backward.computed)) or self._seeds(self._whole_backward):
            return False
        # A Python layer may use a view that was taken earlier, which nothing tells us of.
        return not (self._has_python and any(slot.is_held for slot in self._slots_near_calls))

    @functools.cached_property
    def _slots_near_calls(self) -> set[Slot]:
        """Those that are written before a host layer runs, and the inputs that are read after one."""
        before = self.blobs.forward_use(range(self._calls[-1]))
        after = self.blobs.forward_use(range(self._calls[0] + 1, len(self.info.net.layers)))
        inputs = {self.blobs[name].data_slot for name in self.blobs.kept}
        filled = {self.blobs[name].data_slot for _, _, name in before.sources}
        return {*before.computed, *filled, *(after.fed_slots & inputs)}

    def _catch_up(self) -> None:
        if self._session.before_access:
            self._session.before_access()

    def _settle_gradients(self) -> None:
        """Make the params' gradients what they would be in Caffe."""
        if self._deferred_updates:
            self._update_reads.note_read(missed=True)
            updates, self._deferred_updates = self._deferred_updates(), None
            with Using(self.net):
                self.net.clear_gradients()
                for port, array in updates.items():
                    self.weights.variable(port, array.shape).write(array)

    def _fused_step(self, rate: float, iteration: int, run: Run) -> Result:
        # Only a step that the script can follow with a look at a param's diff needs the history from before it.
        scope = Scope.STEP if self.hidden_steps <= 0 else Scope.FORWARD
        result, replay = self._whole_pass(functools.partial(self.net.step, rate, iteration), run, scope)
        if result.committed:
            self._deferred_updates = (
                functools.partial(replay.updates, rate, iteration) if replay and scope is Scope.STEP else None
            )
            self.hidden_steps -= 1
        return result

    def _whole_pass(self, execute: Execute, run: Run, scope: Scope) -> tuple[Result, ForwardReplay | None]:
        """Forward and backward."""
        layers = self.net.all_layers
        result, replay = self._pass(execute, {}, layers, self.info.net.outputs, run, scope if self._is_seen else None)
        if replay:
            Slot.defer(self._whole_backward.computed, replay.diff)
            if self._calls:
                self._show_edits(run.diffs, layers, ())
        return result, replay

    def _forward_part(
        self, feed: Feed, layers: range, observe: Collection[str], record: bool, run: Run, scope: Scope
    ) -> Result:
        def execute(feed: Feed, observe: Collection[str], run: Run) -> Result:
            return self.net.forward(feed, layers, observe, record, run)

        return self._pass(execute, feed, layers, observe, run, scope)[0]

    def _pass(
        self,
        execute: Execute,
        feed: Feed,
        layers: range,
        observe: Collection[str],
        run: Run,
        scope: Scope | None,
    ) -> tuple[Result, ForwardReplay | None]:
        """Run layers on what the blobs hold, and show the results there. With no `scope`, nothing is deferred."""
        blobs, use = self.blobs, self.blobs.forward_use(layers)
        # What a layer writes in place over an input, the next pass reads.
        given = [x for slot, x in use.computed.items() if x in observe or slot in use.fed_slots or slot.is_watched]
        taped = blobs.backward_use(layers).layers
        replays = scope is not None and (len(given) < len(use.computed) or bool(taped))
        arrays, is_kept = {}, replays or self._calls
        for name in use.fed:
            if name not in feed:
                arrays[name] = blobs[name].peek().copy() if is_kept else blobs[name].peek()
        for name, numbers in feed.items():
            arrays[name] = np.array(numbers, np.float32)
        self._edits.note_forward(layers)
        with Using(self.net):
            replay = ForwardReplay(self.net, layers, arrays, run, scope) if scope and replays else None
            run.destinations = {} if self._calls else self._destinations(use, given)
            try:
                result = execute(arrays, dict.fromkeys([*given, *observe]), run)
            finally:
                run.destinations = {}
            blobs.resize(result.shapes)
            for index, place, name in use.sources:
                Slot.defer({blobs[name].data_slot: name}, {name: run.tops[index].arrays[place]}.__getitem__)
            hidden = {}
            for slot, name in use.computed.items():
                if name in result.blobs:
                    slot.put(result.blobs[name], is_own=not self._calls)
                else:
                    hidden[slot] = name
            if replay:
                Slot.defer(hidden, replay.data)
            if self._calls:
                self._show_edits(run.tops, layers, use.computed)
            if replay and taped:
                self._forwards.update(dict.fromkeys(taped, replay))
        if len(result.blobs) > len(observe):
            result = result._replace(blobs={name: result.blobs[name] for name in observe})
        return result, replay

    def _destinations(self, use: ForwardUse, names: list[str]) -> dict[Port, Array]:
        """NumPy then skips the copy in `put`, which is of an array onto itself."""
        found = {}
        for name in names:
            slot = self.blobs[name].data_slot
            if (array := slot.array) is not None and array.size >= _LARGE_BLOB and slot not in use.fed_slots:
                found[Port(Kind.BLOB, name)] = array
        return found

    def _cut(self, layers: range) -> list[range]:
        """Each host layer that may look at the net is a range of its own."""
        ends = {end for index in self._calls if index in layers for end in (index, index + 1)}
        return [range(*pair) for pair in itertools.pairwise(sorted({layers.start, layers.stop, *ends}))]

    def _forward_parts(
        self, feed: Feed, layers: range, observe: Collection[str], record: bool, run: Run, scope: Scope
    ) -> Parts[float]:
        """Gives the loss."""
        loss, callbacks = 0.0, self.forward_callbacks
        for part in callbacks.around(layers) if callbacks else self._cut(layers):
            is_call = part.start in self._calls
            if is_call:
                yield Role(self.info.net.layers[part.start], Section.FORWARD)
            use, later = self.blobs.forward_use(part), self.blobs.forward_use(range(part.stop, layers.stop))
            slots = {self.blobs[name].data_slot for name in observe} | later.fed_slots
            wanted = [name for slot, name in use.computed.items() if is_call or callbacks or slot in slots]
            given = feed if part == layers else {name: feed[name] for _, _, name in use.sources if name in feed}
            loss += self._forward_part(given, part, wanted, record or is_call, run, scope).loss
        return loss

    def _result(self, names: Collection[str], loss: float) -> Result:
        return Result({name: self.blobs[name].peek().copy() for name in names}, loss)

    def _backward_parts(
        self, diffs: Feed, layers: range, observe: Collection[str], run: Run
    ) -> Parts[dict[str, Array]]:
        callbacks = self.backward_callbacks
        found: dict[str, Array] = {}
        # The gradients that a layer in place has taken from the blobs that share its storage.
        taken: set[str] = set()
        for part in callbacks.around(layers[::-1]) if callbacks else self._cut(layers)[::-1]:
            if part.start in self._calls:
                yield Role(self.info.net.layers[part.start], Section.BACKWARD)
            members = [self.info.net.layers[index] for index in part]
            seeds = {
                name: seed for name, seed in self._seeds(self.blobs.backward_use(part)).items() if name not in taken
            }
            shared = [name for layer in members for name in layer.written[len(layer.tops) :] if name in found]
            seeds.update((name, found[name]) for name in shared if name not in taken)
            taken.update(shared)
            seeds.update(
                (name, np.array(diffs[name], np.float32)) for each in members for name in each.written if name in diffs
            )
            found.update(self._backward_part(seeds, part, observe, run))
        return {name: found[name] for name in observe if name in found}

    def _gradient_parts(self, run: Run) -> Parts[Result]:
        layers = self.net.all_layers
        outputs, shown = self.info.net.outputs, self.blobs if self._is_mostly_weights else ()
        # With every blob given out, only the tape could need a replay, and it stays on the device.
        scope = Scope.STATISTICS if shown else Scope.FORWARD
        loss = yield from self._forward_parts({}, layers, {*outputs, *shown}, True, run, scope)
        yield from self._backward_parts({}, layers, shown, run)
        return self._result(outputs, loss)

    def _backward_part(
        self, seeds: dict[str, Array], layers: range, observe: Collection[str], run: Run
    ) -> dict[str, Array]:
        use = self.blobs.backward_use(layers)
        if not use.layers:
            return {}
        self._settle_gradients()
        edited = {index: blobs for index, blobs in self._edits.among(use.layers).items() if index in self._forwards}
        for index in use.layers:
            if index not in self._forwards:
                edited.update(self._pretend_forward(index))
        forwards = {index: self._forwards[index] for index in use.layers}
        self._tape_reads.note_read(missed=complete_tape(self.net, forwards))
        edited = {index: blobs for index, blobs in edited.items() if self._fits_tape(index)}
        watched = [name for slot, name in use.computed.items() if slot.is_watched]
        wanted = {*use.leaving, *watched, *(name for name in use.computed.values() if name in observe)}
        with Using(self.net):
            replay = BackwardReplay(self.net, layers, seeds, edited, forwards)
            found = self.net.backward(seeds, layers, wanted, run, edited)
            for slot, name in use.computed.items():
                if name in wanted:
                    slot.put(found.get(name, NO_GRADIENT))
            Slot.defer({slot: name for slot, name in use.computed.items() if name not in wanted}, replay.diff)
            self._show_edits(run.diffs, layers, ())
        return found

    def _show_edits(self, replies: Mapping[int, Reply], layers: range, current: Collection[Slot]) -> None:
        """What host layers have done to their bottoms, but for the slots that are `current` already."""
        for index in self._calls:
            for name, array in replies[index].edits.items() if index in layers and index in replies else ():
                if self.blobs[name].data_slot not in current:
                    self.blobs[name].data_slot.view(array.shape)[...] = array

    def _pretend_forward(self, index: int) -> dict[int, dict[str, Array]]:
        """A layer that has never run goes backward from what its blobs hold. A host layer is to be shown them."""
        layer, run = self.info.net.layers[index], Run((0, 0))
        bottoms, tops = ({name: self.blobs[name].peek().copy() for name in x} for x in (layer.bottoms, layer.tops))
        run.tops[index] = Reply(list(tops.values()), {})
        self._forwards[index] = ForwardReplay(self.net, range(index, index + 1), bottoms, run)
        return {index: bottoms | tops} if index in self.net.hosts.layers else {}

    def _fits_tape(self, index: int) -> bool:
        """A blob that has been reshaped since the layer ran has no meaning for it."""
        layer, (recorded,) = self.info.net.layers[index], self.net.tape.recorded([index])
        shapes = dict(zip([*layer.bottoms, *layer.tops], [*recorded.bottoms, *recorded.tops], strict=True))
        return all(self.blobs[name].shape == shape for name, shape in shapes.items())

    def _seeds(self, use: BackwardUse) -> dict[str, Array]:
        """Caffe keeps a loss weight in the blob's diff, and the runtime adds it by itself."""
        seeds = {}
        for name in use.seeds:
            blob = self.blobs[name]
            if not blob.diff_slot.is_blank and (seed := blob.diff_slot.peek(blob.shape) - blob.diff_slot.fill).any():
                seeds[name] = seed
        return seeds


def _finish(parts: Parts[T]) -> T:
    while True:
        try:
            next(parts)
        except StopIteration as end:
            result: T = end.value
            return result
