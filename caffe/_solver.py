"""`caffe.SGDSolver` and its siblings."""

import functools
import weakref
from collections.abc import Callable
from typing import ClassVar

from caffe import _context, _parallel
from caffe._live.net import LiveNet
from caffe._live.params import notice_edits
from caffe._net import Net
from caffe._solver_param import SolverParam
from caffec.api.nets import open_solver
from caffec.diagnostics import quoted, warn
from caffec.formats.files import FilePath
from caffec.proto import Document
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
        written = document.message.type if document.message.HasField("type") else None
        document.message.type = self._type or document.message.type
        settings = training.Settings(document, filename)
        self._param = SolverParam(settings)
        if written not in (None, self.param.type):
            message = f"has the type {quoted(str(written))}, which {type(self).__name__} overrides"
            warn(settings.problem("ignored-field", message, "type", help="open it with caffe.get_solver"))
        seed = None if self.param.random_seed >= 0 else _context.seeds().getrandbits(31)
        solver = self._solver = open_solver(settings, _context.options(), seed=seed)
        nets = {net: LiveNet(net) for net in solver.runners}
        solver.runners.update(nets)
        self.net, *self.test_nets = map(Net._of, nets.values())

    @property
    def param(self) -> SolverParam:
        return self._param

    @property
    def iter(self) -> int:
        return self._solver.iter

    @property
    def lr(self) -> float:
        self._take_changes()
        return self._solver.settings.rate(self.iter)

    def step(self, iters: int) -> None:
        self._train(iters, self._solver.step, iters)

    def solve(self, resume_file: FilePath | None = None) -> None:
        if resume_file is not None:
            self.restore(resume_file)
        self._train(self.param.max_iter - self.iter, self._solver.solve)

    def apply_update(self) -> None:
        """Update the weights from their diffs. As in Caffe's last source, this counts as an iteration."""
        self._ready()
        self._solver.apply_update()

    def snapshot(self) -> None:
        with self._ready().using():
            self._solver.snapshot()

    def restore(self, state_file: FilePath) -> None:
        with self._ready().using():
            self._solver.restore(state_file)

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def add_callback(self, on_start: Callable[[], None], on_gradients_ready: Callable[[], None]) -> None:
        # A callback may set a field of `param`. The reference is weak, so that `del solver` frees it at once.
        take_changes = functools.partial(Solver._take_changes, weakref.proxy(self))
        self._solver.on_start += [on_start, take_changes]
        self._solver.on_gradients_ready += [on_gradients_ready, take_changes]

    def _take_changes(self) -> None:
        if (message := self._param._changed()) is not None:
            with self.net._live.using():
                self._solver.reconfigure(message)

    def _ready(self) -> LiveNet:
        self._take_changes()
        net = self.net._ready()
        for test_net in self.test_nets:
            test_net._ready()
        return net

    def _train(self, iterations: int, train: Callable[..., None], *arguments: int) -> None:
        """Only the last iteration of a call leaves anything to see, unless callbacks look in between."""
        net = self._ready()
        notice_edits(net.net)
        net.hidden_steps = 0 if self._solver.on_start else iterations - 1
        try:
            train(*arguments)
        finally:
            net.hidden_steps = 0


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
