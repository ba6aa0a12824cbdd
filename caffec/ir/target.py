"""The processor that a program is lowered for. It is an input of compiling: no pass or kernel looks at the host."""

from dataclasses import dataclass, field

from caffec.ir.types import ITEMSIZES

LINE_BYTES = 64
# Row pointers of a register tile live in general registers, of which x86-64 has 16.
_MAX_TILE_ROWS = 9


@dataclass(frozen=True)
class Target:
    triple: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    # One core's data caches. They decide only how work is cut, and never a program or the order of a
    # sum, so a run gives the same bits on every CPU that has the instruction set.
    l1_bytes: int = field(default=32 * 1024, compare=False, repr=False)
    l2_bytes: int = field(default=512 * 1024, compare=False, repr=False)
    # The feature that would add instructions for dot products of four bytes.
    dot_feature: str = ""

    @property
    def has_dot_product(self) -> bool:
        return self.dot_feature in self.features

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // ITEMSIZES[dtype]

    @property
    def tile_widths(self) -> range:
        """The widths, in vectors, of the register tiles of a matrix product."""
        return range(1, 5 if self.registers >= 32 else 4)

    def tile_rows(self, vectors: int) -> int:
        """As many rows of sums as fit beside one row of the right operand and one element of the left."""
        return min(_MAX_TILE_ROWS, (self.registers - vectors - 1) // vectors)


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = ("avx2", "fma", "bmi", "bmi2", "popcnt")
# Widest first. The last runs anywhere.
INSTRUCTION_SETS = {
    "avx512": Target(_X86, ("avx512f", "avx512vl", "avx512dq", "avx512bw", *_AVX2), 64, 32, dot_feature="avx512vnni"),
    "avx2": Target(_X86, _AVX2, 32, 16, dot_feature="avxvnni"),
    "neon": Target("aarch64-unknown-linux-gnu", ("neon",), 16, 32, dot_feature="dotprod"),
    "generic": Target("", (), 16, 16),
}
