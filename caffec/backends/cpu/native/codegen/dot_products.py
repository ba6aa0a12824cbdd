"""Dot products of four bytes in each 32-bit lane: the left bytes have no sign, and the right ones have."""

from typing import NamedTuple

from llvmlite import ir

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import I8, I16, I32, Val
from caffec.ir.target import Target

BYTES_PER_LANE = 4
_PAIR_INSTRUCTIONS = {256: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"), 512: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")}


class DotProduct(NamedTuple):
    name: str
    # The greatest right byte with which no sum saturates.
    limit: int
    # How many times as fast as a product in float32 it is.
    speed: float
    # What it takes from each left byte first. ARM multiplies only bytes that are both signed, or both not.
    offset: int = 0


def dot_product_of(target: Target) -> DotProduct:
    if not target.is_x86:
        return DotProduct("sdot", 127, 4, 128) if target.has_dot_product else DotProduct("portable", 127, 1, 128)
    if target.has_dot_product:
        return DotProduct("vnni", 127, 4)
    if "avx2" in target.features:
        # It adds two products in 16 bits. Three instructions do the work of four, and with AVX2 on more ports.
        return DotProduct("pairs", 64, 2 if target.vector_bytes == 32 else 4 / 3)
    return DotProduct("portable", 127, 0.5)


def prepare_left(dot: DotProduct, left: Val) -> Val:
    return left ^ int.from_bytes(bytes([dot.offset] * BYTES_PER_LANE), signed=True) if dot.offset else left


def add_products(k: Emitter, dot: DotProduct, total: Val, left: Val, right: Val) -> Val:
    """All are vectors of int32, and `left` is what `prepare_left` gave."""
    bits = 8 * k.target.vector_bytes
    a, b = (k.wrap(k.builder.bitcast(each.ir, ir.VectorType(I8, bits // 8))) for each in (left, right))
    if dot.name == "vnni":
        return k.intrinsic(f"llvm.x86.avx512.vpdpbusd.{bits}", total.type, total, left, right)
    if dot.name == "sdot":
        return k.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, a, b)
    if dot.name == "pairs":
        names = _PAIR_INSTRUCTIONS[bits]
        pairs = k.intrinsic(f"llvm.x86.{names[0]}", ir.VectorType(I16, bits // 16), a, b)
        return total + k.intrinsic(f"llvm.x86.{names[1]}", total.type, pairs, pairs.like(1))
    products = a.cast("sext" if dot.offset else "zext", I16) * b.cast("sext", I16)
    # Two products of signed bytes fit in 16 bits.
    pairs = _add_neighbours(k, products if dot.offset else products.cast("sext", I32))
    return total + _add_neighbours(k, pairs.cast("sext", I32))


def _add_neighbours(k: Emitter, vector: Val) -> Val:
    even, odd = (k.shuffle(vector, vector, list(range(first, vector.type.count, 2))) for first in (0, 1))
    return even + odd
