"""A net's variables by port. A param is filled only when it is first needed, so loaded weights never are."""

import zlib
from enum import IntEnum, auto

import numpy as np
from numpy.typing import ArrayLike

from caffec.backends import Device
from caffec.diagnostics import InternalError, Origin, quoted
from caffec.formats.mapping import mapped_file_of
from caffec.ir.description import NetInfo, Param
from caffec.ir.graph import Kind, Port
from caffec.ir.types import Shape
from caffec.runtime.fillers import check_filler, fill
from caffec.runtime.variables import Checkpoint, Clock, Variable

# Smaller params are not worth keeping in their file.
_MIN_MAPPED_BYTES = 1 << 16


class Scope(IntEnum):
    """The variables that a checkpoint covers."""

    # Statistics and recurrent state, which a forward pass changes.
    STATISTICS = auto()
    # Those, and the params of host layers, which may edit them.
    VOLATILE = auto()
    # All that a forward pass depends on, and all that a step does.
    FORWARD = auto()
    STEP = auto()
    # Gradients too.
    ALL = auto()


class Weights:
    def __init__(self, info: NetInfo, device: Device, dtype: str, seed: int) -> None:
        self._params = {param.port: param for param in info.params}
        self._variables: dict[Port, Variable] = {}
        self._device = device
        self._dtype = dtype
        self._seed = seed
        hosted = (uses for layer, uses in zip(info.net.layers, info.uses, strict=True) if layer.engine == "host")
        self._hosted = {use.param.port for uses in hosted for use in uses}
        self._statistics = {param.port for param in info.params if not param.learnable}
        self._scopes: dict[Scope, dict[Variable, Port]] = {scope: {} for scope in Scope}

    def variable(self, port: Port, shape: Shape, dtype: str | None = None) -> Variable:
        """A state or a piece of the tape grows to the shape. Any other variable has only one."""
        variable, dtype = self._variables.get(port), dtype or self._dtype
        if variable is None or (port.kind is Kind.TAPE and variable.dtype != dtype):
            if port.kind is Kind.PARAM:
                variable = Variable(self._device, self._params[port].shape, self._dtype)
                variable.write(self._initial(self._params[port]))
            else:
                variable = Variable(self._device, shape, dtype)
            self._add(port, variable)
        if port.kind in (Kind.STATE, Kind.TAPE):
            variable.reserve(shape, keep=port.kind is Kind.STATE)
        elif variable.shape != shape:
            raise InternalError(f"the {port.kind} {port.name} has shape {variable.shape}, not {shape}")
        return variable

    def data(self, param: Param) -> Variable:
        return self.variable(param.port, param.shape)

    def gradient(self, param: Param) -> Variable:
        return self.variable(param.gradient_port, param.shape)

    def history(self, param: Param, slot: int) -> Variable:
        return self.variable(param.history_port(slot), param.shape)

    def of_kind(self, kind: Kind) -> dict[Port, Variable]:
        """Those that exist so far."""
        return {port: variable for port, variable in self._variables.items() if port.kind is kind}

    def __contains__(self, variable: Variable) -> bool:
        return variable in self._scopes[Scope.ALL]

    def checkpoint(self, scope: Scope) -> Checkpoint:
        return Checkpoint(self._scopes[scope], self._variables)

    def assign(self, param: Param, numbers: ArrayLike) -> None:
        array = np.reshape(numbers, param.shape)
        file = mapped_file_of(array)
        if file:
            file.check_unchanged()
        if param.port in self._variables:
            self._variables[param.port].write(array)
        elif file and array.dtype == self._dtype and array.nbytes >= _MIN_MAPPED_BYTES:
            self._add(param.port, Variable(self._device, param.shape, self._dtype, array))
        else:
            variable = Variable(self._device, param.shape, self._dtype)
            variable.write(array)
            self._add(param.port, variable)
        if file:
            file.release(array)

    def adopt(self, param: Param, variable: Variable) -> None:
        """Use another net's variable."""
        self._add(param.port, variable)
        # What this net has derived from its own weights may be younger than these.
        variable.commit()
        Clock.latest_move = variable.changed_at

    def clear_gradients(self) -> None:
        for variable in self.of_kind(Kind.GRADIENT).values():
            variable.write(0)

    def move_to(self, device: Device) -> None:
        self._device = device
        for variable in self._variables.values():
            if variable.device.options != device.options:
                variable.move_to(device)

    def _add(self, port: Port, variable: Variable) -> None:
        if old := self._variables.get(port):
            Checkpoint.protect([old])
            for members in self._scopes.values():
                members.pop(old, None)
        self._variables[port] = variable
        is_statistic = port.kind is Kind.STATE or port in self._statistics
        belongs = {
            Scope.STATISTICS: is_statistic,
            Scope.VOLATILE: is_statistic or port in self._hosted,
            Scope.FORWARD: port.kind in (Kind.PARAM, Kind.STATE),
            Scope.STEP: port.kind in (Kind.PARAM, Kind.STATE, Kind.HISTORY),
            Scope.ALL: port.kind is not Kind.TAPE,
        }
        for scope in filter(belongs.get, Scope):
            self._scopes[scope][variable] = port

    def _initial(self, param: Param) -> ArrayLike:
        if isinstance(param.filler, int | float):
            return param.filler
        # Seeded by name, so that neither the order of first use nor another layer changes the draw.
        return fill(param.filler, param.shape, np.random.default_rng([self._seed, zlib.crc32(param.key.encode())]))


def check_fillers(info: NetInfo) -> None:
    for param in info.params:
        if not isinstance(param.filler, int | float):
            layer = param.owner
            check_filler(param.filler, param.shape, f"layer {quoted(layer.name)}", _filler_origin(param))


def _filler_origin(param: Param) -> Origin:
    for block, settings in param.owner.message.ListFields():
        if block.name.endswith("_param"):
            for field, value in settings.ListFields():
                if field.name.endswith("filler") and value == param.filler:
                    return param.owner.origin.at(block.name, field.name, "type")
    return param.owner.origin.at("name")
