"""A snapshot's two files: their names, writing them, and checking that a state belongs to a solver."""

import glob
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from caffec import proto
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.formats.atomic import all_or_none, check_replaceable
from caffec.formats.files import FilePath
from caffec.formats.state import SolverSnapshot, write_state
from caffec.formats.stopping import partial_path
from caffec.ir.description import Param
from caffec.ir.graph import Kind
from caffec.ir.types import Array, shape_text
from caffec.log import logger
from caffec.runtime.loading import load_weights, save_weights
from caffec.runtime.net import Net
from caffec.runtime.tracing import spoilt_layer
from caffec.runtime.training.settings import Settings

_LONGEST_ENDING = "_iter_2147483647.solverstate.h5"
_FINE_TUNE = "to keep only the weights, give the .caffemodel to -weights"


def check_destination(settings: Settings) -> None:
    folder, name = os.path.split(settings.snapshot_prefix + _LONGEST_ENDING)
    try:
        with partial_path(Path(folder)) as trial:
            trial.mkdir()
            Path(trial, name).write_bytes(b"\0")
    except (OSError, ValueError) as error:
        message = f"cannot write snapshots to {quoted(settings.snapshot_prefix)}: {getattr(error, 'strerror', error)}"
        advice = f"create the folder {quoted(folder)}" if isinstance(error, FileNotFoundError) else None
        raise settings.problem("cannot-write", message, "snapshot_prefix", help=advice) from None


def check_overwrites(settings: Settings, start: int, last: int, interval: int) -> None:
    """Refuse a write-protected file among the snapshots at multiples of `interval`, after `start` and up to `last`."""
    if interval <= 0 or last // interval == start // interval:
        return
    for iteration in sorted(set(_existing(settings).values())):
        if start < iteration <= last and iteration % interval == 0:
            check_pair(settings, iteration)


def latest_state(settings: Settings) -> str:
    """The solver state with the highest iteration under the solver's prefix, in either format, or ""."""
    states = {x: number for x, number in _existing(settings).items() if x.endswith((".solverstate", ".solverstate.h5"))}
    return max(states, key=lambda path: (states[path], os.path.getmtime(path)), default="")


def _existing(settings: Settings) -> dict[str, int]:
    """The files of the solver's snapshots, with their iterations."""
    stem = f"{settings.snapshot_prefix}_iter_"
    name = re.compile(re.escape(os.path.basename(stem)) + r"([0-9]+)\.(caffemodel|solverstate)(\.h5)?")
    matches = ((path, name.fullmatch(os.path.basename(path))) for path in glob.iglob(glob.escape(stem) + "*"))
    return {path: int(match[1]) for path, match in matches if match}


def check_pair(settings: Settings, iteration: int) -> None:
    for path in _pair(settings, iteration):
        try:
            check_replaceable(path)
        except Diagnostic as problem:
            raise settings.problem(problem.code, problem.message, "snapshot_prefix", help=problem.help) from None


def _is_hdf5(settings: Settings) -> bool:
    return proto.enum_name(settings.message, "snapshot_format") == "HDF5"


def _pair(settings: Settings, iteration: int) -> tuple[str, str]:
    stem, suffix = f"{settings.snapshot_prefix}_iter_{iteration}", ".h5" if _is_hdf5(settings) else ""
    return f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"


def history_slots(settings: Settings, net: Net) -> list[tuple[Param, int]]:
    """In the order of a solver state, which lists frozen params and statistics too."""
    return [(param, slot) for slot in range(settings.solver_type.slots) for param in net.info.params]


def finite_history(settings: Settings, net: Net, iteration: int) -> list[Array]:
    """The history to save, or an error if it or the weights are spoilt."""
    used = net.weights.of_kind(Kind.HISTORY)
    history, spoilt = [], spoilt_layer(net)
    for param, slot in history_slots(settings, net):
        variable = used.get(param.history_port(slot))
        history.append(variable.read() if variable else np.zeros(param.shape, net.options.dtype))
        if spoilt is None and np.isnan(history[-1]).any():
            spoilt = param.owner
    if spoilt:
        message = f"has weights that are not finite at iteration {iteration}, so no snapshot was written"
        raise spoilt.problem("non-finite-weights", message, help="resume from an earlier one with a lower base_lr")
    return history


def write_snapshot(settings: Settings, net: Net, iteration: int, history: list[Array], extra: dict[str, Any]) -> str:
    """Gives the path of the state. Both files are written or neither, so a state that exists can be resumed."""
    extra = extra | {"weights": _checksum(net)}
    hdf5 = _is_hdf5(settings)
    kind = "HDF5" if hdf5 else "binary proto"
    model, state = _pair(settings, iteration)
    logger.info("Snapshotting to %s file %s", kind, model)
    with all_or_none():
        save_weights(net, model, hdf5, settings.message.snapshot_diff)
        write_state(state, SolverSnapshot(iteration, model, settings.rate_steps(iteration - 1), history, extra), hdf5)
    # Only now: on this line, DIGITS looks for the model.
    logger.info("Snapshotting solver state to %s file %s", kind, state)
    return state


def load_history(settings: Settings, net: Net, history: Sequence[Array]) -> bool:
    """Gives whether a frozen param has momentum left, so that updates must go on moving it."""
    existing = net.weights.of_kind(Kind.HISTORY)
    frozen_moves = False
    for (param, slot), array in zip(history_slots(settings, net), history, strict=True):
        moving = bool(array.any())
        frozen_moves |= moving and not param.lr_mult
        if moving or param.history_port(slot) in existing:
            net.weights.history(param, slot).write(array)
    return frozen_moves


def load_model(net: Net, snapshot: SolverSnapshot, state_path: FilePath) -> None:
    """Load the weights that a state names. They may have been edited on purpose, or overwritten by another run."""
    model = _find_model(state_path, snapshot.learned_net)
    load_weights(net, model, complete=True)
    if "weights" in snapshot.extra and snapshot.extra["weights"] != _checksum(net):
        message = f"{quoted(model)} has changed since {quoted(os.fspath(state_path))} was written"
        warn(Diagnostic("changed-weights", message, help="unless you edited it, resume from an earlier snapshot"))


def _checksum(net: Net) -> int:
    return sum(zlib.crc32(np.asarray(net.weights.data(param).read(), np.float32).data) for param in net.info.params)


def _find_model(state_path: FilePath, learned_net: str) -> str:
    """The file beside the state comes first: if the pair was moved, another run may have taken the old place."""
    state = Path(state_path)
    beside = state.parent / Path(learned_net).name
    renamed = state.with_name(state.name.replace(".solverstate", ".caffemodel"))
    for candidate in (beside, Path(learned_net), renamed):
        if candidate != state and os.path.isfile(candidate):
            return str(candidate)
    message = f"the solver state {quoted(str(state))} needs the weights {quoted(learned_net)}, which do not exist"
    raise Diagnostic("missing-file", message, help="put the .caffemodel beside the .solverstate")


def check_history(settings: Settings, net: Net, snapshot: SolverSnapshot, path: FilePath) -> list[Array]:
    """The history, in the shapes of the params."""
    label, wanted = f"the solver state {quoted(os.fspath(path))}", settings.solver_type
    written_by = snapshot.extra.get("type", wanted.name)
    slots = history_slots(settings, net)
    if written_by != wanted.name:
        message = f"{label} was written by the solver type {quoted(str(written_by))}, not {quoted(wanted.name)}"
        raise Diagnostic("other-solver", message, settings.span("type"), help=_FINE_TUNE)
    if len(snapshot.history) != len(slots):
        message = (
            f"{label} has {len(snapshot.history)} arrays of history; {wanted.name} keeps {len(slots)} for this net"
        )
        raise Diagnostic("other-solver", message, notes=["it is for another net or solver type"], help=_FINE_TUNE)
    for (param, slot), array in zip(slots, snapshot.history, strict=True):
        if array.size != np.prod(param.shape):
            message = f"has weights of shape {shape_text(param.shape)}, but {label} has {shape_text(array.shape)}"
            raise param.owner.problem("weights-mismatch", message, help=_FINE_TUNE)
        # Caffe does not record the type.
        if slot in wanted.squares and (array < 0).any():
            message = f"{label} was not written by {wanted.name}: it has negative numbers in place of squares"
            raise Diagnostic("other-solver", message, settings.span("type"), help=_FINE_TUNE)
    return [array.reshape(param.shape) for (param, _), array in zip(slots, snapshot.history, strict=True)]
