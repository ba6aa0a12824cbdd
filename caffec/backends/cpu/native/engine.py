"""The native engine's registry.

Its kernels are functions `(node, binder)` that give launches, and its lowerings take `(node, target)`.
"""

import functools

from caffec.ir.kernels import Engine
from caffec.ir.opset import CastingMap, Map
from caffec.ir.target import Target

native = Engine("native", epilogues=(Map, CastingMap))


@functools.cache
def engine_for(target: Target) -> Engine:
    engine = Engine(native.name)
    engine.kernels = native.kernels
    for name in native.lowerings:
        engine.lowerings.add(name, functools.partial(native.lowerings.get(name), target=target))  # type: ignore[call-arg]
    return engine
