"""The table of rules, one for each ONNX operator, and what a rule is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx

from caffec.compiler.rewrites.spelling.refusals import Unspellable
from caffec.compiler.rewrites.spelling.views import Tensor
from caffec.ir.types import Array, Shape
from caffec.proto import Message
from caffec.registry import Registry


@dataclass(frozen=True)
class Site:
    """One node, whose inputs and attributes ONNX has checked against its schema."""

    node: Message
    schema: Any
    # Tensors; a list for a sequence, and None for one that is left out.
    inputs: Sequence[Any]
    dtypes: Sequence[np.dtype[Any] | None]
    # Of the outputs, as far as ONNX can infer them.
    inferred: Sequence[Shape | None]
    # The program that wrote the file.
    producer: str

    @property
    def x(self) -> Tensor:
        x: Tensor = self.inputs[0]
        return x

    @property
    def version(self) -> int:
        return int(self.schema.since_version)

    @property
    def shapes(self) -> list[Shape]:
        if None in self.inferred:
            raise Unspellable("gives a result whose shape depends on the data")
        return [shape for shape in self.inferred if shape is not None]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or else the schema's default."""
        found = [each for each in self.node.attribute if each.name == name]
        found += [each.default_value for key, each in self.schema.attributes.items() if key == name]
        value = onnx.helper.get_attribute_value(found[0]) if found and found[0].type else default
        return value.decode() if isinstance(value, bytes) else value

    def require(self, name: str, *allowed: Any) -> Any:
        value = self.get(name, allowed[0])
        if value not in allowed:
            raise Unspellable(f"has {name} {value!r}")
        return value

    def axis(self, default: int | None = None) -> int:
        return int(range(self.x.ndim)[self.get("axis", default)])

    def input(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def constant(self, position: int) -> Array:
        x = self.inputs[position]
        if not isinstance(x, np.ndarray):
            raise Unspellable(f"has an input {self.schema.inputs[position].name} that is not a constant")
        return x

    def setting(self, name: str, default: Any = None) -> Any:
        """Numbers that are an attribute in some opsets and a constant input in others."""
        for position, each in enumerate(self.schema.inputs):
            if each.name == name and self.input(position) is not None:
                return self.constant(position).tolist()
        return self.get(name, default)


Spell = Callable[[Site], Any]
S = TypeVar("S", bound=Spell)


class Rule(NamedTuple):
    # It gives the first output, or a tuple of the first ones.
    spell: Spell
    # Whether it is right for integers and truths too, which blobs hold as floats.
    any_type: bool


rules: Registry[Rule] = Registry("ONNX operator")


def rule(*operators: str, any_type: bool = False) -> Callable[[S], S]:
    def register(spell: S) -> S:
        for name in operators:
            rules.add(name, Rule(spell, any_type))
        return spell

    return register
