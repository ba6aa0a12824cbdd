"""Plans memory: variables are updated in place, and everything else shares one arena by liveness."""

import bisect
from collections import defaultdict

from caffec.compiler.lowering.layouts import add_copy
from caffec.compiler.passes import graph_pass, layouts_assigned
from caffec.compiler.unit import Job
from caffec.ir.graph import Graph, Node, Storage, Value
from caffec.ir.layout import ALIGNMENT, Layout
from caffec.ir.opset import AwaitSum, Concat, Map, View


@graph_pass("memory", requires=[layouts_assigned])
def plan_memory(graph: Graph, job: Job) -> None:
    _assign_storage(graph)
    _store_variables(graph, job)
    _place_in_arena(graph, reuse_in_place=job.options.optimize)


def _assign_storage(graph: Graph) -> None:
    for port, value in graph.inputs.items():
        value.storage = Storage(value.nbytes, port if port.is_variable else None)
    # Backward, so that a Concat inside another knows its place before its own parts are given theirs.
    for node in reversed(graph.nodes):
        if not isinstance(node.op, View):
            for value in node.outputs:
                if not hasattr(value, "storage"):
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


def _last_reads(graph: Graph) -> dict[Storage, int]:
    return {
        value.storage: step
        for step, node in enumerate(graph.nodes)
        if not isinstance(node.op, View)
        for value in node.inputs
    }


def _can_overwrite(node: Node, storage: Storage, output: Value) -> bool:
    """Whether the node reads each element of the storage only to compute that same element of `output`."""
    elementwise = node.inputs if isinstance(node.op, Map) else node.epilogue_inputs
    coarse = node.inputs[: len(node.inputs) - len(elementwise)]
    return all(value.storage is not storage for value in coarse) and all(
        value.layout == output.layout for value in elementwise if value.storage is storage
    )


def _store_variables(graph: Graph, job: Job) -> None:
    """A variable's new value goes straight into it, or, if the old one is still needed, by a copy at the end."""
    last_read = _last_reads(graph)
    steps = {node: step for step, node in enumerate(graph.nodes)}
    for port, value in graph.outputs.items():
        node, old = value.producer, graph.inputs.get(port)
        if not port.is_variable or node is None:
            continue
        if old and (last_read.get(old.storage, -1) > steps[node] or not _can_overwrite(node, old.storage, value)):
            graph.role = node.role
            value = graph.outputs[port] = add_copy(graph, job.table, value, value.layout.order)
            value.storage = Storage(value.nbytes)
        value.storage.variable = port


def _place_in_arena(graph: Graph, reuse_in_place: bool) -> None:
    last_use = {value.storage: step for step, node in enumerate(graph.nodes) for value in node.outputs}
    for storage, step in _last_reads(graph).items():
        last_use[storage] = max(step, last_use.get(storage, 0))
    last_use.update({value.storage: len(graph.nodes) for value in graph.outputs.values()})
    dying: dict[int, list[Storage]] = defaultdict(list)
    for storage, step in last_use.items():
        if storage.variable is None:
            dying[step].append(storage)

    arena = _Arena()
    placed = {value.storage for value in graph.inputs.values()}
    for value in graph.inputs.values():
        if value.storage.variable is None:
            value.storage.offset = arena.take(value.storage.size)
    for step, node in enumerate(graph.nodes):
        for value in node.outputs:
            storage = value.storage
            if storage in placed or storage.variable:
                continue
            donor = _donor(node, value, dying[step]) if reuse_in_place else None
            if donor:
                dying[step].remove(donor)
            storage.offset = donor.offset if donor else arena.take(storage.size)
            placed.add(storage)
        for storage in dying[step]:
            arena.release(storage.offset, storage.size)
    graph.arena_size = arena.size


def _donor(node: Node, output: Value, dying: list[Storage]) -> Storage | None:
    """An input's storage that this output can take over."""
    for value in node.inputs:
        storage = value.storage
        same_size = storage.size == output.storage.size == output.nbytes
        if storage in dying and same_size and _can_overwrite(node, storage, output):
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
    return -(-max(size, 1) // ALIGNMENT) * ALIGNMENT
