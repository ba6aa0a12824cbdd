"""Choosing the loops over tensors of one shape: as few as will do, in the order of memory, in vectors if they can."""

from collections.abc import Iterable, Sequence

from caffec.backends.cuda.source import VECTOR_BYTES
from caffec.backends.cuda.tensor import Tensor

# Axes that one loop walks, slowest first.
Loop = list[int]


def find_loops(axes: Iterable[int], leader: Tensor, tensors: Sequence[Tensor]) -> list[Loop]:
    """Loops over `axes` in the leader's order. Axes share one where every tensor runs on from one to the next."""
    loops: list[Loop] = []
    # An axis along which the leader repeats itself goes outermost.
    for axis in sorted(axes, key=lambda axis: -(leader.strides[axis] or float("inf"))):
        if leader.shape[axis] == 1:
            continue
        if loops and all(each.strides[loops[-1][-1]] == each.strides[axis] * each.shape[axis] for each in tensors):
            loops[-1].append(axis)
        else:
            loops.append([axis])
    # Always one at least, so that a scalar takes the same kernel as a vector.
    return loops or [[]]


def along(loops: Sequence[Loop], tensor: Tensor) -> Tensor:
    """The tensor with an axis for each loop."""
    shape = tuple(tensor.with_axes(loop).size for loop in loops)
    return tensor._replace(shape=shape, strides=tuple(tensor.strides[loop[-1]] if loop else 1 for loop in loops))


def count_lanes(tensors: Sequence[Tensor]) -> int:
    """How many elements of the last axis a thread can move with one instruction, in the narrowest of the types."""
    lanes = VECTOR_BYTES // min(tensor.itemsize for tensor in tensors)

    def allows_vectors(tensor: Tensor) -> bool:
        *outer, last = tensor.strides
        aligned = tensor.address % VECTOR_BYTES == 0 and all(stride % lanes == 0 for stride in outer)
        return last == 0 or (last == 1 and aligned)

    return lanes if tensors[0].shape[-1] % lanes == 0 and all(map(allows_vectors, tensors)) else 1


def in_vectors(tensor: Tensor, lanes: int) -> Tensor:
    """The tensor with a last axis that counts vectors."""
    shape, strides = tensor.shape, tensor.strides
    return tensor._replace(shape=(*shape[:-1], shape[-1] // lanes), strides=(*strides[:-1], strides[-1] * lanes))
