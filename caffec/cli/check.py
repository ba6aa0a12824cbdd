"""`caffec check`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import zipfile
from typing import TYPE_CHECKING

from caffec.cli import flags
from caffec.cli.actions import Argument, Flag, action
from caffec.cli.compile import SHAPE
from caffec.cli.run import read_inputs
from caffec.diagnostics import Diagnostic, printable, quoted
from caffec.ir.net import TEST
from caffec.ir.options import Options
from caffec.log import logger

if TYPE_CHECKING:
    from caffec.export.checking import Checker, Finding
    from caffec.formats.plan import Plan
    from caffec.runtime.net import Net

_WHOLE_NET = "(whole net)"


@action(
    "check",
    "compare each layer, and the whole net, with the float64 reference",
    Argument("net", "a net's prototxt, or a plan"),
    flags.WEIGHTS,
    Flag("backend", "", "cpu or cuda; if not given, the plan's, or else cpu"),
    Flag("phase", "", "TEST, or TRAIN to compare gradients too"),
    Flag(
        "input", None, "a .npy for one input, or a .npz by name; others are random", repeat=True, metavar="[NAME=]FILE"
    ),
    Flag("seed", 1, "of the random inputs and weights", type=flags.count),
    *flags.STATE,
    SHAPE,
    flags.OUTPUTS,
    *flags.RUNNING,
)
def check(args: argparse.Namespace) -> None:
    from caffec.api.model import Model
    from caffec.api.nets import open_plan
    from caffec.export.checking import Checker, draw_weights
    from caffec.runtime.loading import assign_weights, read_weight_files
    from caffec.runtime.opening import phase_name

    plan = _read_plan(args)
    options = flags.run_options(args, dataclasses.replace(plan.options, backend=args.backend or plan.options.backend))
    if args.backend not in ("", options.backend):
        raise Diagnostic("usage", f"--gpu does not go with --backend {args.backend}")
    phase = phase_name(args.phase or (TEST if TEST in plan.states else next(iter(plan.states))))
    with contextlib.closing(open_plan(plan, phase, options, {**plan.shapes, **dict(args.shape)})) as net:
        if files := read_weight_files(args.weights) or plan.weights:
            assign_weights(net, files, complete=True)
        elif net.info.params:
            logger.info("No weights were given, so they are random")
            draw_weights(net, args.seed)
        model = Model(net, plan)
        given = read_inputs(args.input, list(model.inputs))
        inputs = {name: model.input_array(name, array) for name, array in given.items()}
        _report(net, Checker(net, plan.net, inputs, args.seed))


def _read_plan(args: argparse.Namespace) -> Plan:
    from caffec.api.planning import check_shape_names, draft_plan, read_plan

    if not (args.net.endswith(".plan") or zipfile.is_zipfile(args.net)):
        shapes, phase = dict(args.shape), args.phase or None
        return draft_plan(
            args.net, Options(), phase=phase, stages=args.stage, level=args.level, shapes=shapes, outputs=args.outputs
        )
    if args.stage or args.level is not None or args.outputs:
        raise Diagnostic("usage", "a plan has its stages, level and outputs already", help="check the prototxt instead")
    plan = read_plan(args.net)
    check_shape_names(plan.net, dict(args.shape))
    return plan


def _report(net: Net, checker: Checker) -> None:
    """Each row is printed as soon as it is known, since the reference is slow."""
    layers = net.graph.layers
    name_width = max(len(printable(name)) for name in [_WHOLE_NET, *(x.name for x in layers if x in x.peers)])
    type_width = max(len(printable(name)) for name in ["type", *(x.type for x in layers)])

    def row(name: str, kind: str, size: str, bound: str, remark: str) -> None:
        print(
            f"{printable(name):{name_width}}  {printable(kind):{type_width}}  {size:>7}  {bound:>7}  {remark}",
            flush=True,
        )

    def show(name: str, kind: str, finding: Finding, what: str) -> None:
        numbers = [f"{number:.1e}" for number in finding.error] if finding.error else ["-", "-"]
        row(name, kind, numbers[0], numbers[1], f"{what}: OUT OF BOUNDS" if finding.failed else what)

    row("layer", "type", "error", "bound", "result")
    failures = []
    for finding in checker.layers():
        show(finding.layer.name, finding.layer.type, finding, finding.what)
        failures += [(finding, "")] if finding.failed else []
    for finding in checker.whole_net():
        show(_WHOLE_NET, "", finding, f"{finding.what} of layer {quoted(finding.layer.name)}")
        failures += [(finding, " in the whole net, though not alone")] if finding.failed else []
    options = net.options
    setting = (
        f"phase {net.graph.state.phase} on {options.backend}, in {options.dtype} with precision {options.precision}"
    )
    for (layer, what, error), where in failures[:1]:
        sizes = f"has an error of {error.size:.1e}, where {error.bound:.1e} is allowed" if error else ""
        problem = layer.problem("out-of-bounds", f"is the first out of bounds{where}: its {what} {sizes}")
        problem.notes = (setting,)
        raise problem
    print(f"All within bounds: {setting}")
