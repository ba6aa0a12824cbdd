"""Weights that a script may edit through a view at any time, and that remember what an earlier pass saw."""

import weakref

import numpy as np

from caffe._live.views import Loan
from caffec.backends import Device, Memory
from caffec.compiler.net.describe import NetInfo
from caffec.ir.graph import Kind, Port
from caffec.ir.options import Options
from caffec.ir.types import Array, Shape
from caffec.runtime.variables import Variable
from caffec.runtime.weights import Weights


class Version:
    """A variable's contents at one time. They are copied only if the variable changes while this is held."""

    def __init__(self, variable: Variable) -> None:
        self.shape = variable.shape
        self._memory: Memory = variable.memory
        self._is_copy = False

    def detach(self) -> None:
        if not self._is_copy:
            self._memory, self._is_copy = self._memory.clone(), True

    def read(self) -> Array:
        array = self._memory.host_view(0, self.shape, "float32")
        if array is None:
            array = np.empty(self.shape, np.float32)
            self._memory.read(0, array)
        return array


class LiveVariable(Variable):
    def __init__(self, device: Device, shape: Shape, options: Options) -> None:
        super().__init__(device, shape, options.dtype)
        self.options = options
        self._version: weakref.ref[Version] | None = None
        self._loan: Loan | None = None
        # From when a view is taken until the last one is known to be gone: the contents as last committed.
        self._shadow: Version | None = None

    @property
    def is_lent(self) -> bool:
        return self._loan is not None and self._loan.is_out

    def view(self, shape: Shape) -> Array:
        contents = self.read()
        self._loan = self._loan or Loan(contents)
        self._shadow = self._shadow or self._detached_version()
        return self._loan.view(shape)

    def version(self) -> Version:
        version = self._version() if self._version else None
        if version is None:
            version = Version(self)
            self._version = weakref.ref(version)
        return version

    def notice_edits(self) -> None:
        if self._shadow is None:
            return
        if not same_bits(self.read(), self._shadow.read()):
            self.commit()
            self._version = None
        self._renew_shadow()

    def move_to(self, device: Device) -> None:
        self.notice_edits()
        self.expect_change()
        super().move_to(device)
        self._renew_shadow()

    def expect_change(self) -> None:
        if self._version and (version := self._version()):
            version.detach()
        self._version = None

    def note_change(self) -> None:
        super().note_change()
        self._renew_shadow()

    def _renew_shadow(self) -> None:
        self._shadow = None
        if self.is_lent:
            # On a GPU this brings the script's view up to date.
            self.read()
            self._shadow = self._detached_version()

    def _detached_version(self) -> Version:
        version = self.version()
        version.detach()
        return version


def same_bits(first: Array, second: Array) -> bool:
    return bool(np.array_equal(first.view(np.uint32), second.view(np.uint32)))


def live(variable: Variable) -> LiveVariable:
    if not isinstance(variable, LiveVariable):
        raise TypeError("these weights do not belong to a pycaffe net")
    return variable


class LiveWeights(Weights):
    # Variables moved so far, in any net. Nets share variables, so each must then bind its programs again.
    moves = 0

    def __init__(self, info: NetInfo, device: Device, options: Options, seed: int) -> None:
        super().__init__(info, device, options.dtype, seed)
        self._options = options

    def notice_edits(self) -> None:
        for variable in self._variables.values():
            live(variable).notice_edits()

    def versions(self, kinds: tuple[Kind, ...]) -> dict[Port, Version]:
        return {port: live(variable).version() for port, variable in self._variables.items() if port.kind in kinds}

    def move_to(self, device: Device, options: Options) -> None:
        self._device, self._options = device, options
        for variable in map(live, self._variables.values()):
            if variable.options != options:
                variable.move_to(device)
                variable.options = options
                LiveWeights.moves += 1

    def _new(self, shape: Shape) -> Variable:
        return LiveVariable(self._device, shape, self._options)
