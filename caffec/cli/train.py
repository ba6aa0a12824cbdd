"""`caffec train`, and the training that `caffec run` shares with it."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from caffec import proto
from caffec.cli import flags
from caffec.cli.actions import Flag, action
from caffec.diagnostics import Diagnostic, warn
from caffec.ir.options import Options
from caffec.log import logger

if TYPE_CHECKING:
    from caffec.formats.plan import Plan
    from caffec.runtime.ranks.group import Group
    from caffec.runtime.training import Settings

_LATEST = "latest"


@action(
    "train",
    "train or fine-tune a net",
    *flags.with_caffes_others(
        Flag("solver", None, "the solver prototxt", required=True),
        flags.WEIGHTS,
        flags.SNAPSHOT,
        Flag("iterations", None, "stop and snapshot at this iteration, not at max_iter", type=flags.count),
        *flags.STATE,
        *flags.RUNNING,
        *flags.SIGNALS,
        flags.RANK_TIMEOUT,
    ),
)
def train(args: argparse.Namespace) -> None:
    _on_every_rank(args, _train_solver)


def train_plan(args: argparse.Namespace) -> None:
    _on_every_rank(args, _train_plan)


def _on_every_rank(args: argparse.Namespace, job: Callable[[argparse.Namespace, Group], bool]) -> None:
    """The ranks are the launcher's, or else one for each GPU. `job` tells whether SIGTERM ended it."""
    from caffec.runtime.ranks.group import taking_part
    from caffec.runtime.ranks.mpi import launched_group

    group = launched_group()
    with contextlib.ExitStack() as stack:
        if group.size == 1 and (count := len(flags.gpu_ids(args.gpu))) > 1:
            from caffec.runtime.ranks.local import started

            group = stack.enter_context(started(count, functools.partial(job, args)))
        with taking_part(group):
            group.watch(args.rank_timeout)
            terminated = job(args, group)
    if terminated:
        # The status that the signal would have given, so that no script takes the run for finished.
        raise SystemExit(128 + signal.SIGTERM)


def _train_solver(args: argparse.Namespace, group: Group) -> bool:
    from caffec.runtime.training import read_settings

    settings = read_settings(args.solver, args.level, args.stage)
    options = _rank_options(args, Options(), group)
    if settings.asks_for_gpu and not args.gpu:
        options = _on_gpu_if_usable(settings, options, group)
    return _solve(args, settings, options, group)


def _train_plan(args: argparse.Namespace, group: Group) -> bool:
    from caffec.api.planning import DEFAULT_SOLVER, check_is_whole, default_solver, read_plan
    from caffec.runtime.opening import read_solver
    from caffec.runtime.training import Settings

    plan = read_plan(args.plan)
    check_is_whole(plan, "train")
    plan.state("TRAIN")
    document = read_solver(args.solver) if args.solver else plan.solver
    if document is None:
        logger.info("No solver was given; using the default: %s", DEFAULT_SOLVER)
    settings = Settings(document or default_solver(), args.solver or args.plan, plan.net, plan.level, plan.stages)
    if args.solver:
        settings.warn_if_not_for(plan.net, plan.source)
    options = _rank_options(args, plan.options, group)
    if settings.asks_for_gpu and options.backend == "cpu":
        _warn_of_cpu(settings, "the plan is for the CPU; --gpu 0 overrides that")
    return _solve(args, settings, options, group, plan)


def _rank_options(args: argparse.Namespace, base: Options, group: Group) -> Options:
    from caffec.runtime.ranks.placement import gpu_for, threads_for

    if group.size == 1:
        return flags.run_options(args, base)
    share = threads_for(group)
    options = dataclasses.replace(flags.code_options(args, base), threads=args.threads or share)
    if not group.any([bool(args.gpu) or base.backend == "cuda"])[0]:
        return options
    return dataclasses.replace(options, backend="cuda", gpu=gpu_for(group, flags.gpu_ids(args.gpu or "all")))


def _on_gpu_if_usable(settings: Settings, options: Options, group: Group) -> Options:
    """All ranks take a GPU, or none does."""
    from caffec.backends import backends
    from caffec.runtime.ranks.placement import gpu_for

    listed = proto.values_of(settings.message, "device_id")
    wanted = dataclasses.replace(options, backend="cuda", gpu=listed[0])
    choices: list[int] = []
    reason = ""
    try:
        if group.size == 1:
            backends.get(wanted.backend).open(wanted)
        choices = listed if group.size == 1 or listed[1:] else flags.gpu_ids("all")
    except Diagnostic as problem:
        reason = problem.message
    try:
        return dataclasses.replace(wanted, gpu=gpu_for(group, choices))
    except Diagnostic as problem:
        _warn_of_cpu(settings, reason or problem.message)
        return options


def _warn_of_cpu(settings: Settings, reason: str) -> None:
    message = "the solver asks for a GPU, but training runs on the CPU"
    warn(Diagnostic("running-on-cpu", message, settings.span("solver_mode"), notes=[reason]))


def _find_state(word: str, settings: Settings) -> str:
    from caffec.runtime.training.snapshots import latest_state

    if word != _LATEST:
        # Caffe's own train_full.sh leaves the suffix out.
        return f"{word}.h5" if word and not os.path.lexists(word) and os.path.isfile(f"{word}.h5") else word
    if not (path := latest_state(settings)):
        logger.info("There is no snapshot with the prefix %s yet, so training starts afresh", settings.snapshot_prefix)
    return path


def _solve(
    args: argparse.Namespace, settings: Settings, options: Options, group: Group, plan: Plan | None = None
) -> bool:
    from caffec.api.nets import open_solver
    from caffec.runtime.loading import read_weight_files
    from caffec.runtime.training.signals import handling_signals

    if args.weights and args.snapshot not in ("", _LATEST):
        raise Diagnostic("usage", "give a snapshot to resume from or weights to fine-tune from, but not both")
    gpus = ", ".join(map(str, group.gather(options.gpu)))
    logger.info("Use CPU." if options.backend == "cpu" else f"Using GPUs {gpus}")
    if group.size > 1:
        logger.info("Training on %d ranks; an iteration takes a batch on each", group.size)
    snapshot, until = group.broadcast((_find_state(args.snapshot, settings) if group.leads else "", args.iterations))
    # A snapshot has its own weights. None leaves the choice to the solver file.
    weights = [] if snapshot or not group.leads else read_weight_files(args.weights) or (plan and plan.weights) or None
    solver = open_solver(settings, options, plan, weights=weights, group=group)
    del weights
    with contextlib.closing(solver):
        if snapshot:
            logger.info("Resuming from %s", snapshot)
            solver.restore(snapshot)
        with handling_signals(solver.requests, args.sigint_effect, args.sighup_effect, alone=group.size == 1):
            logger.info("Starting Optimization")
            solver.solve(until)
            # The other ranks must go on catching signals until rank 0 has finished its tests.
            group.meet()
    logger.info("Optimization Done.")
    return solver.requests.pooled(group).terminated
