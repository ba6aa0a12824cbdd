"""How far a net has come, apart from its weights: its place in the data, its random numbers and its recurrent state."""

from collections import Counter
from typing import Any

from caffec.ir.graph import Kind, Port
from caffec.ir.types import shape_text
from caffec.runtime.net import Net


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
    return {
        "seed": net.seed,
        "passes": net.passes,
        "positions": {key: net.hosts.opened(index).position() for key, index in _host_keys(net).items()},
        "states": {port.name: variable.read().copy() for port, variable in net.weights.of_kind(Kind.STATE).items()},
    }


def resume(net: Net, progress: dict[str, Any], keep_seed: bool = False) -> None:
    """Raises KeyError, TypeError or ValueError if `progress` is not what `capture` gives."""
    if progress["seed"] != net.seed and not keep_seed:
        net.reseed(abs(int(progress["seed"])))
    net.passes = int(progress["passes"])
    for key, index in _host_keys(net).items():
        if key in progress["positions"]:
            net.hosts.opened(index).seek(dict(progress["positions"][key]))
    for variable in net.weights.of_kind(Kind.STATE).values():
        variable.write(0)
    for name, array in dict(progress["states"]).items():
        # Kernels take a state's size from its name.
        if not name.endswith(f"/{shape_text(array.shape)}"):
            raise ValueError(name)
        net.weights.variable(Port(Kind.STATE, name), array.shape).write(array)
