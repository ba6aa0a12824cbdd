"""Tries this CPU's dot products of bytes against portable code before their first use."""

import ctypes
import functools

import numpy as np

from caffec.backends.cpu.native.codegen import jit
from caffec.backends.cpu.native.codegen.dot_products import DotProduct, add_products, dot_product_of, prepare_left
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import I32
from caffec.backends.cpu.native.host import stand_in_for
from caffec.diagnostics import Diagnostic, warn
from caffec.ir.target import Target
from caffec.ir.types import Array

_WORDS = 1024


@functools.cache
def checked_dot_product(target: Target) -> DotProduct:
    """The target's own; or the portable one, if this CPU lacks that or gives other sums with it."""
    dot, stand_in = dot_product_of(target), stand_in_for(target)
    portable = dot._replace(name="portable")
    if stand_in.features != target.features:
        return portable
    if np.array_equal(_sums(dot, stand_in), _sums(portable, stand_in)):
        return dot
    message = f"this CPU's {dot.name} instructions give wrong sums, so int8 runs on slower code"
    warn(Diagnostic("failed-self-check", message, help="please report it, with the output of `caffec device_query`"))
    return portable


def _sums(dot: DotProduct, target: Target) -> Array:
    random, sums = np.random.default_rng(0), np.arange(_WORDS, dtype=np.int32)
    left = random.choice(np.array([0, 1, 127, 128, 255, 255], np.uint8), 4 * _WORDS)
    right = random.choice(np.array([-dot.limit, -1, 0, 3, dot.limit], np.int8), 4 * _WORDS)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(jit.address_of(jit.Code(_add, (dot,), target, "float32")))
    function(sums.ctypes.data, left.ctypes.data, right.ctypes.data)
    return sums


def _add(k: Emitter, dot: DotProduct) -> None:
    for index in k.range(0, _WORDS, k.lanes):
        total, left, right = (k.load(address, index, None, I32) for address in k.parameters)
        k.store(k.parameters[0], index, add_products(k, dot, total, prepare_left(dot, left), right))
