"""Evaluates ops on constants, so that an export holds their results instead."""

import numpy as np

from caffec.backends.cpu.reference import reference
from caffec.backends.cpu.reference.cast import cast
from caffec.ir import opset
from caffec.ir.types import Array


def evaluate_op(op: opset.Op, arrays: list[Array]) -> list[Array]:
    """Of any op but Broadcast, whose result could be huge."""
    match op:
        case opset.Reshape(shape):
            return [arrays[0].reshape(shape)]
        case opset.Transpose(axes):
            return [arrays[0].transpose(axes)]
        case opset.Slice(axis, start, size, step):
            return [arrays[0].take(start + step * np.arange(size), axis)]
        case opset.Concat(axis):
            return [np.concatenate(arrays, axis)]
        case opset.Pad(widths):
            return [np.pad(arrays[0], widths)]
        case opset.Cast():
            return [cast(op, arrays[0])]
    with np.errstate(all="ignore"):
        results: Array | list[Array] = reference.kernels.get(op.name).bind(op, *arrays)
    return [np.asarray(each) for each in (results if isinstance(results, list) else [results])]
