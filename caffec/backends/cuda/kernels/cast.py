"""The Cast op."""

from collections.abc import Iterator

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.engines import caffe, row_major_result
from caffec.backends.cuda.kernels.formulas import copy
from caffec.backends.cuda.kernels.loops import along, find_loops
from caffec.backends.cuda.source import C_TYPES, Source
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset
from caffec.ir.types import HALF_TYPES, INTEGER_RANGES, REAL_TYPES, computed_in


@caffe.kernel(opset.RowMajorCast, needs=row_major_result)
@caffe.kernel(opset.Cast)
def cast(context: Context, op: opset.Cast, x: Tensor, out: Tensor) -> Iterator[Call]:
    if computed_in(x.dtype) == computed_in(out.dtype) == "float32":
        yield copy(x, out)
        return
    loops = find_loops(range(len(out.shape)), out, [x, out])
    x, out = along(loops, x), along(loops, out)
    source = Source("cast", out.dtype)
    place = source.thread_per_position(out.shape)
    wide = "long long" if x.dtype in INTEGER_RANGES else C_TYPES[computed_in(x.dtype)]
    source.emit(f"const {wide} x = {source.element('in', x, place)};")
    source.emit(*_conversion(x.dtype, out.dtype), f"{source.element('out', out, place)} = y;")
    yield source.launch()


def _conversion(source: str, target: str) -> list[str]:
    """Declares `y`, of type `T`, from `x`."""
    if source == target or target in REAL_TYPES:
        return ["const T y = (T)x;"]
    if target in HALF_TYPES:
        return _rounded_to_odd(source)
    least, greatest = INTEGER_RANGES[target]
    # A float rounds the greatest up, to the first number that is out of range.
    lowest = f"({least + 1}LL - 1)"
    return [f"const T y = x >= {greatest}LL ? {greatest}LL : x <= {lowest} ? {lowest} : x == x ? (T)x : 0;"]


def _rounded_to_odd(source: str) -> list[str]:
    """A float with its last bit set if anything was lost: rounding it again is then rounding once."""
    shortened = "x > 1LL << 53 || x < -(1LL << 53) ? (x | ((x & 2047) + 2047)) & -2048 : x"
    return [
        f"const double wide = {shortened if source == 'int64' else 'x'};",
        "const float nearest = (float)wide;",
        "const unsigned truncated = bit_cast<unsigned>(nearest) - (fabs((double)nearest) > fabs(wide));",
        "const T y = bit_cast<float>(truncated | (nearest != wide));",
    ]
