"""How far a net has come, apart from its weights: its place in the data, its random numbers and its recurrent state."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffec.ir.graph import Kind, Port
from caffec.ir.types import shape_text
from caffec.layers import layer_types
from caffec.runtime.net import Net
from caffec.runtime.run import Run
from caffec.runtime.weights import Scope


def _host_keys(net: Net) -> dict[str, int]:
    """Layers go by name, so that a position survives edits elsewhere in the net."""
    seen: Counter[str] = Counter()
    keys = {}
    for index in net.hosts.layers:
        layer = net.graph.layers[index]
        key = f"{layer.type}/{layer.name}"
        keys[f"{key}/{seen[key]}"] = index
        seen[key] += 1
    return keys


def capture(net: Net) -> dict[str, Any]:
    states = net.weights.of_kind(Kind.STATE).items()
    return {
        "seed": net.seed,
        "passes": net.passes,
        "positions": {key: net.hosts.opened(index).position() for key, index in _host_keys(net).items()},
        "states": {f"{port.name}/{shape_text(variable.shape)}": variable.copy() for port, variable in states},
    }


def resume(net: Net, progress: dict[str, Any], keep_seed: bool = False) -> None:
    """Raises KeyError, TypeError or ValueError if `progress` is not what `capture` gives."""
    if progress["seed"] != net.seed and not keep_seed:
        net.reseed(abs(int(progress["seed"])), restart=True)
    net.passes = int(progress["passes"])
    for key, index in _host_keys(net).items():
        if progress["positions"].get(key):
            net.hosts.opened(index).seek(dict(progress["positions"][key]))
    for variable in net.weights.of_kind(Kind.STATE).values():
        variable.write(0)
    # The first release kept a state for each shape. The latest is written last.
    for entry, array in dict(progress["states"]).items():
        name, _, shape = entry.rpartition("/")
        if shape != shape_text(array.shape):
            raise ValueError(entry)
        variable = net.weights.variable(Port(Kind.STATE, name), array.shape)
        variable.write(np.pad(array.ravel(), (0, math.prod(variable.shape) - array.size)).reshape(variable.shape))


class Mark:
    """Where a net stands before a step, to go back to if the step fails."""

    def __init__(self, net: Net, is_atomic: bool) -> None:
        """A step that `is_atomic` changes no variable unless it succeeds."""
        self._net = net
        self._passes = net.passes
        self._positions = [(index, host.position()) for index, host in net.hosts.layers.items()]
        self._variables = None if is_atomic else net.weights.checkpoint(Scope.VOLATILE)

    def rewind(self, unfinished: Sequence[Run] = ()) -> None:
        """A data layer that cannot seek, as Python layers cannot, will give again what it gave to `unfinished` runs."""
        net = self._net
        net.passes = self._passes
        if self._variables:
            self._variables.restore()
            net.calls.pull_params()
        for index, position in self._positions:
            host = net.hosts.layers[index]
            if position:
                host.seek(position)
            elif not (host.layer.bottoms or layer_types.get(host.layer.type).is_source):
                net.hosts.unread(index, [run.tops[index] for run in unfinished if index in run.tops])
