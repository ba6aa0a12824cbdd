"""The free height and width.

Sizes that follow from them are not linear, so the net is expanded on traced sizes (`ir.sizes`). Each traced size
becomes a `Free`, whose values at many input sizes show a rule how it relates to another.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from caffec.export.onnx.tensors import Tensor, integers, narrow, node
from caffec.ir import sizes
from caffec.ir.graph import Graph
from caffec.ir.types import Array, Shape

NAMES = "height", "width"

_SAMPLES = 64
_OPERATORS = {"add": "Add", "sub": "Sub", "mul": "Mul", "floordiv": "Div", "mod": "Mod", "min": "Min"}


class SizeIsFixed(Exception):
    """Something depends on a free size in a way that the export cannot express."""


@dataclass(frozen=True)
class Free:
    term: int
    # At the declared input size, and then at random ones.
    samples: Array = field(compare=False, repr=False)


def samples(size: Any) -> Array:
    """Of a `Free` or an integer."""
    if not isinstance(size, Free | int):
        raise SizeIsFixed("slides a window along the batch axis")
    return size.samples if isinstance(size, Free) else np.full(_SAMPLES, size)


def only_value(numbers: Array) -> int | None:
    return int(numbers[0]) if (numbers == numbers[0]).all() else None


def is_free(thing: object) -> bool:
    return sizes.template(thing, Free) is not None


def image_inputs(declared: Mapping[str, Shape]) -> list[str]:
    """The first input that is a batch of images, and all others of its height and width."""
    images = {name: shape[2:] for name, shape in declared.items() if len(shape) == 4 and min(shape[2:]) > 1}
    return [name for name, size in images.items() if size == next(iter(images.values()))]


def with_size(shapes: Mapping[str, Shape], inputs: Sequence[str], size: Sequence[int]) -> dict[str, Shape]:
    return {name: (*shape[:2], *size) if name in inputs else shape for name, shape in shapes.items()}


def other_sizes(height: int, width: int) -> Iterator[Shape]:
    """Odd ones first. A net that joins several scales may take only steps of a power of two."""
    yield from [((height + 22) | 1, (width + 44) | 1), (height + 1, width + 3), (height + 14, width + 6)]
    for step in (4, 8, 16, 32, 64, 128):
        yield from [(height + step, width + 2 * step), (height + 3 * step, width + step)]


class ImageAxes:
    """Traces one conversion's height and width, and computes in ONNX what follows from them."""

    def __init__(self, inputs: Sequence[str], declared: Shape, traced: Shape) -> None:
        self.inputs, self._trace = inputs, sizes.SizeTrace()
        self.size = tuple(self._trace.input(size, free=True) for size in traced)
        self._tried = [list(declared), *np.random.default_rng(0).integers(1000, 4000, (_SAMPLES - 1, 2)).tolist()]
        # Whether the net takes only some sizes, as one may that joins two scales.
        self.has_conditions = False
        self._rule = sizes.SizeRule()
        self._values = np.zeros((0, _SAMPLES))
        # For a size, a tensor that has it, with its rank and the axis.
        self._holders: dict[Free, tuple[Tensor, int, int]] = {}

    def freed(self, thing: Any) -> Any:
        """With a `Free` for each traced size."""
        build = sizes.template(thing, sizes.Size)
        return build(lambda size: self._free(size.term)) if build else thing

    def _free(self, term: int) -> Free:
        if term >= len(self._values):
            self._rule = self._trace.rule()
            values = [sizes.SizeRule(self._rule.terms).evaluate(size) for size in self._tried]
            if None in values:
                raise SizeIsFixed("a layer is made for one height and width")
            self._values = np.array(values, np.float64).T
        return Free(term, self._values[term])

    def free_graph(self, graph: Graph) -> None:
        """Make it speak of `Free` sizes. No pass can work on it after that."""
        rule = self._trace.rule()
        for relation, a, b, holds in rule.guards:
            if relation != "eq" or not holds:
                continue
            agree = self._free(a).samples == self._free(b).samples
            self.has_conditions |= not agree.all()
            if "constant" in (rule.terms[a].name, rule.terms[b].name) and not agree[1:].any():
                raise SizeIsFixed("a layer is made for one height and width")
        for each in graph.nodes:
            each.op = self.freed(each.op)
        for value in [*graph.inputs.values(), *(value for each in graph.nodes for value in each.outputs)]:
            value.shape = self.freed(value.shape)

    def note(self, x: Tensor, shape: Sequence[Any]) -> None:
        for axis, size in enumerate(shape):
            if isinstance(size, Free) and len(shape) > 1:
                self._holders.setdefault(size, (x, len(shape), axis))

    def integer(self, size: Free) -> Tensor:
        """Tensors are measured where possible: a term holds only for the branches that tracing took."""
        name, a, b = self._rule.terms[size.term]
        base, offset = self._as_sum(size.term)
        for held, (x, rank, axis) in self._holders.items():
            if self._as_sum(held.term)[0] == base:
                for other in set(range(rank)) - {axis}:
                    x = narrow(x, other, 0, 1)
                difference = offset - self._as_sum(held.term)[1]
                return node("Size", x) + integers(difference) if difference else node("Size", x)
        if name == "constant" and isinstance(a, int):
            return integers(a)
        if name not in _OPERATORS:
            raise SizeIsFixed("works out a fraction from the height or width")
        return node(_OPERATORS[name], self.integer(self._free(int(a))), self.integer(self._free(b)))

    def _as_sum(self, term: int) -> tuple[int, float]:
        """Tracing gathers whole constants, so a size that follows from a tensor's may be a sum with an earlier term."""
        name, a, b = self._rule.terms[term]
        is_sum = name == "add" and self._rule.terms[b].name == "constant" and isinstance(self._rule.terms[b].a, int)
        return (int(a), self._rule.terms[b].a) if is_sum else (term, 0)
