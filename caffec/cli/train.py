"""`caffec train`, and the training that `caffec run` shares with it."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import signal
from typing import TYPE_CHECKING

from caffec.cli import flags
from caffec.cli.actions import Flag, action
from caffec.compiler.options import Options
from caffec.diagnostics import Diagnostic, warn
from caffec.log import logger

if TYPE_CHECKING:
    from caffec.runtime.plan import Plan
    from caffec.runtime.training import Settings


@action(
    "train",
    "train or fine-tune a net",
    Flag("solver", None, "the solver prototxt", required=True),
    flags.WEIGHTS,
    flags.SNAPSHOT,
    Flag("iterations", None, "stop and snapshot at this iteration, not at max_iter", type=flags.count),
    *flags.STATE,
    *flags.RUNNING,
    *flags.SIGNALS,
)
def train(args: argparse.Namespace) -> None:
    from caffec.runtime.training import read_settings

    settings = read_settings(args.solver, args.level, args.stage)
    options = flags.run_options(args)
    if settings.asks_for_gpu and not args.gpu:
        options = _on_gpu_if_usable(settings, options)
    _solve(args, settings, options)


def train_plan(args: argparse.Namespace, plan: Plan) -> None:
    from caffec.runtime.opening import read_solver
    from caffec.runtime.planning import DEFAULT_SOLVER, default_solver
    from caffec.runtime.training import Settings

    plan.state("TRAIN")
    document = read_solver(args.solver) if args.solver else plan.solver
    if document is None:
        logger.info("No solver was given; using the default: %s", DEFAULT_SOLVER)
    settings = Settings(document or default_solver(), args.solver or args.plan, plan.net, plan.level, plan.stages)
    if args.solver:
        settings.warn_if_not_for(plan.net, plan.source)
    options = flags.run_options(args, plan.options)
    if settings.asks_for_gpu and options.backend == "cpu":
        _warn_of_cpu(settings, "the plan is for the CPU; --gpu 0 overrides that")
    _solve(args, settings, options, plan)


def _on_gpu_if_usable(settings: Settings, options: Options) -> Options:
    from caffec.backends import backends

    wanted = dataclasses.replace(options, backend="cuda", gpu=settings.message.device_id)
    try:
        backends.get(wanted.backend).open(wanted)
    except Diagnostic as problem:
        _warn_of_cpu(settings, problem.message)
        return options
    return wanted


def _warn_of_cpu(settings: Settings, reason: str) -> None:
    message = "the solver asks for a GPU, but training runs on the CPU"
    warn(Diagnostic("running-on-cpu", message, settings.span("solver_mode"), notes=[reason]))


def _solve(args: argparse.Namespace, settings: Settings, options: Options, plan: Plan | None = None) -> None:
    from caffec.runtime.loading import read_weight_files
    from caffec.runtime.training import Solver
    from caffec.runtime.training.signals import handling_signals

    if args.weights and args.snapshot:
        raise Diagnostic("usage", "give a snapshot to resume from or weights to fine-tune from, but not both")
    logger.info("Use CPU." if options.backend == "cpu" else f"Using GPUs {options.gpu}")
    # A snapshot has its own weights. None leaves the choice to the solver file.
    weights = [] if args.snapshot else read_weight_files(args.weights) or (plan and plan.weights) or None
    solver = Solver(settings, options, weights=weights, shapes=plan.input_shapes if plan else None)
    del weights
    with contextlib.closing(solver):
        if args.snapshot:
            logger.info("Resuming from %s", args.snapshot)
            solver.restore(args.snapshot)
        with handling_signals(solver.requests, args.sigint_effect, args.sighup_effect):
            logger.info("Starting Optimization")
            solver.solve(args.iterations)
    logger.info("Optimization Done.")
    if solver.requests.terminated:
        # The status that the signal would have given, so that no script takes the run for finished.
        raise SystemExit(128 + signal.SIGTERM)
