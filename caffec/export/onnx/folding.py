"""Puts a constant scale or shift per channel into the op before it."""

import numpy as np

from caffec.compiler.rewrites.affine import AFFINE_PRIMITIVES, Affine, Filters
from caffec.export.onnx.tensors import Tensor, floats, node
from caffec.ir.types import Array

# BatchNormalization wants an epsilon. This one and its variance add up to exactly 1.
_EPSILON = 2.0**-10


def fold_into(x: Tensor, primitive: str, operand: Tensor, rank: int, channels: int) -> Tensor | None:
    """`x` times, plus or minus `operand` as one op, if that is possible."""
    values = _per_channel(operand, rank, channels)
    if values is None or x.shared or primitive not in AFFINE_PRIMITIVES or not np.isfinite(values).all():
        return None
    match x:
        case Tensor("Conv" | "ConvTranspose" | "Gemm", [source, weights, *rest]) if weights.array is not None:
            affine = Affine(None, rest[0].array if rest else None).then(primitive, values)
            if affine.scale is not None:
                filters = Filters(x.op == "ConvTranspose", x.attributes.get("group", 1))
                weights = floats(filters.scaled(weights.array, affine.scale))
            bias = [] if affine.shift is None else [floats(affine.shift)]
            folded = node(x.op, source, weights, *bias, **x.attributes)
            folded.label = x.label
            return folded
        case Tensor("Mul", [source, factor]) if primitive != "mul" and rank > 2 and factor.scalar is None:
            if (scale := _per_channel(factor, rank, channels)) is not None:
                source, mean = _uncentred(source, rank, channels)
                statistics = floats(mean), floats(np.full(channels, 1 - _EPSILON))
                shift = floats(values if primitive == "add" else -values)
                return node("BatchNormalization", source, floats(scale), shift, *statistics, epsilon=_EPSILON)
    return None


def _uncentred(x: Tensor, rank: int, channels: int) -> tuple[Tensor, Array]:
    """`x` as another tensor less a mean for each channel."""
    match x:
        case Tensor("Sub" | "Add", [source, term]) if not x.shared:
            if (values := _per_channel(term, rank, channels)) is not None:
                return source, values if x.op == "Sub" else -values
    return x, np.zeros(channels)


def _per_channel(operand: Tensor, rank: int, channels: int) -> Array | None:
    if operand.array is None:
        return None
    shape = (1,) * (rank - operand.array.ndim) + operand.array.shape
    return np.broadcast_to(operand.array.ravel(), channels) if shape[1] == operand.array.size else None
