"""`caffec test`, `time` and `device_query`."""

from __future__ import annotations

import argparse
import contextlib
import os
from typing import TYPE_CHECKING

from caffec.cli import flags
from caffec.cli.actions import Flag, action
from caffec.diagnostics import Diagnostic
from caffec.ir.options import Options
from caffec.log import logger

if TYPE_CHECKING:
    from caffec.formats.plan import Plan

ITERATIONS = 50

_COMMON = (
    Flag("model", None, "the net's prototxt", required=True),
    flags.WEIGHTS,
    Flag("iterations", ITERATIONS, "the number of batches", type=flags.count),
    flags.PHASE,
    *flags.STATE,
    *flags.RUNNING,
)


def _draft(args: argparse.Namespace, phase: str) -> Plan:
    from caffec.api.planning import draft_plan

    return draft_plan(args.model, Options(), phase=args.phase or phase, stages=args.stage, level=args.level)


def chosen_phase(args: argparse.Namespace, plan: Plan, preferred: str) -> str:
    from caffec.runtime.opening import phase_name

    return phase_name(args.phase) if args.phase else plan.phase_or_only(preferred)


@action(
    "test",
    "score a trained net on its test data, or rank a folder of snapshots",
    *flags.with_caffes_others(*_COMMON, flags.RANK_BY),
)
def score_model(args: argparse.Namespace) -> None:
    score_plan(args, _draft(args, "TEST"))


def score_plan(args: argparse.Namespace, plan: Plan) -> None:
    from caffec.api.nets import input_shapes, open_trained
    from caffec.api.planning import check_is_whole
    from caffec.runtime.opening import phase_name
    from caffec.runtime.report import log_setup
    from caffec.runtime.scoring import score

    check_is_whole(plan, "test")
    if not (args.weights or plan.weights):
        raise Diagnostic("usage", "there are no weights to score", help="give --weights")
    if os.path.isdir(args.weights):
        _rank_snapshots(args, plan)
        return
    if args.rank_by:
        raise Diagnostic("usage", "--rank_by needs a folder of snapshots", help="give it to --weights")
    options = flags.run_options(args, plan.options)
    net = open_trained(plan, phase_name(args.phase or "TEST"), options, args.weights, input_shapes(plan))
    with contextlib.closing(net):
        log_setup(net)
        score(net, args.iterations or ITERATIONS)


def _rank_snapshots(args: argparse.Namespace, plan: Plan) -> None:
    from caffec.api.nets import input_shapes, open_plan
    from caffec.runtime.opening import phase_name
    from caffec.runtime.ranking import choose_criterion, find_snapshots, ranking_table, score_snapshots

    paths, options = find_snapshots(args.weights), flags.run_options(args, plan.options)
    with contextlib.closing(open_plan(plan, phase_name(args.phase or "TEST"), options, input_shapes(plan))) as net:
        criterion = choose_criterion(net, args.rank_by)
        net.device  # noqa: B018 (a missing GPU is no fault of a snapshot's)
        print(ranking_table(score_snapshots(net, paths, args.iterations or ITERATIONS), criterion))


@action(
    "time",
    "time a net's forward and backward passes, layer by layer",
    *flags.with_caffes_others(*_COMMON, flags.KERNELS),
)
def time_model(args: argparse.Namespace) -> None:
    time_plan(args, _draft(args, "TRAIN"))


def time_plan(args: argparse.Namespace, plan: Plan) -> None:
    import numpy as np

    from caffec.api.nets import open_plan
    from caffec.runtime.loading import assign_weights, read_weight_files
    from caffec.runtime.report import log_setup
    from caffec.runtime.timing import kernel_table, time_net

    net = open_plan(plan, chosen_phase(args, plan, "TRAIN"), flags.run_options(args, plan.options))
    with contextlib.closing(net):
        log_setup(net)
        assign_weights(net, read_weight_files(args.weights) or plan.weights)
        # Zeros stand in for the data of a layer whose shape was given.
        feed = {
            top: np.zeros(shape, net.options.dtype)
            for layer, shapes in zip(net.graph.layers, net.info.top_shapes, strict=True)
            if not layer.bottoms and set(layer.tops) & set(plan.shapes)
            for top, shape in zip(layer.tops, shapes, strict=True)
        }
        timings = time_net(net, args.iterations or ITERATIONS, feed)
    if args.kernels:
        print(kernel_table(timings))


@action("device_query", "describe the GPUs named, or else the CPU", *flags.with_caffes_others(flags.GPU))
def device_query(args: argparse.Namespace) -> None:
    from caffec.backends import backends

    logger.info("Querying %s", f"GPUs {args.gpu}" if args.gpu else "the CPU")
    for options in [Options("cuda", gpu=number) for number in flags.gpu_ids(args.gpu)] or [Options()]:
        for name, value in backends.get(options.backend).open(options).describe().items():
            logger.info("%-30s %s", f"{name}:", value)
