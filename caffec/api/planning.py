"""From a net or a solver to a plan. Nothing here opens a device or generates machine code."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from caffec import proto
from caffec.api.nets import Weights, open_net, store
from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.formats import plan as plan_format
from caffec.formats.files import FilePath
from caffec.formats.plan import Plan, check_options, checked_shapes
from caffec.formats.weights import WeightsFile
from caffec.grammar import Skipped, editing, parse_text
from caffec.grammar.upgrade import upgrade_net, upgrade_solver
from caffec.ir.net import TEST, TRAIN, NetState
from caffec.ir.options import Options
from caffec.ir.unit import Mode, Unit
from caffec.layers import layer_types
from caffec.log import logger, quiet
from caffec.proto import Document, Message
from caffec.runtime.loading import assign_weights, check_weights, read_weight_files
from caffec.runtime.net import Net
from caffec.runtime.opening import direct_state, is_solver, phase_name, read_net_or_solver, read_solver
from caffec.runtime.programs import USUALLY_FREE_AXES

if TYPE_CHECKING:
    from caffec.api.samples import Samples
    from caffec.compiler.pipeline import Observer
    from caffec.runtime.training import Settings

DEFAULT_SOLVER = 'base_lr: 0.01 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.0005 max_iter: 10000 display: 100'
_USUAL_BATCHES = (1, 2, 4, 8, 32)


def compile(
    path: FilePath,
    *,
    weights: Weights = None,
    backend: str = "cpu",
    solver: FilePath | None = None,
    phase: str | None = None,
    stages: Sequence[str] = (),
    level: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] = (),
    dtype: str = "float32",
    optimize: bool = True,
    precision: str = "exact",
    calibrate: Samples | None = None,
    deterministic: bool = False,
    target: str = "",
    observe: Observer | None = None,
) -> Plan:
    """Compile a net or a solver file, for both phases unless `phase` names one. `observe` sees each pass.

    With `outputs`, only the layers that those blobs depend on are compiled, for inference. So is a net in "int8",
    which needs inputs to `calibrate` on: by name, arrays whose first axis runs over the samples. With a `target`,
    the programs are for that machine. The plan still opens on any other, which compiles them again.
    """
    from caffec.compiler.pipeline import listing

    options = Options(backend, dtype, optimize, precision=precision, deterministic=deterministic, target=target)
    check_calibration(precision, calibrate)
    if calibrate is not None:
        if solver is not None or phase_name(phase or TEST) != TEST:
            raise Diagnostic("usage", "int8 is for inference", help="give the net alone, in phase TEST")
        options, phase = dataclasses.replace(options, scales=()), TEST
    if precision == "fp16" and solver is None:
        # It cannot train.
        phase = phase or TEST
    plan = draft_plan(
        path, options, solver=solver, phase=phase, stages=stages, level=level, shapes=shapes, outputs=outputs
    )
    plan.weights = read_weight_files(weights)
    if calibrate is not None:
        calibrate_plan(plan, calibrate)
    listings, names = [], set()
    for number, (name, state) in enumerate(plan.states.items()):
        message = (plan.solver or default_solver()).message if name == TRAIN and not state.outputs else None
        with contextlib.closing(_open_net(plan, state, message, observe)) as net:
            if number == 0 or plan.solver is None:
                check_weights(net.info, plan.weights)
            names |= {layer.name for layer in (net.graph.layers if state.outputs else plan.net.message.layer)}
            net.programs.free_axes = USUALLY_FREE_AXES
            for unit in _units(net, message):
                listings.append(listing(net.programs.find(unit)[0], unit, f"{state.phase} {unit.mode}"))
            _compile_the_rest(net, message)
            plan.compiled[name] = store(net, message)
    plan.listing = "\n".join(listings) + "\n"
    plan.options = dataclasses.replace(plan.options, target="")
    if plan.solver is None:
        plan.weights = [
            WeightsFile(file.name, [layer for layer in file.layers if layer.name in names]) for file in plan.weights
        ]
    return plan


def check_calibration(precision: str, samples: Samples | None) -> None:
    if (precision == "int8") != (samples is not None):
        advice = "give both --precision int8 and --calibrate, with a few dozen typical inputs"
        raise Diagnostic("not-calibrated", "int8 needs sample inputs, and no other precision takes them", help=advice)


def calibrate_plan(plan: Plan, samples: Samples) -> None:
    from caffec.api.calibration import calibrate
    from caffec.api.model import Model
    from caffec.api.samples import sample_batches

    def opened(options: Options) -> Net:
        with quiet():
            net = _open_net(dataclasses.replace(plan, options=options), plan.state(TEST), None, None)
            assign_weights(net, plan.weights, complete=True)
        return net

    if not plan.weights:
        raise Diagnostic("no-weights", "int8 needs the trained weights", help="add --weights MODEL.caffemodel")
    with contextlib.closing(opened(dataclasses.replace(plan.options, precision="exact"))) as exact:
        batches = sample_batches(exact, samples, Model(exact, plan).input_array)
        found = calibrate(exact, opened, batches)
    plan.options, plan.report = dataclasses.replace(plan.options, scales=found.scales), found.report()
    for line in plan.report:
        logger.info("%s", line)


def read_plan(path: FilePath) -> Plan:
    def parse(text: str, kind: str, name: str) -> Document:
        return (upgrade_net if kind == "NetParameter" else upgrade_solver)(parse_text(text, kind, name))

    return plan_format.read_plan(path, parse)


def default_solver() -> Document:
    """Read by protobuf, so that training from a plan needs no parser of ours."""
    from google.protobuf import text_format

    return Document(text_format.Parse(DEFAULT_SOLVER, proto.new("SolverParameter")))


def draft_plan(
    path: FilePath,
    options: Options,
    *,
    solver: FilePath | None = None,
    phase: str | None = None,
    stages: Sequence[str] = (),
    level: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] = (),
) -> Plan:
    """A plan whose files are read but whose net is not yet checked or lowered. It runs as well as any."""
    from caffec.runtime.training import Settings

    stages, outputs = _names(stages), _names(outputs)
    # What cannot be read is judged later if its layer may be cut away or replaced.
    skipped: Skipped | None = {} if (outputs or shapes) and solver is None else None
    document, source, settings = read_net_or_solver(path, skipped), Path(path).name, None
    if outputs and (solver is not None or is_solver(document)):
        raise Diagnostic("usage", "a net that is cut at its outputs cannot be trained", help="give the net alone")
    if is_solver(document):
        if solver is not None:
            raise Diagnostic("usage", f"{quoted(os.fspath(path))} is a solver, so no other can be given")
        settings = Settings(document, path, None, level, stages)
        document, source = settings.train_net.document, Path(settings.message.net or settings.message.train_net).name
    elif solver is not None:
        settings = Settings(read_solver(solver), solver, document, level, stages)
        settings.warn_if_not_for(document, source)

    states = {name: direct_state(document, name, level, stages) for name in (TRAIN, TEST)}
    if settings:
        states[TRAIN] = settings.train_net.state
        states[TEST] = next((net.state for net in settings.test_nets if net.document is document), states[TEST])
    states = {phase_name(phase): states[phase_name(phase)]} if phase else _with_data(document, states)
    plan = Plan(document, source, check_options(options), states, level, stages, checked_shapes(shapes or {}))
    plan.solver = _self_contained(settings) if settings else None
    check_shape_names(plan.net, plan.shapes)
    if skipped is not None and not settings:
        _cut(plan, outputs, skipped)
    return plan


def check_is_whole(plan: Plan, job: str) -> None:
    """Refuse to "train" or "test" on what is left of a net where that would give numbers without meaning."""
    for layer in plan.net.message.layer:
        layer_type = layer_types.find(layer.type)
        if layer_type and layer_type.is_input and not layer.input_param.shape and plan.shapes.keys() & layer.top:
            message = f"cannot {job} without data: only a shape stands for the layer {quoted(layer.name)}"
            raise Diagnostic("no-data", message, help="compile the net with a data layer that caffec has")
    if job == "train" and any(state.outputs for state in plan.states.values()):
        raise Diagnostic("usage", "a net that is cut at its outputs cannot be trained", help="compile it whole")


def _names(given: Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _cut(plan: Plan, outputs: tuple[str, ...], skipped: Skipped) -> None:
    from caffec.compiler.rewrites.cut import replace_data_layers

    if outputs:
        phase = plan.phase_or_only(TEST)
        plan.states = {phase: dataclasses.replace(plan.states[phase], outputs=tuple(dict.fromkeys(outputs)))}
    plan.shapes = replace_data_layers(plan.net, plan.states.values(), plan.shapes, skipped)


def _brings_data(layer: Message) -> bool:
    layer_type = layer_types.find(layer.type)
    return not layer.bottom and not (layer_type and layer_type.expand)


def _with_data(net: Document, states: dict[str, NetState]) -> dict[str, NetState]:
    """A file whose data layers are all for one phase is a net of that phase alone."""
    from caffec.compiler.net.filter_layers import filter_layers

    if not net.message.layer:
        raise Diagnostic("empty-net", "the net has no layers", net.origin.span, help="is this the right file?")
    fed = {
        name: state
        for name, state in states.items()
        if any(_brings_data(layer.message) for layer in filter_layers(net, state).layers)
    }
    if len(fed) == 1:
        logger.info("The net has data in phase %s only", *fed)
    return fed or states


def _self_contained(settings: Settings) -> Document:
    """The solver with its test nets inline."""
    solver = editing.copy(settings.document)
    inline = len(solver.message.test_net_param)
    for net in settings.test_nets[inline : inline + len(solver.message.test_net)]:
        editing.put(solver, "test_net_param", net.document.message, net.document.origin)
    editing.remove(solver, "test_net")
    return solver


def check_shape_names(net: Document, names: Iterable[str]) -> None:
    known = [top for layer in net.message.layer if _brings_data(layer) for top in layer.top]
    for name in names:
        if name not in known:
            advice = suggest(name, known) or "its inputs are " + ", ".join(map(quoted, dict.fromkeys(known)))
            raise Diagnostic("unknown-blob", f"the net has no input {quoted(name)} to give a shape to", help=advice)


def _open_net(plan: Plan, state: NetState, solver: Message | None, observe: Observer | None) -> Net:
    try:
        return open_net(
            plan.net, state, plan.options, solver=solver, shapes=plan.shapes, seed=0, observe_passes=observe
        )
    except Diagnostic as problem:
        if problem.code in ("missing-database", "missing-file"):
            note = "to compile without the data, give its shape, as in --shape data=64,3,224,224"
            problem.notes = (*problem.notes, note)
        raise


def _compile_the_rest(net: Net, solver: Message | None) -> None:
    """What a run may need besides the `_units`. It is not shown."""
    from caffec.compiler.pipeline import Compiler, ignore_passes

    net.programs.compiler = dataclasses.replace(cast(Compiler, net.programs.compiler), observe=ignore_passes)
    if solver is not None:
        # Training ends with a forward pass, to display the last loss.
        for unit in net.declared_units(Mode.FORWARD) if solver.display else ():
            net.programs.find(unit)
        return
    # Another batch size may call for other algorithms, and no host layer is then called from within a program.
    net.call_hosts_apart()
    for unit in net.declared_units(Mode.FORWARD):
        declared = next((shape[0] for shape in unit.shapes if shape), 1)
        for batch in (declared, *_USUAL_BATCHES):
            inputs = tuple((name, (batch, *x[1:]) if x[:1] == (declared,) else x) for name, x in unit.inputs)
            # A net need not take any other batch.
            with contextlib.suppress(Diagnostic):
                net.programs.find(unit._replace(inputs=inputs))


def _units(net: Net, solver: Message | None) -> Iterable[Unit]:
    """Those of a training step, or without a solver those of inference."""
    if solver is None:
        return net.declared_units(Mode.FORWARD)
    if net.can_fuse and solver.iter_size == 1 and not solver.snapshot_diff:
        return net.declared_units(Mode.STEP)
    return [*net.declared_units(Mode.GRADIENTS), Unit(Mode.UPDATE)]
