"""The choices that a net is compiled and run with."""

from dataclasses import dataclass
from typing import NamedTuple

PRECISION_NAMES = ("exact", "tf32", "bf16", "fp16", "int8")
# The type that each precision stores the operands of products in.
HALF_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}
# The distance from 1 to the next number, in what each precision rounds them to.
PRODUCT_ULPS = {"tf32": 2.0**-10, "bf16": 2.0**-7, "fp16": 2.0**-10}
# The error that a layer may have, in units of the last place: of its sums, of which long ones and Winograd's algorithm
# lose about a hundred; or of the type that tensor cores round a product's operands to.
SUM_TOLERANCE, PRODUCT_TOLERANCE = 1024, 4


class InputScale(NamedTuple):
    """The bottom of the layer at this position is held as bytes q, which stand for (q - zero_point) * scale."""

    layer: int
    scale: float
    zero_point: int
    # Of each channel, if known. With them, what rounding the weights adds to a result on average is taken off again.
    means: tuple[float, ...] = ()


@dataclass(frozen=True)
class Options:
    backend: str = "cpu"
    dtype: str = "float32"
    # Off is -O0: no folding or fusion, and on the CPU the reference engine.
    optimize: bool = True
    # CPU threads; None takes what the process is allowed.
    threads: int | None = None
    # A narrower one than the CPU's widest: "avx512", "avx2", "neon" or "generic".
    instruction_set: str | None = None
    # Off leaves out its instructions for 8-bit dot products, such as VNNI.
    dot_product: bool = True
    # Another machine, by the name that `--target` takes. This one can run its programs too, though more slowly.
    target: str = ""
    # Off is for programs that run without Python: a host layer is then compiled in its `bounded` form.
    host_calls: bool = True
    gpu: int = 0
    # "tf32" lets a GPU round the inputs of products, "bf16" and "fp16" store them rounded, and "int8" quantises them
    # on a CPU.
    precision: str = "exact"
    # For "int8", what calibration has found. A layer that is not listed stays in floating point.
    scales: tuple[InputScale, ...] | None = None
    # Restricts a GPU to algorithms that repeat bit for bit. CPU runs always do.
    deterministic: bool = False
    # Verify the IR after every pass, not only the last.
    verify_passes: bool = False
