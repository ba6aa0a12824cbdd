"""A net's variables by port. A param is filled only when it is first needed, so loaded weights never are."""

import zlib

import numpy as np
from numpy.typing import ArrayLike

from caffec.backends import Device
from caffec.compiler.net.describe import NetInfo
from caffec.compiler.net.params import Param
from caffec.diagnostics import Span, quoted
from caffec.ir.graph import Kind, Port
from caffec.ir.types import Shape
from caffec.runtime.fillers import check_filler, fill
from caffec.runtime.variables import Variable


class Weights:
    def __init__(self, info: NetInfo, device: Device, dtype: str, seed: int) -> None:
        self._params = {param.port: param for param in info.params}
        self._variables: dict[Port, Variable] = {}
        self._device = device
        self._dtype = dtype
        self._seed = seed

    def variable(self, port: Port, shape: Shape) -> Variable:
        if port not in self._variables:
            variable = self._new(shape)
            if port.kind is Kind.PARAM:
                variable.write(self._initial(self._params[port]))
            self._variables[port] = variable
        return self._variables[port]

    def data(self, param: Param) -> Variable:
        return self.variable(param.port, param.shape)

    def gradient(self, param: Param) -> Variable:
        return self.variable(param.gradient_port, param.shape)

    def history(self, param: Param, slot: int) -> Variable:
        return self.variable(param.history_port(slot), param.shape)

    def of_kind(self, kind: Kind) -> dict[Port, Variable]:
        """Those that exist so far."""
        return {port: variable for port, variable in self._variables.items() if port.kind is kind}

    def assign(self, param: Param, numbers: ArrayLike) -> None:
        if param.port not in self._variables:
            self._variables[param.port] = self._new(param.shape)
        self._variables[param.port].write(np.reshape(numbers, param.shape))

    def adopt(self, param: Param, variable: Variable) -> None:
        """Use another net's variable. Bound programs keep the old one until `Executor.unbind`."""
        self._variables[param.port] = variable

    def clear_gradients(self) -> None:
        for variable in self.of_kind(Kind.GRADIENT).values():
            variable.write(0)

    def _new(self, shape: Shape) -> Variable:
        return Variable(self._device, shape, self._dtype)

    def _initial(self, param: Param) -> ArrayLike:
        if isinstance(param.filler, int | float):
            return param.filler
        # Seeded by name, so that neither the order of first use nor another layer changes the draw.
        return fill(param.filler, param.shape, np.random.default_rng([self._seed, zlib.crc32(param.key.encode())]))


def check_fillers(info: NetInfo) -> None:
    for param in info.params:
        if not isinstance(param.filler, int | float):
            layer = param.owner
            check_filler(param.filler, param.shape, f"layer {quoted(layer.name)}", _filler_span(param))


def _filler_span(param: Param) -> Span | None:
    for block, settings in param.owner.message.ListFields():
        if block.name.endswith("_param"):
            for field, value in settings.ListFields():
                if field.name.endswith("filler") and value == param.filler:
                    return param.owner.span(block.name, field.name, "type")
    return param.owner.span("name")
