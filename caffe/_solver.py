"""`caffe.SGDSolver` and its siblings."""

import contextlib
from collections.abc import Callable, Iterator
from typing import ClassVar, cast

from caffe import _context, _parallel
from caffe._live.net import LiveNet
from caffe._live.variables import live
from caffe._net import Net
from caffec.diagnostics import quoted, warn
from caffec.formats.files import FilePath
from caffec.grammar import Document
from caffec.ir.graph import Kind
from caffec.runtime import training
from caffec.runtime.opening import read_solver


class Solver:
    """As in Caffe, the class decides the update rule whatever the file says, and the script decides the device."""

    _type: ClassVar[str | None] = None

    def __init__(self, filename: FilePath) -> None:
        self._open(read_solver(filename), filename)

    def _open(self, document: Document, filename: FilePath) -> None:
        _parallel.require_one_solver()
        _context.start_logging()
        self.param = document.message
        written = self.param.type if self.param.HasField("type") else None
        self.param.type = self._type or self.param.type
        settings = training.Settings(document, filename)
        if written not in (None, self.param.type):
            message = f"has the type {quoted(str(written))}, which {type(self).__name__} overrides"
            warn(settings.problem("ignored-field", message, "type", help="open it with caffe.get_solver"))
        seed = None if self.param.random_seed >= 0 else _context.seeds().getrandbits(31)
        self._solver = training.Solver(settings, _context.options(), seed=seed, net_type=LiveNet)
        self.net = Net._of(cast(LiveNet, self._solver.net))
        self.test_nets = [Net._of(cast(LiveNet, net)) for net in self._solver.test_nets]
        self._has_callbacks = False
        self._last_iteration = 0
        self._solver.on_start.append(self._choose_program)

    @property
    def iter(self) -> int:
        return self._solver.iter

    @property
    def lr(self) -> float:
        return self._solver.settings.rate(self.iter)

    def step(self, iters: int) -> None:
        with self._running(self.iter + iters):
            self._solver.step(iters)

    def solve(self, resume_file: FilePath | None = None) -> None:
        if resume_file is not None:
            self.restore(resume_file)
        with self._running(self.param.max_iter):
            self._solver.solve()

    def apply_update(self) -> None:
        """Update the weights from their diffs. As in Caffe's last source, this counts as an iteration."""
        with self._running():
            self._solver.apply_update()

    def snapshot(self) -> None:
        with self._running():
            self._solver.snapshot()

    def restore(self, state_file: FilePath) -> None:
        with self._running():
            self._solver.restore(state_file)

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def add_callback(self, on_start: Callable[[], None], on_gradients_ready: Callable[[], None]) -> None:
        self._has_callbacks = True
        self._solver.on_start.append(on_start)
        self._solver.on_gradients_ready.append(on_gradients_ready)

    @contextlib.contextmanager
    def _running(self, until: int = 0) -> Iterator[None]:
        self._last_iteration = until - 1
        with contextlib.ExitStack() as stack:
            for net in (self.net, *self.test_nets):
                stack.enter_context(net._ready().in_use())
            stack.callback(setattr, self.net._live, "unseen", False)
            yield

    def _choose_program(self) -> None:
        """Only the last iteration of a call leaves anything to see, unless callbacks look in between."""
        net = self.net._live
        watching = self._has_callbacks or net.forward_callbacks or net.backward_callbacks
        net.unseen = not watching and self.iter < self._last_iteration
        gradients = net.weights.of_kind(Kind.GRADIENT).values()
        wanted = net.interest_in_updates.is_keen or any(live(variable).is_lent for variable in gradients)
        self._solver.keep_updates = self.param.snapshot_diff or (wanted and not net.unseen)


class SGDSolver(Solver):
    _type = "SGD"


class NesterovSolver(SGDSolver):
    _type = "Nesterov"


class AdaGradSolver(SGDSolver):
    _type = "AdaGrad"


class RMSPropSolver(SGDSolver):
    _type = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    _type = "AdaDelta"


class AdamSolver(SGDSolver):
    _type = "Adam"


def get_solver(filename: FilePath) -> Solver:
    """A solver of the type that the file names."""
    document = read_solver(filename)
    classes = (SGDSolver, NesterovSolver, AdaGradSolver, RMSPropSolver, AdaDeltaSolver, AdamSolver)
    cls = next((each for each in classes if each._type == document.message.type), Solver)
    solver = cls.__new__(cls)
    solver._open(document, filename)
    return solver
