"""The processor that a program is lowered for. It is an input of compiling: no pass or kernel looks at the host."""

import dataclasses
import re
from dataclasses import dataclass, field

from caffec.diagnostics import Diagnostic, quoted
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
    # The next three decide only how work is done, and never a program or the order of a sum, so a run gives the same
    # bits on every CPU that has the instruction set. First one core's data caches.
    l1_bytes: int = field(default=32 * 1024, compare=False, repr=False)
    l2_bytes: int = field(default=512 * 1024, compare=False, repr=False)
    # How many times as long a product takes if it loads a vector of its own. The instruction sets give Intel's.
    load_cost: float = field(default=1, compare=False, repr=False)
    # The feature that would add instructions for dot products of four bytes.
    dot_feature: str = ""

    @property
    def has_dot_product(self) -> bool:
        return self.dot_feature in self.features

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def processor(self) -> str:
        """As `--target` spells it. The levels of x86-64 are those of its ABI."""
        if not self.is_x86:
            return self.triple.partition("-")[0].replace("arm64", "aarch64")
        return f"x86_64_v{4 if 'avx512f' in self.features else 3 if 'avx2' in self.features else 1}"

    @property
    def name(self) -> str:
        system = "windows" if self.is_windows else "linux" if "linux" in self.triple else self.triple.split("-")[2]
        extension = "+vnni" if self.is_x86 else "+dotprod"
        return f"{self.processor}-{system}{extension if self.has_dot_product else ''}"

    def with_dot_product(self) -> "Target":
        return dataclasses.replace(self, features=(*self.features, self.dot_feature))

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // ITEMSIZES[dtype]

    @property
    def tile_widths(self) -> range:
        """The widths, in vectors, of the register tiles of a matrix product."""
        return range(1, 5 if self.registers >= 32 else 4)

    def tile_rows(self, vectors: int) -> int:
        """As many rows of sums as fit beside one row of the right operand and one element of the left."""
        return min(_MAX_TILE_ROWS, (self.registers - vectors - 1) // vectors)


_X86, _WINDOWS = "x86_64-unknown-linux-gnu", "x86_64-w64-windows-gnu"
_AVX2 = ("avx2", "fma", "bmi", "bmi2", "popcnt")
_AVX512 = ("avx512f", "avx512vl", "avx512dq", "avx512bw", *_AVX2)
# Widest first. The last runs anywhere.
INSTRUCTION_SETS = {
    "avx512": Target(_X86, _AVX512, 64, 32, load_cost=1.7, dot_feature="avx512vnni"),
    "avx2": Target(_X86, _AVX2, 32, 16, load_cost=1.3, dot_feature="avxvnni"),
    "neon": Target("aarch64-unknown-linux-gnu", ("neon",), 16, 32, dot_feature="dotprod"),
    "generic": Target("", (), 16, 16),
}

_NAME = re.compile(
    r"((?P<x86>x86[-_]64|amd64|x64)([-_]v(?P<level>[1-4]))?|aarch64|arm64)-((pc|unknown|w64)-)?"
    r"(?P<system>linux|windows)(-(gnu|msvc|musl))?(\+(?P<extension>vnni|dotprod))?"
)
_LEVELS = {"1": "generic", "2": "generic", "3": "avx2", "4": "avx512"}


def named_target(name: str) -> Target:
    """It also takes the usual other spellings, and LLVM's triples. x86-64 with no level is v3, which has AVX2."""
    if parts := _NAME.fullmatch(name.lower()):
        target = INSTRUCTION_SETS[_LEVELS[parts["level"] or "3"] if parts["x86"] else "neon"]
        if parts["x86"]:
            target = dataclasses.replace(target, triple=_X86 if parts["system"] == "linux" else _WINDOWS)
        if parts["x86"] or parts["system"] == "linux":
            if not parts["extension"]:
                return target
            if target.dot_feature and (parts["extension"] == "vnni") == target.is_x86:
                return target.with_dot_product()
    notes = [
        "x86_64 needs AVX2; x86_64_v1 runs on any such CPU, and x86_64_v4 needs AVX-512",
        "for faster int8, add +vnni from level 3 on, or +dotprod on aarch64, as in aarch64-linux+dotprod",
    ]
    advice = "give x86_64-linux, x86_64-windows or aarch64-linux"
    raise Diagnostic("unknown-target", f"unknown target {quoted(name)}", notes=notes, help=advice)
