"""The tables of ONNX rules, for ops, and of ONNX forms, for host layers; and what their entries are given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffec.export.onnx.batch import Batch, Sizes, fixed
from caffec.export.onnx.tensors import Tensor, floats
from caffec.ir.opset import Op
from caffec.registry import Registry


def padded(shape: Sizes, rank: int) -> Sizes:
    return shape + (1,) * (rank - len(shape))


@dataclass(frozen=True)
class Operand:
    """A value of the IR. ONNX broadcasts by itself, so `tensor` may have 1 for a size, or lack leading axes."""

    tensor: Tensor
    shape: Sizes
    # The tensor's own shape, with 1 for each axis that it lacks.
    stored: Sizes

    @property
    def is_constant(self) -> bool:
        return self.tensor.array is not None and all(isinstance(size, int) for size in self.shape)

    def whole(self, batch: Batch) -> Tensor:
        """The tensor, repeated to its full shape."""
        if self.tensor.array is not None and self.is_constant:
            return floats(np.broadcast_to(self.tensor.array, fixed(self.shape)))
        return batch.expand(self.tensor, self.stored, self.shape)

    def with_rank(self, rank: int, batch: Batch) -> "Operand":
        """With axes of size 1 added at the end, or taken from there."""
        if rank == len(self.shape):
            return self
        shape, stored = padded(self.shape, rank)[:rank], padded(self.stored, rank)[:rank]
        is_scalar = self.tensor.scalar is not None
        return Operand(self.tensor if is_scalar else batch.reshape(self.tensor, self.stored, stored), shape, stored)


@dataclass(frozen=True)
class OpSite:
    """One node of the IR. Where a size in its op depends on the batch, a `Linear` stands for it.

    An op's rule sees scalars and vectors as matrices of one column: OpenCV 4 has no fewer than two axes, and takes a
    vector now for a row and now for a column.
    """

    operands: Sequence[Operand]
    # Of each of its outputs.
    shape: Sizes
    batch: Batch

    def whole(self, position: int = 0) -> Tensor:
        return self.operands[position].whole(self.batch)


Rule = Callable[[Any, OpSite], Sequence[Tensor | Operand]]
# From a `HostLayer`, which has no ops to export, and its bottoms to its tops.
Form = Callable[[Any, OpSite], Sequence[Tensor]]

rules: Registry[Rule] = Registry("ONNX rule")
forms: Registry[Form] = Registry("ONNX form")
onnx_form = forms.register


# The ops whose rules also take a `Free` for a size.
any_size_ops: set[str] = set()


def rule(op_type: type[Op], any_size: bool = False) -> Callable[[Rule], Rule]:
    if any_size:
        any_size_ops.add(op_type.name)
    return rules.register(op_type.name)
