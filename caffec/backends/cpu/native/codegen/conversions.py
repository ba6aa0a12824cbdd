"""Scalars and vectors from one of the IR's types to another, as `opset.Cast` defines it."""

from caffec.backends.cpu.native.codegen.values import F32, F64, HELD_AS, I16, I32, I64, Val, maximum, minimum, select
from caffec.ir.types import INTEGER_RANGES, REAL_TYPES

# Of float32: the bits of infinity, of 0.5, and of the difference between its exponent's bias and float16's.
_INFINITY, _ONE_HALF, _REBIAS = 0x7F800000, 0x3F000000, 112 << 23
_MAGNITUDE = 0x7FFFFFFF


def convert(x: Val, source: str, target: str) -> Val:
    if source == target:
        return x
    x, source = _widened(x, source)
    if target in INTEGER_RANGES:
        return _saturated(x, source, target)
    if target in REAL_TYPES:
        if source in INTEGER_RANGES:
            return x.cast("sitofp", HELD_AS[target])
        return x if source == target else _to_double(x) if target == "float64" else _to_single(x)
    bits = _rounded_to_odd(x, source).cast("bitcast", I32)
    return (_bfloat16_bits(bits) if target == "bfloat16" else _float16_bits(bits)).cast("trunc", I16)


def _widened(x: Val, dtype: str) -> tuple[Val, str]:
    """The same number, in a type of at least 32 bits."""
    if dtype in ("int8", "uint8"):
        return x.cast("sext" if dtype == "int8" else "zext", I32), "int32"
    if dtype == "bfloat16":
        return (x.cast("zext", I32) << 16).cast("bitcast", F32), "float32"
    if dtype == "float16":
        bits = x.cast("zext", I32)
        magnitude = bits & 0x7FFF
        subnormal = (magnitude.cast("sitofp", F32) * 2.0**-24).cast("bitcast", I32)
        normal = (magnitude << 13) + select(magnitude >= 0x7C00, bits.like(2 * _REBIAS), _REBIAS)
        return (select(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16)).cast("bitcast", F32), "float32"
    return x, dtype


def _to_double(x: Val) -> Val:
    """Kernels run with subnormal numbers flushed to zero, so here and in `_to_single` they go by their bits."""
    bits = x.cast("bitcast", I32)
    subnormal = (bits & _MAGNITUDE).cast("sitofp", F64) * 2.0**-149
    return select((bits & _INFINITY).equals(0), select(bits < 0, -subnormal, subnormal), x.cast("fpext", F64))


def _to_single(x: Val) -> Val:
    magnitude, sign = select(x < 0, -x, x), (x.cast("bitcast", I64) >> 32).cast("trunc", I32) & ~_MAGNITUDE
    # Beside 2**-97, a float64's last bit is worth as much as a subnormal float32's.
    subnormal = (magnitude + 2.0**-97).cast("bitcast", I64).cast("trunc", I32) | sign
    return select(magnitude < 2.0**-126, subnormal.cast("bitcast", F32), x.cast("fptrunc", F32))


def _saturated(x: Val, source: str, target: str) -> Val:
    least, greatest = INTEGER_RANGES[target]
    if target == "uint8" and source in REAL_TYPES:
        # Written so that x86 needs one instruction for each bound, and gives 0 for NaN.
        positive = select(x > 0, x, 0)
        inside = select(positive < greatest, positive, greatest).cast("fptosi", I32)
    elif source in INTEGER_RANGES:
        inside = x if target == "int64" else minimum(maximum(x, least), greatest)
    else:
        # A conversion out of range gives poison, which a select that does not choose it discards.
        whole = x.cast("fptosi", I64 if target == "int64" else I32)
        inside = select(x >= greatest + 1, greatest, select(x <= least, least, select(x.differs(x), 0, whole)))
    return inside.resized(HELD_AS[target])


def _rounded_to_odd(x: Val, source: str) -> Val:
    """A float32 whose last bit is set if anything was lost, so that rounding it again is as good as rounding once."""
    if source == "float32":
        return x
    if source == "int64":
        x = select((x > 2**53) | (x < -(2**53)), (x | ((x & 2047) + 2047)) & -2048, x)
    wide = x if source == "float64" else x.cast("sitofp", F64)
    nearest = _to_single(wide)
    bits, back = nearest.cast("bitcast", I32), _to_double(nearest)
    truncated = select(select(wide < 0, back < wide, back > wide), bits - 1, bits)
    return select(back.differs(wide), truncated | 1, bits).cast("bitcast", F32)


def _without_low_bits(bits: Val, count: int) -> Val:
    """Rounded to the nearest, with ties to even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _bfloat16_bits(bits: Val) -> Val:
    return select((bits & _MAGNITUDE) > _INFINITY, (bits >> 16) | 0x40, _without_low_bits(bits, 16))


def _float16_bits(bits: Val) -> Val:
    magnitude = bits & _MAGNITUDE
    # Beside 0.5, a float32's last bit is worth as much as a subnormal float16's.
    subnormal = (magnitude.cast("bitcast", F32) + 0.5).cast("bitcast", I32) - _ONE_HALF
    normal = minimum(_without_low_bits(magnitude - _REBIAS, 13), 0x7C00)
    number = select(magnitude < _REBIAS + (1 << 23), subnormal, normal)
    return select(magnitude > _INFINITY, 0x7E00, number) | ((bits >> 16) & 0x8000)
