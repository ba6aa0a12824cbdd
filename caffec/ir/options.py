"""The choices that a net is compiled and run with."""

from dataclasses import dataclass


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
    gpu: int = 0
    # "tf32" lets a GPU round the inputs of products.
    precision: str = "exact"
    # Restricts a GPU to algorithms that repeat bit for bit. CPU runs always do.
    deterministic: bool = False
    # Verify the IR after every pass, not only the last.
    verify_passes: bool = False
