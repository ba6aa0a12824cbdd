"""The definition of the Uniform op. It is counter-based, so that every engine draws the same numbers."""

import math

import numpy as np

from caffec.ir.types import Array, Shape

# The finaliser of MurmurHash3: x ^= x >> shift, then x *= factor, in 32 bits.
MIX_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
# So many bits make a float32 exactly, so float32 and float64 nets draw alike.
FRACTION_BITS = 24


def mix(x: Array) -> Array:
    for shift, factor in MIX_ROUNDS:
        x = (x ^ (x >> np.uint32(shift))) * np.uint32(factor)
    return x


def uniform(key: Array, salt: int, shape: Shape) -> Array:
    """`key` is the seed and the number of the pass, as two uint32."""
    stream = mix(key[:1] ^ np.uint32(salt))
    draw = mix(key[1:] + stream)
    index = np.arange(math.prod(shape), dtype=np.uint32)
    bits = mix(mix(index + draw) ^ stream ^ mix(draw))
    return np.reshape((bits >> np.uint32(32 - FRACTION_BITS)) / 2**FRACTION_BITS, shape)
