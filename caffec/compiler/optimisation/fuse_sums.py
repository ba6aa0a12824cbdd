"""Takes an image's sums by channel, such as BatchNorm's statistics, in the epilogue of the kernel that makes the image.

That kernel leaves sums for blocks of pixels, so the reductions after it read a small part of what they did.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, kernels_bound
from caffec.ir import ops
from caffec.ir.formula import IDENTITY, Formula, FormulaBuilder, Term
from caffec.ir.graph import Graph, Member, Node, Value
from caffec.ir.kernels import KernelTable
from caffec.ir.opset import AccumulatingMap, Broadcast, Map, Reduce, View

_PIXEL_AXES = (0, 2, 3)
# Each takes a register for every vector of a row.
_MAX_ACCUMULATORS = 8
_WELFORD_ACCUMULATORS = 3
_MAX_RECOMPUTED = 6
_CHEAP = {"add", "sub", "mul", "max", "min"}
# (count, mean, squared deviations, centre) of a block, to the sum of its squared distances from the centre.
_SQUARED_DISTANCES = Formula(
    (
        *(Term("operand", (place,)) for place in range(4)),
        Term("sub", (1, 3)),
        Term("mul", (4, 4)),
        Term("mul", (0, 5)),
        Term("add", (2, 6)),
    ),
    (7,),
)


class _Sums(NamedTuple):
    """A reduction. If it is of squared distances from a `centre`, the formula gives the numbers themselves."""

    node: Node[Reduce]
    formula: Formula
    centre: Value | None

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.node.inputs if value is not self.centre]

    @property
    def accumulators(self) -> int:
        return _WELFORD_ACCUMULATORS if self.centre else len(self.formula.results)


@graph_pass("fuse-sums", requires=[kernels_bound], ensures=[kernels_bound], optimisation=True)
def fuse_sums(graph: Graph, job: Job) -> None:
    positions = {node: position for position, node in enumerate(graph.nodes)}
    claims: dict[Node, list[_Sums]] = {}
    for node in graph.nodes:
        if (sums := _sums_of(node)) and (maker := _last_maker(sums.operands, positions)):
            earlier = claims.get(maker, [])
            fits = sum(each.accumulators for each in [*earlier, sums]) <= _MAX_ACCUMULATORS
            if fits and not set(maker.outputs).isdisjoint(sums.operands) and _can_accumulate(maker, job.table):
                claims[maker] = [*earlier, sums]
    # For each reduction, the accumulators that are to stand for its operands.
    partials: dict[Node, tuple[_Sums, list[Value]]] = {}
    placed: set[Node] = set()

    def place_view(value: Value) -> None:
        if value.producer and isinstance(value.producer.op, View) and value.producer not in placed:
            place_view(value.producer.inputs[0])
            placed.add(value.producer)
            graph.nodes.append(value.producer)

    def rule(node: Node) -> Sequence[Value] | None:
        if node in placed:
            return []
        if node in partials:
            return _finish(graph, *partials[node])
        placed.add(node)
        if node in claims:
            for sums in claims[node]:
                for value in sums.operands:
                    place_view(value)
            accumulators = _accumulate(node, claims[node])
            partials.update(
                (each.node, (each, [next(accumulators) for _ in range(each.accumulators)])) for each in claims[node]
            )
        return None

    if claims:
        graph.rewrite(rule)
        remove_dead_nodes(graph)


def _sums_of(node: Node[Any]) -> _Sums | None:
    op = node.op
    if not (isinstance(op, Reduce) and op.fold == "sum" and op.axes == _PIXEL_AXES and node.inputs[0].rank == 4):
        return None
    terms, (result, *others) = op.formula.terms, op.formula.results
    if not others and terms[result].name == "mul" and len(set(terms[result].args)) == 1:
        difference = terms[terms[result].args[0]]
        centre = node.inputs[-1]
        is_last = difference.name == "sub" and terms[difference.args[1]] == Term("operand", (len(node.inputs) - 1,))
        is_by_channel = centre.producer and centre.producer.op == Broadcast(centre.shape, (1,))
        if is_last and is_by_channel and difference.args[0] < difference.args[1]:
            numbers = dataclasses.replace(op.formula, terms=terms[: difference.args[1]], results=difference.args[:1])
            return _Sums(node, numbers, centre)
    return _Sums(node, op.formula, None)


def _last_maker(values: Sequence[Value], positions: dict[Node, int]) -> Node | None:
    """The node after which all of them can be read. None if one of them is a view of its results."""

    def source(value: Value) -> Value:
        return source(value.producer.inputs[0]) if value.producer and value.made_by(View) else value

    last = max((node for value in values if (node := source(value).producer)), key=positions.__getitem__, default=None)
    return None if any(source(value).producer is last and value.made_by(View) for value in values) else last


def _can_accumulate(node: Node, table: KernelTable) -> bool:
    if len(node.tail) > 1 or (node.tail and type(node.tail[0].op) is not Map) or not node.engine:
        return False
    kernel = table.engine(node.engine).kernels.find(f"{node.op.name}+{AccumulatingMap.name}")
    return bool(kernel and kernel.accepts(node))


def _accumulate(node: Node, claims: Sequence[_Sums]) -> Iterator[Value]:
    """Gives the node its new epilogue, and then the accumulators."""
    builder: FormulaBuilder[Value | int] = FormulaBuilder()
    inputs = list(
        dict.fromkeys([*node.epilogue_inputs, *(x for each in claims for x in each.operands if x not in node.outputs)])
    )
    recomputed = {x: x.producer for x in inputs if x.producer and _can_recompute(x.producer, inputs)}
    sources = (y for x in inputs for y in (recomputed[x].inputs if x in recomputed else [x]))
    inputs, count = list(dict.fromkeys(sources)), sum(each.accumulators for each in claims)
    result, read = builder.operand(-1), list(map(builder.operand, inputs))
    *carried, place = map(builder.operand, range(count + 1))
    terms = dict(zip(inputs, read, strict=True))
    for value, maker in recomputed.items():
        (terms[value],) = builder.inline(cast(Map, maker.op).formula, [terms[x] for x in maker.inputs])
    stored = builder.inline(node.epilogue or IDENTITY, [result, *(terms[x] for x in node.epilogue_inputs)])
    terms.update(zip(node.outputs, stored, strict=True))

    def apply(primitive: str, *args: int) -> int:
        return builder.apply(primitive, args)

    updated: list[int] = []
    for sums in claims:
        numbers, before = builder.inline(sums.formula, [terms[x] for x in sums.operands]), carried[len(updated) :]
        if sums.centre:
            updated += _welford(apply, builder.constant(1), place, numbers[0], *before[1:3])
        else:
            updated += [apply("add", total, number) for total, number in zip(before, numbers, strict=False)]
    op = AccumulatingMap(builder.finish(stored + updated)[0], count)
    node.inputs, node.tail = [*node.operands, *inputs], (Member(op, len(inputs)),)
    graph = node.outputs[0].graph
    node.outputs = node.outputs + [
        Value(graph, shape, dtype, node, False) for shape, dtype in node.infer()[len(stored) :]
    ]
    return iter(node.outputs[len(stored) :])


def _can_recompute(node: Node, read: Sequence[Value]) -> bool:
    """Whether a kernel that reads these images anyway can do the node's work sooner than read its result.

    So it is with the result of BatchNorm and ReLU, which the gradient needs beside BatchNorm's input.
    """
    op, images = node.op, [value for value in node.inputs if not value.made_by(Broadcast)]
    if type(op) is not Map or len(node.outputs) > 1 or len(op.formula.primitives) > _MAX_RECOMPUTED:
        return False
    is_cheap = _CHEAP.issuperset(op.formula.primitives)
    return is_cheap and bool(images) and all(x in read and not x.made_by(Map) for x in images)


def _welford(apply: Callable[..., int], one: int, count: int, x: int, mean: int, squares: int) -> list[int]:
    """Unlike a sum of squares, it loses nothing to a large mean."""
    distance = apply("sub", x, mean)
    mean = apply("add", mean, apply("mul", distance, apply("div", one, count)))
    return [count, mean, apply("add", squares, apply("mul", distance, apply("sub", x, mean)))]


def _finish(graph: Graph, sums: _Sums, accumulators: list[Value]) -> list[Value]:
    if sums.centre and sums.centre.producer:
        centre = ops.broadcast(sums.centre.producer.inputs[0], accumulators[0].shape, [1])
        formula, accumulators = _SQUARED_DISTANCES, [*accumulators, centre]
    else:
        places = tuple(range(len(accumulators)))
        formula = Formula(tuple(Term("operand", (place,)) for place in places), places)
    return graph.append(Node(Reduce(formula, "sum", _PIXEL_AXES), accumulators, [], sums.node.role, sums.node.engine))
