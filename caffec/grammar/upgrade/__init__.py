"""Brings nets and solvers written for any release of Caffe to today's format."""

from __future__ import annotations

from caffec.diagnostics import Diagnostic, Origin, warn
from caffec.grammar import editing as edit
from caffec.grammar.upgrade.intel import move_batch_norm_fillers
from caffec.grammar.upgrade.v0 import upgrade_v0_layers
from caffec.grammar.upgrade.v1 import upgrade_v1_layers
from caffec.proto import Document, enum_name

_SOLVER_TYPES = {name.upper(): name for name in ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")}
_INLINE_NETS = ("net_param", "train_net_param", "test_net_param")
_LEGACY_AXES = 4


def upgrade_net(document: Document) -> Document:
    """A copy of a NetParameter in today's format. Its origins still point at the text as written."""
    net = edit.copy(document)
    _upgrade_net_in_place(net)
    return net


def upgrade_solver(document: Document) -> Document:
    """A copy of a SolverParameter in today's format, inline nets included."""
    solver = edit.copy(document)
    _name_solver_type(solver)
    for name in _INLINE_NETS:
        for net in edit.blocks(solver, name):
            _upgrade_net_in_place(net)
    return solver


def _upgrade_net_in_place(net: Document) -> None:
    upgrade_v0_layers(net)
    upgrade_v1_layers(net)
    _make_input_layer(net)
    _freeze_batch_norm_statistics(net)
    move_batch_norm_fillers(net)


def _make_input_layer(net: Document) -> None:
    if not net.message.input:
        return
    # Caffe drops inputs that have no shape: old caffemodels list them so.
    if net.message.input_shape or net.message.input_dim:
        span = net.origin.at("input").span
        layer = Document(net.message.layer.add(), Origin(span))
        edit.put(layer, "name", "input", Origin(span))
        edit.put(layer, "type", "Input", Origin(span))
        edit.carry(net, "input", layer, "top")
        _move_input_shapes(net, edit.open_block(layer, "input_param", span))
        net.message.layer.insert(0, net.message.layer.pop())
        net.origin.fields.setdefault("layer", []).insert(0, layer.origin)
    edit.remove(net, "input", "input_shape", "input_dim")


def _move_input_shapes(net: Document, settings: Document) -> None:
    name, each = ("input_shape", 1) if net.message.input_shape else ("input_dim", _LEGACY_AXES)
    given = edit.occurrences(net, name)
    needed = each * len(net.message.input)
    if len(given) != needed:
        problem = Diagnostic(
            "bad-input-shape",
            f"the net has {len(given)} of `{name}`, but its {len(net.message.input)} of `input` take {needed}"
            + ("; the rest are ignored" if len(given) > needed else ""),
            given[min(needed, len(given) - 1)][1].span,
            help="give each input four `input_dim`, or one `input_shape { dim: ... }` of any length",
        )
        if len(given) < needed:
            raise problem
        warn(problem)
    for start in range(0, needed, each):
        if name == "input_shape":
            edit.put(settings, "shape", *given[start])
            continue
        shape = edit.open_block(settings, "shape", given[start][1].span)
        for size, origin in given[start : start + each]:
            edit.put(shape, "dim", size, origin)


def _freeze_batch_norm_statistics(net: Document) -> None:
    """Old nets list a `param` for each of the three statistics, which no solver may update."""
    for layer in net.message.layer:
        if layer.type == "BatchNorm" and len(layer.param) == 3:
            for spec in layer.param:
                spec.lr_mult = spec.decay_mult = 0


def _name_solver_type(solver: Document) -> None:
    if not solver.message.HasField("solver_type"):
        return
    origin = solver.origin.at("solver_type")
    if solver.message.HasField("type"):
        raise Diagnostic(
            "two-solver-types",
            "the solver sets both `type` and its old form, `solver_type`",
            origin.span,
            help="decide which solver is meant, and name it in `type` alone",
        )
    edit.put(solver, "type", _SOLVER_TYPES[enum_name(solver.message, "solver_type")], origin)
    edit.remove(solver, "solver_type")
