"""Gives every value a layout that its kernels accept, adding copies where two kernels disagree."""

from caffec.compiler.passes import Job, graph_pass, kernels_bound, layouts_assigned
from caffec.ir.formula import IDENTITY
from caffec.ir.graph import Graph, Node, Role, Value
from caffec.ir.kernels import KernelTable, needs_kernel
from caffec.ir.layout import Layout, Need, Order, prevailing_order, row_major
from caffec.ir.opset import Cast, Concat, HostCall, Map, Reduce, Reshape, Transpose, View


@graph_pass("layout", requires=[kernels_bound], ensures=[kernels_bound, layouts_assigned])
def assign_layouts(graph: Graph, job: Job) -> None:
    """Afterwards ports are dense, all but the tape are row-major, and a Concat's inputs can be written in place."""
    assigner = _Assigner(graph, job.table)
    for port, value in graph.inputs.items():
        value.layout = Layout.packed(value.shape, graph.orders.get(port, row_major(value.rank)))
    graph.rewrite(assigner.visit)
    assigner.finish_outputs()


def add_copy(graph: Graph, table: KernelTable, value: Value, order: Order) -> Value:
    (copy,) = graph.add(Map(IDENTITY) if value.dtype == graph.dtype else Cast(value.dtype), value)
    copy.layout = Layout.packed(value.shape, order)
    table.bind(graph.nodes[-1])
    return copy


class _Assigner:
    def __init__(self, graph: Graph, table: KernelTable) -> None:
        self.graph = graph
        self.table = table
        self.users = graph.users()
        self.observed = set(graph.outputs.values())
        self.variables = {value for port, value in graph.outputs.items() if port.is_variable and not port.keeps_order}
        self.taped = {value for port, value in graph.outputs.items() if port.keeps_order and not self.users[value]}
        self.copies: dict[tuple[Value, Order], Value] = {}
        self.joined: set[Value] = set()

    def visit(self, node: Node) -> None:
        if isinstance(node.op, Concat):
            order = prevailing_order([value.layout for value in node.inputs])
            node.inputs = [self._part_of_concat(value, order) for value in node.inputs]
            node.outputs[0].layout = Layout.packed(node.outputs[0].shape, order)
            return
        needs, output_need = self.table.needs(node)
        node.inputs = [self._meeting(value, need) for value, need in zip(node.inputs, needs, strict=True)]
        if isinstance(node.op, View):
            node.outputs[0].layout = node.inputs[0].layout.viewed(node.op)
            return
        order = output_need.order or ()
        if output_need.order is None and not isinstance(node.op, HostCall):
            order = self._free_order(node)
        for value in node.outputs:
            value.layout = Layout.packed(value.shape, order if len(order) == value.rank else row_major(value.rank))

    def finish_outputs(self) -> None:
        """A variable needs a value of its own, which a single kernel writes whole."""
        taken: set[Value] = set()
        for port, value in self.graph.outputs.items():
            node, order = value.producer, value.layout.order if port.keeps_order else row_major(value.rank)
            self.graph.role = node.role if node else Role()
            if port.is_variable:
                fits = (
                    node
                    and (needs_kernel(node) or (port.keeps_order and not value.made_by(View)))
                    and value not in taken
                )
            else:
                fits = node and not isinstance(node.op, View)
            if not (fits and value.layout.order == order):
                value = add_copy(self.graph, self.table, value, order) if port.is_variable else self._copy(value, order)
            self.graph.outputs[port] = value
            taken.add(value)

    def _meeting(self, value: Value, need: Need) -> Value:
        if need.met_by(value.layout):
            return value
        return self._copy(value, value.layout.order if need.order is None else need.order)

    def _copy(self, value: Value, order: Order) -> Value:
        if (value, order) not in self.copies:
            self.copies[value, order] = add_copy(self.graph, self.table, value, order)
        return self.copies[value, order]

    def _free_order(self, node: Node) -> Order:
        """Follow the inputs, unless the result would only be copied to row-major order next."""
        rank = node.outputs[0].rank
        only_flattened = all(isinstance(user.op, Reshape) for value in node.outputs for user in self.users[value])
        if (only_flattened and self.taped.isdisjoint(node.outputs)) or not self.variables.isdisjoint(node.outputs):
            return row_major(rank)
        order = prevailing_order([value.layout for value in node.inputs])
        if isinstance(node.op, Reduce):
            kept = [axis for axis in order if axis not in node.op.axes]
            return tuple(sorted(kept).index(axis) for axis in kept)
        return order if len(order) == rank else row_major(rank)

    def _part_of_concat(self, value: Value, order: Order) -> Value:
        if not self._can_join(value, order):
            value = add_copy(self.graph, self.table, value, order)
        self.joined.add(value)
        return value

    def _can_join(self, value: Value, order: Order) -> bool:
        """Whether `value` may live inside a larger value, with gaps between its rows."""
        node = value.producer
        if node is None or isinstance(node.op, View) or self.table.needs(node)[1].dense:
            return False
        if value in self.joined or value in self.observed or value.layout.order != order:
            return False
        return not any(self._counts_on_density(user, value) for user in self.users[value])

    def _counts_on_density(self, user: Node, value: Value) -> bool:
        if isinstance(user.op, View):
            # What is made of a dense value may be dense too, and be relied on in turn.
            result = user.outputs[0]
            passes_it_on = any(self._counts_on_density(each, result) for each in self.users[result])
            return isinstance(user.op, Reshape | Transpose) or passes_it_on
        return any(
            need.dense for each, need in zip(user.inputs, self.table.needs(user)[0], strict=True) if each is value
        )
