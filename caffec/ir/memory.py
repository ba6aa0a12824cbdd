"""Where values lie: views and the parts of a Concat share storage, and storages share one arena by liveness."""

import bisect
from collections import defaultdict

from caffec.ir.graph import Graph, Node, Storage, Value
from caffec.ir.layout import ALIGNMENT, Layout, round_up
from caffec.ir.opset import AwaitSum, Concat, Map, View


def assign_storage(graph: Graph) -> None:
    for port, value in graph.inputs.items():
        value.storage = Storage(value.nbytes, port if port.is_variable else None)
    # Backward, so that a Concat inside another knows its place before its own parts are given theirs.
    for node in reversed(graph.nodes):
        if not isinstance(node.op, View):
            for value in node.outputs:
                if not value.has_storage:
                    value.storage = Storage(value.nbytes)
        if isinstance(node.op, Concat):
            whole = node.outputs[0]
            offset = whole.layout.offset
            for part in node.inputs:
                part.storage, part.layout = (
                    whole.storage,
                    Layout(whole.layout.order, whole.layout.strides, offset),
                )
                offset += part.shape[node.op.axis] * whole.layout.strides[node.op.axis]
    for node in graph.nodes:
        if isinstance(node.op, View):
            source, view = node.inputs[0], node.outputs[0]
            view.storage, view.layout = source.storage, source.layout.viewed(node.op)
        if isinstance(node.op, AwaitSum):
            node.outputs[0].storage = node.inputs[0].storage


def last_reads(graph: Graph) -> dict[Storage, int]:
    return {
        value.storage: position
        for position, node in enumerate(graph.nodes)
        if not isinstance(node.op, View)
        for value in node.inputs
    }


def can_overwrite(node: Node, storage: Storage, output: Value) -> bool:
    """Whether the node reads each element of the storage only to compute that same element of `output`."""
    elementwise = node.inputs if isinstance(node.op, Map) and not node.tail else node.epilogue_inputs
    coarse = node.inputs[: len(node.inputs) - len(elementwise)]
    return all(value.storage is not storage for value in coarse) and all(
        value.layout == output.layout for value in elementwise if value.storage is storage
    )


def last_uses(graph: Graph) -> dict[Storage, int]:
    """The position of the last node that reads or writes each storage. An output's lies past the end."""
    last_use = {value.storage: position for position, node in enumerate(graph.nodes) for value in node.outputs}
    for storage, position in last_reads(graph).items():
        last_use[storage] = max(position, last_use.get(storage, 0))
    last_use.update({value.storage: len(graph.nodes) for value in graph.outputs.values()})
    return last_use


def place_in_arena(graph: Graph, reuse_in_place: bool) -> None:
    dying: dict[int, list[Storage]] = defaultdict(list)
    for storage, position in last_uses(graph).items():
        if storage.variable is None:
            dying[position].append(storage)

    arena = _Arena()
    placed = {value.storage for value in graph.inputs.values()}
    for value in graph.inputs.values():
        if value.storage.variable is None:
            value.storage.offset = arena.take(value.storage.size)
    for position, node in enumerate(graph.nodes):
        for value in node.outputs:
            storage = value.storage
            if storage in placed or storage.variable:
                continue
            donor = _donor(node, value, dying[position]) if reuse_in_place else None
            if donor:
                dying[position].remove(donor)
            storage.offset = donor.offset if donor else arena.take(storage.size)
            placed.add(storage)
        for storage in dying[position]:
            arena.release(storage.offset, storage.size)
    graph.arena_size = arena.size


def _donor(node: Node, output: Value, dying: list[Storage]) -> Storage | None:
    """An input's storage that this output can take over."""
    for value in node.inputs:
        storage = value.storage
        if storage not in dying:
            continue
        same_size = storage.size == output.storage.size == output.nbytes and value.dtype == output.dtype
        if same_size and can_overwrite(node, storage, output):
            return storage
    return None


class _Arena:
    """Best fit over a list of gaps, which merge when they touch."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        size = _aligned(size)
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size]
        if fitting:
            start, end = min(fitting, key=lambda gap: gap[1] - gap[0])
            self._gaps.remove((start, end))
            if start + size < end:
                bisect.insort(self._gaps, (start + size, end))
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def release(self, start: int, size: int) -> None:
        end = start + _aligned(size)
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index > 0 and self._gaps[index - 1][1] == start:
            start = self._gaps.pop(index - 1)[0]
        bisect.insort(self._gaps, (start, end))


def _aligned(size: int) -> int:
    return round_up(size or 1, ALIGNMENT)
