"""Puts a constant scale or shift per channel into the op before it."""

import numpy as np

from caffec.export.filters import scaled_filters
from caffec.export.onnx.tensors import Tensor, floats, node
from caffec.ir.types import Array

# BatchNormalization wants an epsilon. This one and its variance add up to exactly 1.
_EPSILON = 2.0**-10


def fold_into(x: Tensor, primitive: str, operand: Tensor, rank: int, channels: int) -> Tensor | None:
    """`x` times, plus or minus `operand` as one op, if that is possible."""
    values = _per_channel(operand, rank, channels)
    if values is None or x.shared or primitive not in ("add", "sub", "mul") or not np.isfinite(values).all():
        return None
    values = -values if primitive == "sub" else values
    match x:
        case Tensor("Conv" | "ConvTranspose" | "Gemm", [source, weights, *rest]) if weights.array is not None:
            bias = rest[0].array if rest else None
            if primitive == "mul":
                groups = x.attributes.get("group", 1)
                weights = floats(scaled_filters(weights.array, values, x.op == "ConvTranspose", groups))
                bias = None if bias is None else bias * values
            else:
                bias = values if bias is None else bias + values
            folded = node(x.op, source, weights, *([] if bias is None else [floats(bias)]), **x.attributes)
            folded.label = x.label
            return folded
        case Tensor("Mul", [source, factor]) if primitive != "mul" and rank > 2 and factor.scalar is None:
            if (scale := _per_channel(factor, rank, channels)) is not None:
                source, mean = _uncentred(source, rank, channels)
                statistics = floats(mean), floats(np.full(channels, 1 - _EPSILON))
                return node("BatchNormalization", source, floats(scale), floats(values), *statistics, epsilon=_EPSILON)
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
