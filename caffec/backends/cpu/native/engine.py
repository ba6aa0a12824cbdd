"""The native engine's registry.

Its kernels are functions `(node, binder)` that give launches, and its lowerings take `(node, target)`.
"""

import functools

from caffec.backends.cpu.native.target import Target
from caffec.ir.kernels import Engine

native = Engine("native")


@functools.cache
def engine_for(target: Target) -> Engine:
    engine = Engine(native.name)
    engine.kernels = native.kernels
    for name in native.lowerings:
        engine.lowerings.add(name, functools.partial(native.lowerings.get(name), target=target))  # type: ignore[call-arg]
    return engine
