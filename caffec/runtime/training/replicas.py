"""Keeps the ranks' copies of the train net alike, even when one fails, and saves and restores what differs."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from caffec.diagnostics import Diagnostic, warn
from caffec.fatal import report_fatal
from caffec.formats.state import SolverSnapshot
from caffec.ir.buckets import bucket_sizes
from caffec.proto import Message
from caffec.runtime import progress
from caffec.runtime.net import Net
from caffec.runtime.ranks.group import FailedElsewhere, Group

# Machines may keep their files in different places.
_LOCAL_FIELDS = ("net", "train_net", "test_net", "net_param", "train_net_param", "snapshot_prefix", "weights")
_ALONE = contextlib.nullcontext()


def connect(group: Group, net: Net, solver: Message) -> None:
    """Ranks that would exchange different things, or at different times, are refused before they can hang."""
    job = {
        "backend": net.options.backend,
        "dtype": net.options.dtype,
        "net": [(param.key, param.shape, param.lr_mult, param.decay_mult) for param in net.info.params],
        "solver": [(field.name, str(value)) for field, value in solver.ListFields() if field.name not in _LOCAL_FIELDS],
    }
    for part, leading in group.broadcast(job).items():
        if job[part] != leading:
            message = f"rank {group.rank} has another {part} than rank 0"
            raise Diagnostic("ranks-differ", message, help="give all ranks the same flags and the same files")
    net.device.connect(group)


def copy_weights(group: Group, net: Net) -> None:
    """From rank 0 to the others."""
    for param in net.info.params if group.size > 1 else ():
        array = group.broadcast(net.weights.data(param).read() if group.leads else None)
        if array is not None and not group.leads:
            net.weights.assign(param, array)


def copy_state(group: Group, state: SolverSnapshot) -> SolverSnapshot:
    """Rank 0's. The history goes one array at a time, since a message has a limit."""
    rest, count = group.broadcast((dataclasses.replace(state, history=[]), len(state.history)))
    arrays = state.history if group.leads else [np.empty(0)] * count
    return dataclasses.replace(rest, history=[group.broadcast(array) for array in arrays])


def exchanging(group: Group, net: Net) -> contextlib.AbstractContextManager[None]:
    """Around a step. If it raises, its remaining buckets are sent all the same, and say that it has failed."""
    return _ALONE if group.size == 1 else _exchanging(group, net)


@contextlib.contextmanager
def _exchanging(group: Group, net: Net) -> Iterator[None]:
    before = net.device.sums_started
    try:
        yield
    except BaseException as error:
        unsent = bucket_sizes(net.info)[net.device.sums_started - before :]
        try:
            net.device.finish_sums(np.ones(size, net.options.dtype) for size in unsent)
        except Exception:
            if not group.lost:
                # The device is broken, so the others wait for a sum that will never come.
                report_fatal(error)
                group.abort()
        raise


def pool_failure(group: Group, error: BaseException, iteration: int) -> tuple[bool, bool]:
    """Gives whether this rank's error is the one to report, and whether all ranks stand at the same iteration."""
    is_own = not isinstance(error, FailedElsewhere)
    # A gradient that is not finite reaches all ranks, but only the rank that it came from finds the layer.
    is_vague = isinstance(error, Diagnostic) and error.code == "non-finite-gradient" and error.span is None
    try:
        if is_own:
            group.announce_failure()
        reports = group.gather((not is_own, is_vague, group.rank, iteration))
    except Diagnostic:
        return True, True
    return min(reports)[2] == group.rank, all(report[3] == iteration for report in reports)


def capture_followers(group: Group, net: Net) -> list[dict[str, Any]]:
    """For each rank after the first: its progress, and the statistics that its own batches gave it.

    Once a rank is lost, nothing is known of any.
    """
    own = {}
    if not group.leads:
        statistics = [net.weights.data(param).read() for param in net.info.params if not param.learnable]
        own = progress.capture(net) | {"statistics": statistics}
    try:
        return group.gather(own)[1:]
    except Diagnostic:
        return [{}] * (group.size - 1)


def resume_own(group: Group, net: Net, extra: dict[str, Any], keep_seed: bool) -> None:
    """With another number of ranks, all go on from rank 0's place, which counts the records that all have taken."""
    saved = [extra["nets"][0], *extra.get("followers", [])]
    if len(saved) != group.size:
        message = f"the snapshot is of {len(saved)} rank{'s' * (len(saved) != 1)}, and this run has {group.size}"
        notes = [
            f"an iteration now takes {group.size / len(saved):g} times as many records, from where the data left off",
            "all ranks start from rank 0's statistics, and recurrent state starts from zero",
        ]
        warn(Diagnostic("other-ranks", message, notes=notes, help="change batch_size or iter_size to make up for it"))
        progress.resume(net, saved[0] | {"states": {}}, keep_seed)
        return
    if not all(saved) and (saved[0]["states"] or not all(param.learnable for param in net.info.params)):
        message = "the snapshot was written after a rank was lost, so it has only rank 0's statistics and state"
        notes = ["the other ranks start from rank 0's statistics, and their recurrent state starts from zero"]
        warn(Diagnostic("other-ranks", message, notes=notes))
    progress.resume(net, saved[group.rank] or saved[0] | {"states": {}}, keep_seed)
    if not group.leads and saved[group.rank]:
        params = [param for param in net.info.params if not param.learnable]
        for param, array in zip(params, saved[group.rank]["statistics"], strict=True):
            net.weights.assign(param, array)
