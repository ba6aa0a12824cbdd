"""Running a unit again, to get what it did not give out the first time."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from caffe._live.variables import Version
from caffec.backends import Device
from caffec.compiler.pipeline import Compiler
from caffec.compiler.unit import Mode, Unit
from caffec.ir.graph import Kind, Port
from caffec.ir.types import Array
from caffec.runtime.executor import Executor
from caffec.runtime.weights import Weights


class Stage:
    """Where a net's units run again. It has variables of its own, so that nothing done here has an effect."""

    def __init__(self, compiler: Compiler, device: Device) -> None:
        self.info = compiler.info
        self.weights = Weights(self.info, device, compiler.options.dtype, seed=0)
        self.executor = Executor(compiler, device, self.weights.variable)

    def load(self, versions: Mapping[Port, Version]) -> None:
        for kind in (Kind.STATE, Kind.HISTORY, Kind.GRADIENT):
            for variable in self.weights.of_kind(kind).values():
                variable.write(0)
        params = {param.port: param for param in self.info.params}
        for port, version in versions.items():
            if port in params:
                self.weights.assign(params[port], version.read())
            else:
                self.weights.variable(port, version.shape).write(version.read())


class Replay:
    """One run of a unit, with all that decided its results. A unit holds no Python layer and no data layer."""

    def __init__(
        self, stage: Stage, unit: Unit, inputs: Mapping[Port, ArrayLike], versions: dict[Port, Version]
    ) -> None:
        self._stage = stage
        self._unit = unit
        self._inputs = inputs
        self._versions = versions
        self._layers = [stage.info.net.layers[index] for index in unit.layers]

    def data(self, name: str) -> Array:
        return self._blobs[Port(Kind.BLOB, name)]

    def diff(self, name: str, count: int) -> Array:
        """Zeros for a blob that no gradient reaches."""
        port = Port(Kind.DIFF, name)
        return self._diffs[port] if port in self._diffs else np.zeros(count, np.float32)

    def tape(self) -> dict[Port, Array]:
        return self._run(dataclasses.replace(self._unit, mode=Mode.RECORD, observe=()), self._inputs)

    def updates(self) -> dict[Port, Array]:
        """For a step: what it subtracted from each param, under the port of the param's gradient."""
        self._run(dataclasses.replace(self._unit, mode=Mode.GRADIENTS, observe=()), self._inputs)
        self._stage.executor.run(Unit(Mode.UPDATE), self._inputs)
        return {port: variable.read() for port, variable in self._stage.weights.of_kind(Kind.GRADIENT).items()}

    # A script that reads one blob often goes on to read the rest, so one program gives them all.

    @functools.cached_property
    def _blobs(self) -> dict[Port, Array]:
        names = tuple(dict.fromkeys(name for layer in self._layers for name in layer.tops))
        return self._run(dataclasses.replace(self._unit, mode=Mode.FORWARD, observe=names), self._inputs)

    @functools.cached_property
    def _diffs(self) -> dict[Port, Array]:
        unit, inputs = self._unit, self._inputs
        if unit.mode is not Mode.BACKWARD:
            shapes = dict(self._stage.executor.shapes(dataclasses.replace(unit, mode=Mode.RECORD, observe=())).bottoms)
            unit = Unit(Mode.BACKWARD, unit.layers, (), (), tuple(shapes.get(index, ()) for index in unit.layers))
            inputs = self.tape()
        names = tuple(dict.fromkeys(name for layer in self._layers for name in layer.bottoms))
        return self._run(dataclasses.replace(unit, observe=names), inputs)

    def _run(self, unit: Unit, inputs: Mapping[Port, ArrayLike]) -> dict[Port, Array]:
        self._stage.load(self._versions)
        return self._stage.executor.run(unit, inputs)
