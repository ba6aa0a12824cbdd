"""The processor that code is generated for. Its feature flags decide, never its name, which LLVM can get wrong."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm
import numpy as np

from caffec.diagnostics import Diagnostic, quoted

LINE_BYTES = 64
# Row pointers of a register tile live in general registers, of which x86-64 has 16.
_MOST_TILE_ROWS = 9


@dataclass(frozen=True)
class Target:
    triple: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // np.dtype(dtype).itemsize

    @property
    def tile_widths(self) -> range:
        """The widths, in vectors, of the register tiles of a matrix product."""
        return range(1, 5 if self.registers >= 32 else 4)

    def tile_rows(self, vectors: int) -> int:
        """As many rows of sums as fit beside one row of the right operand and one element of the left."""
        return min(_MOST_TILE_ROWS, (self.registers - vectors - 1) // vectors)


_X86 = "x86_64-unknown-linux-gnu"
# Widest first. The last runs anywhere.
INSTRUCTION_SETS = {
    "avx512": Target(_X86, ("avx512f", "avx512vl", "avx512dq", "avx512bw", "avx2", "fma", "bmi2"), 64, 32),
    "avx2": Target(_X86, ("avx2", "fma"), 32, 16),
    "neon": Target("aarch64-unknown-linux-gnu", ("neon",), 16, 32),
    "generic": Target("", (), 16, 16),
}


@functools.cache
def supported() -> dict[str, Target]:
    """The instruction sets that this machine runs, widest first."""
    triple = llvm.get_process_triple()
    try:
        flags = {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:
        flags = set()
    if triple.startswith(("aarch64", "arm64")):
        flags.add("neon")
    return {
        name: Target(triple, target.features, target.vector_bytes, target.registers)
        for name, target in INSTRUCTION_SETS.items()
        if flags.issuperset(target.features)
    }


def host_target(instruction_set: str | None = None) -> Target:
    targets = supported()
    if instruction_set is not None and instruction_set not in targets:
        message = f"this CPU does not run the instruction set {quoted(instruction_set)}"
        raise Diagnostic("unknown-instruction-set", message, help="choose one of " + ", ".join(targets))
    return targets[instruction_set or next(iter(targets))]
