"""What recorded forward passes have left for backward ones. The values themselves stay on the device."""

from collections.abc import Collection, Iterable, Sequence

from caffec.ir.description import NetInfo
from caffec.ir.types import Array
from caffec.ir.unit import Edit, Recorded
from caffec.layers import layer_types

Rereads = dict[int, tuple[str, ...]]


class Tape:
    def __init__(self, info: NetInfo) -> None:
        self._info = info
        # For each layer: what it left, and in which run.
        self._layers: dict[int, tuple[Recorded, object]] = {}
        # The blobs that backward passes read again, as they last were.
        self.blobs: dict[str, Array] = {}

    def add(self, recorded: Sequence[Recorded], run: object) -> None:
        """Layers that are recorded together store a value once, so any other layer that shares one has lost it."""
        written = {entry.variable for each in recorded for entry in each.entries}
        indices = {each.layer for each in recorded}
        for index, (other, _) in list(self._layers.items()) if written and indices != self._layers.keys() else ():
            if not written.isdisjoint(entry.variable for entry in other.entries):
                del self._layers[index]
        self._layers.update((each.layer, (each, run)) for each in recorded)

    def run_of(self, index: int) -> object:
        return self._layers[index][1] if index in self._layers else None

    def recorded(self, layers: Iterable[int]) -> tuple[Recorded, ...]:
        """For those of the layers that run backward."""
        needed = [index for index in layers if self._info.backward.layers[index]]
        for index in needed:
            if index not in self._layers:
                raise self._info.net.layers[index].problem(
                    "no-forward", "cannot run backward before it has run forward"
                )
        return tuple(self._layers[index][0] for index in needed)


def find_rereads(info: NetInfo, hosts: Collection[int], edits: Iterable[Edit]) -> Rereads:
    """The layers whose backward pass in Caffe finds other numbers in its blobs than its forward pass left.

    A host layer does if a later layer overwrites one of them in place. Any layer does if a later host layer edits one;
    `edits` has such layers and their bottoms. Elsewhere we keep what the forward pass had, which is what nets mean.
    """
    net, found = info.net, {}
    in_place = [(index, name) for index, layer in enumerate(net.layers) for name in layer.in_place_tops]
    last_edit, last_change = (
        {shared: index for index, name in sorted(changes) for shared in net.sharing.get(name, [name])}
        for changes in (list(edits), [*edits, *in_place])
    )
    for index in range(len(net.layers)) if last_edit else hosts:
        layer, last = net.layers[index], last_change if index in hosts else last_edit
        names = tuple(dict.fromkeys(layer_types.get(layer.type).backward_reads(layer)))
        if any(last.get(name, -1) > index for name in names) and info.backward.layers[index]:
            found[index] = names
    return found


def felt_backward_edits(info: NetInfo, hosts: Iterable[int]) -> set[Edit]:
    """The bottoms of host layers that an earlier layer would read if they were changed going backward."""
    net, first_readers = info.net, {}
    for index, layer in reversed(list(enumerate(net.layers))):
        for name in layer_types.get(layer.type).backward_reads(layer) if info.backward.layers[index] else ():
            first_readers.update(dict.fromkeys(net.sharing.get(name, [name]), index))
    return {
        (index, name)
        for index in hosts
        for name in net.layers[index].bottoms
        if info.backward.layers[index] and name not in net.layers[index].tops and first_readers.get(name, index) < index
    }
