"""The targets that this machine runs. Its feature flags decide, never its name, which LLVM can get wrong."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.options import Options
from caffec.ir.target import INSTRUCTION_SETS, Target, named_target


@functools.cache
def _flags() -> set[str]:
    try:
        flags = {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:
        flags = set()
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        # LLVM may list no features on macOS, where every ARM processor has the dot product.
        flags |= {"neon", "dotprod"} if "-apple-" in triple else {"neon"}
    return flags


def _tuning() -> dict[str, Any]:
    """The fields of `Target` that differ between CPUs with one instruction set."""
    # Only AMD's cores have SSE4a, and they load vectors as fast as they multiply them.
    found = {"load_cost": 1} if "sse4a" in _flags() else {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text() for name in ("level", "type", "size"))
            if int(level) <= 2 and kind.strip() != "Instruction":
                found[f"l{int(level)}_bytes"] = int(size.rstrip("K\n")) * 1024
    return found


@functools.cache
def supported() -> dict[str, Target]:
    """The instruction sets that this machine runs, widest first."""
    return {
        name: dataclasses.replace(target, triple=llvm.get_process_triple(), **_tuning())
        for name, target in INSTRUCTION_SETS.items()
        if _flags().issuperset(target.features)
    }


@functools.cache
def host_target(instruction_set: str | None = None, dot_product: bool = True) -> Target:
    targets = supported()
    if instruction_set is not None and instruction_set not in targets:
        message = f"this CPU does not run the instruction set {quoted(instruction_set)}"
        raise Diagnostic("unknown-instruction-set", message, help="choose one of " + ", ".join(targets))
    target = targets[instruction_set or next(iter(targets))]
    return target.with_dot_product() if dot_product and target.dot_feature in _flags() else target


def target_for(options: Options) -> Target:
    if options.target:
        return named_target(options.target)
    # Only int8 has a use for dot products, and a program that does not ask for them suits more machines.
    return host_target(options.instruction_set, options.dot_product and options.precision == "int8")


def stand_in_for(target: Target) -> Target:
    """What runs a target's programs here: its vectors and tiles, in this machine's instructions."""
    host = host_target()
    is_supported = target.is_x86 == host.is_x86 and _flags().issuperset(target.features)
    return dataclasses.replace(target, triple=host.triple, features=(target if is_supported else host).features)
