"""A solver file, checked, with the nets that it names."""

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from caffec import proto
from caffec.diagnostics import Diagnostic, Origin, Span, quoted, suggest, warn
from caffec.formats.files import FilePath
from caffec.grammar.editing import blocks, present
from caffec.ir.net import TEST, TRAIN, NetState
from caffec.proto import Document, Message
from caffec.registry import Registry
from caffec.runtime.average_precision import AP_VERSIONS
from caffec.runtime.opening import read_net, read_solver
from caffec.solvers import rate_policies, solver_types
from caffec.solvers.policies import RatePolicy

# Test nets are copied from the first two.
_SHARED_NET_FIELDS = ("net", "net_param")
T = TypeVar("T")

_TRAIN_NET_FIELDS = (*_SHARED_NET_FIELDS, "train_net", "train_net_param")
_DEVICE_FIELDS = ("solver_mode", "device_id", "device_id__list")
# They are read only when the solver opens.
_FIXED_FIELDS = (
    *_TRAIN_NET_FIELDS,
    *_DEVICE_FIELDS,
    *("test_net", "test_net_param", "train_state", "test_state"),
    *("type", "solver_type", "random_seed", "weights", "layer_wise_reduce"),
)
_MINIMUMS = {"iter_size": 1, "average_loss": 1, "max_iter": 0, "display": 0, "snapshot": 0, "test_interval": 0}
_FINITE = ("base_lr", "gamma", "power", "momentum", "weight_decay", "delta", "warmup_start_lr", "rampup_lr", "min_lr")
_FRACTIONS = {"RMSProp": ("rms_decay",), "Adam": ("momentum", "momentum2")}


@dataclass(frozen=True)
class NetChoice:
    document: Document
    state: NetState
    # Where it comes from, in the words of Caffe's log.
    source: str


class Settings:
    """`document` is an upgraded solver, and `path` its file, after which unnamed snapshots are named.

    `net` stands in for the train net that the solver names. `level` and `stages` apply to the train net.
    """

    policy: RatePolicy

    def __init__(
        self,
        document: Document,
        path: FilePath,
        net: Document | None = None,
        level: int | None = None,
        stages: Sequence[str] = (),
    ) -> None:
        self.document = document
        self.message: Message = document.message
        self.path = Path(path)
        self.solver_type = self._look_up(solver_types, "type")
        self._check_fields()
        self._net_field = self._find_net_field(required=net is None)
        source = f"{self._net_field} file: {getattr(self.message, self._net_field)}"
        if net is not None:
            source = "the plan"
        elif self._net_field.endswith("_param"):
            source = self._net_field
        net = net or self.named_net()
        state = _merged_state(TRAIN, net.message.state, self.message.train_state)
        state = NetState(state.phase, state.level if level is None else level, (*state.stages, *stages))
        self.train_net = NetChoice(net, state, source)
        self.test_nets = self._choose_test_nets()

    def check_changeable(self, name: str) -> None:
        if name in _FIXED_FIELDS:
            advice = "choose the device with set_mode_gpu and set_device" if name in _DEVICE_FIELDS else None
            message = f"the solver's `{name}` cannot change once it is open"
            raise Diagnostic("fixed-field", message, help=advice or "write it in a solver file, and open that")

    def change_to(self, message: Message) -> None:
        """Take all of its fields, or else raise and change nothing."""
        changed = [x for x in message.DESCRIPTOR.fields_by_name if getattr(message, x) != getattr(self.message, x)]
        for name in changed:
            self.check_changeable(name)
        if len(message.test_iter) != len(self.message.test_iter):
            raise Diagnostic("fixed-field", "the solver's number of test nets cannot change once it is open")
        # The file no longer shows these values.
        fields = {name: found for name, found in self.document.origin.fields.items() if name not in changed}
        trial = copy.copy(self)
        trial.document, trial.message = Document(message, Origin(None, fields)), message
        trial._check_fields()
        self.message.CopyFrom(message)
        self.policy, self.document.origin = trial.policy, trial.document.origin

    def span(self, *path: str | int) -> Span | None:
        return self.document.origin.at(*path).span

    def problem(self, code: str, message: str, *path: str | int, help: str | None = None) -> Diagnostic:
        return Diagnostic(code, f"the solver {message}", self.span(*path), help=help)

    def rate(self, iteration: int) -> float:
        try:
            return float(self.policy.rate(self.message, iteration))
        except (ArithmeticError, ValueError):
            message = f"has no finite learning rate at iteration {iteration}"
            raise self.problem("bad-rate", message, "lr_policy", help="check gamma and power") from None

    def rate_steps(self, iteration: int) -> int:
        """How often the rate has dropped, up to and including an iteration."""
        return self.policy.steps(self.message, iteration) if self.policy.steps and iteration >= 0 else 0

    @property
    def snapshot_prefix(self) -> str:
        prefix = str(self.message.snapshot_prefix)
        if os.path.isdir(prefix):
            return os.path.join(prefix, self.path.stem)
        return prefix or str(self.path.with_suffix(""))

    @property
    def asks_for_gpu(self) -> bool:
        """The schema's default is GPU, but Caffe goes by it only if it is written out."""
        return bool(self.message.HasField("solver_mode")) and proto.enum_name(self.message, "solver_mode") == "GPU"

    def named_net(self) -> Document:
        """The train net that the file itself names."""
        if self._net_field.endswith("_param"):
            return blocks(self.document, self._net_field)[0]
        return self._read_net(getattr(self.message, self._net_field), self._net_field)

    def warn_if_not_for(self, net: Document, file_name: str) -> None:
        """Warn if the solver names a net that is not this one, which came from a file of that name."""
        if not self.message.HasField(self._net_field):
            return
        try:
            same = self.named_net().message == net.message
        except Diagnostic:
            same = Path(getattr(self.message, self._net_field)).name == file_name
        if not same:
            message = "names a net that differs from the plan's, which is the one trained"
            warn(self.problem("other-net", message, self._net_field, help="to train that net, compile it"))

    def _look_up(self, registry: Registry[T], field: str) -> T:
        """The span is asked for only on failure, since a plan has to parse its text to find one."""
        name = getattr(self.message, field)
        return registry.find(name) or registry.get(name, self.span(field))

    def _read_net(self, path: str, *field: str | int) -> Document:
        try:
            return read_net(path)
        except Diagnostic as problem:
            problem.span = problem.span or self.span(*field)
            raise

    def _find_net_field(self, required: bool) -> str:
        given = [name for name in _TRAIN_NET_FIELDS if self.message.HasField(name)]
        if len(given) > 1:
            message = f"names its train net twice, in `{given[0]}` and in `{given[1]}`"
            raise self.problem("conflicting-fields", message, given[1], help="keep one of them")
        if not given and required:
            raise self.problem("missing-field", "names no net", help='add net: "train_test.prototxt"')
        return given[0] if given else "net"

    def _choose_test_nets(self) -> list[NetChoice]:
        solver = self.message
        nets = [(net, "test_net_param") for net in blocks(self.document, "test_net_param")]
        for index, path in enumerate(solver.test_net):
            nets.append((self._read_net(path, "test_net", index), f"test_net file: {path}"))
        copies = len(solver.test_iter) - len(nets)
        if copies < 0 or (copies and self._net_field not in _SHARED_NET_FIELDS):
            message = f"has {len(solver.test_iter)} of `test_iter` for {len(nets)} test nets"
            raise self.problem("bad-test-nets", message, "test_iter", help="give one for each test net")
        nets += [(self.train_net.document, self.train_net.source)] * copies
        if solver.test_state and len(solver.test_state) != len(nets):
            message = f"has {len(solver.test_state)} of `test_state` for {len(nets)} test nets"
            raise self.problem("bad-test-nets", message, "test_state", help="give none, or one for each `test_iter`")
        if bool(nets) != bool(solver.test_interval):
            given, missing = ("test_iter", "test_interval") if nets else ("test_interval", "test_iter")
            warn(self.problem("no-tests", f"has `{given}` but no `{missing}`, so it tests nothing", given))
        return [
            NetChoice(net, _merged_state(TEST, net.message.state, *solver.test_state[index : index + 1]), source)
            for index, (net, source) in enumerate(nets)
        ]

    def _require(self, holds: bool, name: str, what: str, index: int = 0) -> None:
        if not holds:
            raise self.problem("bad-value", f"needs `{name}` to be {what}", name, index, help=f"set {name} so")

    def _check_fields(self) -> None:
        if not self.message.lr_policy:
            raise self.problem("missing-field", "sets no `lr_policy`", "lr_policy", help='add lr_policy: "fixed"')
        self.policy = self._look_up(rate_policies, "lr_policy")
        self._check_numbers()
        self._check_rule()
        self._check_policy()
        self._check_evaluation()

    def _check_numbers(self) -> None:
        for name, minimum in _MINIMUMS.items():
            self._require(getattr(self.message, name) >= minimum, name, f"{minimum} or more")
        for index, batches in enumerate(self.message.test_iter):
            self._require(batches >= 0, "test_iter", "0 or more", index)
        for name in _FINITE:
            self._require(math.isfinite(getattr(self.message, name)), name, "a finite number")

    def _check_rule(self) -> None:
        solver = self.message
        if not self.solver_type.takes_momentum:
            self._require(not solver.momentum, "momentum", f"0 for {solver.type}")
        for name in _FRACTIONS.get(solver.type, ()):
            self._require(0 <= getattr(solver, name) < 1, name, f"at least 0 and below 1 for {solver.type}")
        if solver.regularization_type not in ("L1", "L2"):
            message = f"has the unknown regularization {quoted(solver.regularization_type)}"
            advice = suggest(solver.regularization_type, ("L1", "L2")) or 'use "L1" or "L2"'
            raise self.problem("bad-value", message, "regularization_type", help=advice)

    def _check_evaluation(self) -> None:
        kinds = ("classification", "detection")
        self._require(self.message.eval_type in kinds, "eval_type", " or ".join(map(quoted, kinds)))
        self._require(self.message.ap_version in AP_VERSIONS, "ap_version", " or ".join(map(quoted, AP_VERSIONS)))

    def _check_policy(self) -> None:
        solver, given = self.message, present(self.document)
        for name in self.policy.positive:
            if getattr(solver, name) <= 0:
                message = f"needs `{name}` above 0 for the policy {quoted(solver.lr_policy)}"
                raise self.problem("bad-value", message, name if name in given else "lr_policy", help=f"set {name}")
        # A negative gamma is how the sigmoid policy falls.
        if "gamma" in self.policy.reads and solver.lr_policy != "sigmoid":
            self._require(solver.gamma >= 0, "gamma", "0 or more")
        if "stagelr" in self.policy.reads:
            stages = len(solver.stageiter)
            self._require(len(solver.stagelr) == stages > 0, "stagelr", "given once for each `stageiter`")
        if "base_lr" not in given and not self.policy.absolute:
            warn(self.problem("missing-field", "sets no `base_lr`, so it learns nothing", help="add base_lr: 0.01"))
        for name in self.policy.reads:
            if name not in given:
                message = f"sets no `{name}`, which the policy {quoted(solver.lr_policy)} reads"
                warn(self.problem("missing-field", message, "lr_policy", help=f"set {name}"))


def read_settings(path: FilePath, level: int | None = None, stages: Sequence[str] = ()) -> Settings:
    return Settings(read_solver(path), path, None, level, stages)


def _merged_state(phase: str, *states: Message) -> NetState:
    """Later states win, and stages add up."""
    merged = proto.new("NetState", phase=phase)
    for state in states:
        merged.MergeFrom(state)
    return NetState(proto.enum_name(merged, "phase"), merged.level, tuple(merged.stage))
