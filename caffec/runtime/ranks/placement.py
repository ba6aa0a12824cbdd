"""Shares out a machine's cores and GPUs between the ranks on it."""

import os
import platform
from collections.abc import Sequence

from caffec import system
from caffec.backends.cpu.cores import default_threads
from caffec.diagnostics import Diagnostic
from caffec.runtime.ranks.group import Group


def threads_for(group: Group) -> int:
    """The same on every rank: the slowest sets the pace anyway, and equal counts round their sums alike."""
    host, cores = platform.node(), system.allowed_cores()
    # A launcher may have bound each rank to cores of its own.
    sharers = sum(other == host and not cores.isdisjoint(theirs) for other, theirs in group.gather((host, cores)))
    return min(group.gather(default_threads(sharers)))


def gpu_for(group: Group, choices: Sequence[int]) -> int:
    """Ranks that have the same GPUs to choose from take one each. If there are too few, every rank raises."""
    view = (platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), tuple(choices))
    views = group.gather(view)
    for each in dict.fromkeys(views):
        host, _, gpus = each
        if views.count(each) > len(gpus):
            message = f"{host} has {len(gpus)} GPU{'s' * (len(gpus) != 1)} to use, for {views.count(each)} of the ranks"
            advice = "start one rank for each GPU, and list them all, as in --gpu 0,1 or --gpu all"
            raise Diagnostic("too-few-gpus", message, help=advice)
    return choices[views[: group.rank].count(view)]
