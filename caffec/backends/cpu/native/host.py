"""The targets that this machine runs. Its feature flags decide, never its name, which LLVM can get wrong."""

import dataclasses
import functools

import llvmlite.binding as llvm

from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.target import INSTRUCTION_SETS, Target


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
        name: dataclasses.replace(target, triple=triple)
        for name, target in INSTRUCTION_SETS.items()
        if flags.issuperset(target.features)
    }


def host_target(instruction_set: str | None = None) -> Target:
    targets = supported()
    if instruction_set is not None and instruction_set not in targets:
        message = f"this CPU does not run the instruction set {quoted(instruction_set)}"
        raise Diagnostic("unknown-instruction-set", message, help="choose one of " + ", ".join(targets))
    return targets[instruction_set or next(iter(targets))]
