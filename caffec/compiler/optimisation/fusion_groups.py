"""Decides which nodes share a loop. `fuse` then builds each group's formula."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from caffec.ir.graph import Graph, Node, Value
from caffec.ir.opset import Broadcast, Map, Reduce, View

# Bounds register pressure and compile time.
_MAX_NODES = 40
_TOO_COSTLY_TO_RECOMPUTE = frozenset(["div", "exp", "log", "pow", "sqrt", "tanh"])


@dataclass(eq=False)
class Group:
    """Nodes that will become one. Only the results of `roots` can be stored; the rest live in registers."""

    roots: list[Node]
    position: int
    inlined: set[Node] = field(default_factory=set)
    # The values that it reads from memory, as an ordered set.
    reads: dict[Value, None] = field(default_factory=dict)

    @property
    def is_loop(self) -> bool:
        return isinstance(self.roots[0].op, Map | Reduce)

    @property
    def is_map(self) -> bool:
        return isinstance(self.roots[0].op, Map)

    @property
    def results(self) -> list[Value]:
        return [value for node in self.roots for value in node.outputs]

    @property
    def size(self) -> int:
        return len(self.roots) + len(self.inlined)


class Grouping:
    def __init__(self, graph: Graph) -> None:
        self.observed = set(graph.outputs.values())
        self.readers: dict[Value, dict[Group, None]] = defaultdict(dict)
        self._writer: dict[Value, Group] = {}
        self._groups: dict[Group, None] = {}
        self._inline(graph)
        for group in self.groups():
            if group.is_loop:
                self._merge_with_sibling(group)

    def groups(self) -> list[Group]:
        return sorted(self._groups, key=lambda group: group.position)

    def _inline(self, graph: Graph) -> None:
        """Going backward, compute each map inside its readers' loops if that moves no more memory."""
        for position, node in reversed(list(enumerate(graph.nodes))):
            if self._worth_inlining(node):
                hosts = list(self.readers.pop(node.outputs[0]))
                for host in hosts:
                    host.inlined.add(node)
                    del host.reads[node.outputs[0]]
            else:
                hosts = [Group([node], position)]
                self._groups[hosts[0]] = None
                self._writer.update(dict.fromkeys(node.outputs, hosts[0]))
            for host in hosts:
                self._add_reads(host, node.inputs)

    def _worth_inlining(self, node: Node) -> bool:
        if not isinstance(node.op, Map) or len(node.outputs) > 1 or node.outputs[0] in self.observed:
            return False
        hosts = list(self.readers[node.outputs[0]])
        if not all(host.is_loop and host.size < _MAX_NODES for host in hosts):
            return False
        if len(hosts) == 1 and hosts[0].roots[0].role.section is node.role.section:
            return True
        large_inputs = sum(not value.made_by(Broadcast) for value in node.inputs)
        cheap = _TOO_COSTLY_TO_RECOMPUTE.isdisjoint(node.op.formula.primitives)
        return large_inputs <= 1 and (cheap or len(hosts) == 1)

    def _merge_with_sibling(self, group: Group) -> None:
        """Join an earlier loop over the same data, at its place or ours, whichever the dataflow allows."""
        for sibling in self._siblings(group):
            others = [value for value in group.reads if not (group.is_map and self._writer.get(value) is sibling)]
            readers = [reader for value in sibling.results for reader in self.readers[value] if reader is not group]
            if all(self._ready_at(value) < sibling.position for value in others):
                self._absorb(sibling, group)
                return
            independent = group.is_map or not any(value in group.reads for value in sibling.results)
            if independent and all(reader.position > group.position for reader in readers):
                sibling.position = group.position
                self._absorb(sibling, group)
                return

    def _siblings(self, group: Group) -> list[Group]:
        large = [value for value in group.reads if not value.made_by(Broadcast)]
        near = [other for value in large for other in [self._writer.get(value), *self.readers[value]] if other]
        alike = [
            other
            for other in dict.fromkeys(near)
            if other.position < group.position
            and other.size + group.size <= _MAX_NODES
            and _same_loop(other.roots[0], group.roots[0])
        ]
        return sorted(alike, key=lambda other: -other.position)

    def _ready_at(self, value: Value) -> int:
        while value.producer and isinstance(value.producer.op, View):
            value = value.producer.inputs[0]
        return self._writer[value].position if value in self._writer else -1

    def _absorb(self, host: Group, group: Group) -> None:
        del self._groups[group]
        host.roots += group.roots
        host.inlined |= group.inlined
        self._writer.update(dict.fromkeys(group.results, host))
        for value in group.reads:
            del self.readers[value][group]
        self._add_reads(host, [value for value in group.reads if self._writer.get(value) is not host])

    def _add_reads(self, group: Group, values: list[Value]) -> None:
        for value in values:
            group.reads[value] = None
            self.readers[value][group] = None


def _same_loop(a: Node, b: Node) -> bool:
    if a.role.section is not b.role.section or a.inputs[0].shape != b.inputs[0].shape:
        return False
    if isinstance(a.op, Reduce) and isinstance(b.op, Reduce):
        return (a.op.fold, a.op.axes) == (b.op.fold, b.op.axes)
    return isinstance(a.op, Map) and isinstance(b.op, Map)
