"""How gradients are packed to travel between ranks.

It follows from the params alone, so ranks agree on it even if their inputs differ in shape, or one has failed.
"""

import math

from caffec.ir.description import NetInfo, Param

# Each bucket costs a round of messages, and the last one has no backward pass left to hide behind.
_MIN_BUCKET_ELEMENTS = 1 << 18
_MAX_BUCKETS = 16


def buckets(info: NetInfo) -> list[list[Param]]:
    """In the order that they are sent. There is always one."""
    params = [param for param in reversed(info.params) if info.is_differentiated(param) and all(param.shape)]
    enough = max(_MIN_BUCKET_ELEMENTS, _elements(params) // _MAX_BUCKETS)
    packed: list[list[Param]] = [[]]
    filled = 0
    for param in params:
        if filled >= enough:
            packed.append([])
            filled = 0
        packed[-1].append(param)
        filled += math.prod(param.shape)
    return packed


def bucket_sizes(info: NetInfo) -> list[int]:
    """The last bucket ends with one more element, which is 0 if the step has gone well on the rank that sends it."""
    *sizes, last = map(_elements, buckets(info))
    return [*sizes, last + 1]


def _elements(params: list[Param]) -> int:
    return sum(math.prod(param.shape) for param in params)
