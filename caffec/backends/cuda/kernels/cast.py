"""The Cast op. NVRTC has no header for 16-bit floats, so they are converted by their bits."""

from collections.abc import Iterator

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.engines import caffe
from caffec.backends.cuda.kernels.loops import along, find_loops
from caffec.backends.cuda.source import C_TYPES, Source
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset
from caffec.ir.types import INTEGER_RANGES, REAL_TYPES

# Each declares `x`, a number that C can compute with, from `stored`.
_WIDEN = {
    "bfloat16": ["const float x = bit_cast<float>((unsigned)stored << 16);"],
    "float16": [
        "const unsigned small = stored & 0x7FFF;",
        "const unsigned large = (small << 13) + (small >= 0x7C00 ? 0x70000000 : 0x38000000);",
        "const unsigned positive = small < 0x400 ? bit_cast<unsigned>(small / 16777216.0f) : large;",
        "const float x = bit_cast<float>(positive | (stored & 0x8000u) << 16);",
    ],
}
# Each declares `y` from the `bits` of a float, and their `magnitude`.
_NARROW = {
    "bfloat16": ["const T y = magnitude > 0x7F800000 ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;"],
    "float16": [
        # Beside 0.5, a float's last bit is worth as much as a subnormal half's.
        "const int subnormal = bit_cast<int>(bit_cast<float>(magnitude) + 0.5f) - 0x3F000000;",
        "const int normal = min((magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13, 0x7C00);",
        "const T y = (magnitude > 0x7F800000 ? 0x7E00 : magnitude < 0x38800000 ? subnormal : normal) | sign;",
    ],
}


@caffe.kernel(opset.Cast)
def cast(context: Context, op: opset.Cast, x: Tensor, out: Tensor) -> Iterator[Call]:
    loops = find_loops(range(len(out.shape)), out, [x, out])
    x, out = along(loops, x), along(loops, out)
    source = Source("cast", out.dtype)
    place = source.thread_per_position(out.shape)
    source.emit(f"const {C_TYPES[x.dtype]} stored = {source.element('in', x, place)};")
    source.emit(*_conversion(x.dtype, out.dtype), f"{source.element('out', out, place)} = y;")
    yield source.launch()


def _conversion(source: str, target: str) -> list[str]:
    """Declares `y`, of type `T`, from `stored`."""
    if source == target:
        return ["const T y = stored;"]
    lines = _WIDEN.get(source, [f"const {'long long' if source in INTEGER_RANGES else C_TYPES[source]} x = stored;"])
    if target in REAL_TYPES:
        return [*lines, "const T y = (T)x;"]
    if target in INTEGER_RANGES:
        least, greatest = INTEGER_RANGES[target]
        # A float rounds the greatest up, to the first number that is out of range.
        lowest = f"({least + 1}LL - 1)"
        return [*lines, f"const T y = x >= {greatest}LL ? {greatest}LL : x <= {lowest} ? {lowest} : x == x ? (T)x : 0;"]
    parts = ["const int magnitude = bits & 0x7FFFFFFF;"] + ["const int sign = bits >> 16 & 0x8000;"] * (
        target == "float16"
    )
    return [*lines, *_rounded_to_odd(source), *parts, *_NARROW[target]]


def _rounded_to_odd(source: str) -> list[str]:
    """The `bits` of `x` as a float, the last set if anything was lost: rounding them again is then rounding once."""
    if source not in ("float64", "int32", "int64"):
        return ["const unsigned bits = bit_cast<unsigned>((float)x);"]
    shortened = "x > 1LL << 53 || x < -(1LL << 53) ? (x | ((x & 2047) + 2047)) & -2048 : x"
    return [
        f"const double wide = {shortened if source == 'int64' else 'x'};",
        "const float nearest = (float)wide;",
        "const unsigned truncated = bit_cast<unsigned>(nearest) - (fabs((double)nearest) > fabs(wide));",
        "const unsigned bits = truncated | (nearest != wide);",
    ]
