"""How many cores, and how much memory, this process may use."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from caffec import system
from caffec.diagnostics import Diagnostic

_MAX_THREADS = 1024


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask, cut down to the CPU quota of any control group that the process is in."""
    cores = len(system.allowed_cores())
    return max(1, min([cores, *(math.ceil(quota) for quota in _quotas(root))]))


def default_threads(sharers: int = 1) -> int:
    """OMP_NUM_THREADS, which is for each process, or else this one's share of the cores."""
    # Further numbers in its list are for nested loops. Like OpenMP, this passes over a value that is no count.
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(first) if first.isdecimal() else 0) or max(1, usable_cores() // sharers)


def check_threads(threads: int) -> None:
    if not 1 <= threads <= _MAX_THREADS:
        raise Diagnostic("bad-threads", f"cannot run on {threads} threads", help=f"use 1 to {_MAX_THREADS}")


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, cut down to the limit of any control group, and to that of `ulimit -v`."""
    return min([system.memory_bytes(), *_memory_limits(root)])


@functools.cache
def _memory_limits(root: Path) -> list[int]:
    names = {True: "memory.max", False: "memory.limit_in_bytes"}
    words = [_text(folder / names[unified]).strip() for folder, unified in _control_groups(root, "memory")]
    return [int(word) for word in words if word.isdigit()]


def _quotas(root: Path) -> Iterator[float]:
    for folder, unified in _control_groups(root, "cpu"):
        if unified:
            limit = _text(folder / "cpu.max").split()
        else:
            limit = [_text(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
        if len(limit) == 2 and all(word.isdigit() for word in limit):
            yield int(limit[0]) / int(limit[1])


def _control_groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of the process's groups and of their parents, and whether each is of version 2."""
    mount = root / "sys/fs/cgroup"
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in [group, *group.parents]:
            if not controllers:
                yield mount / folder, True
            elif controller in controllers.split(","):
                yield mount / controller / folder, False


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
