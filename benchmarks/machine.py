"""The machine that a benchmark ran on, and how much arithmetic it can do."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from caffec.backends.cpu.memory import HostMemory
from caffec.backends.cpu.native.codegen import jit
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.host import host_target

# Enough independent chains to keep two pipelines full.
_CHAINS = 12
_REPEATS = 20_000_000


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "unknown CPU")


def int8_sums_saturate() -> bool:
    """On x86 without VNNI, the peers add pairs of 8-bit products in 16 bits."""
    return host_target().is_x86 and not host_target().has_dot_product


def peak_flops(threads: int) -> float:
    """Float32 operations a second, from multiply-adds on registers alone."""
    target = host_target()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64)
    burn = prototype(jit.address_of(jit.Code(_multiply_add, (), target, "float32", arity=1)))
    buffers = [HostMemory(_CHAINS * target.vector_bytes) for _ in range(threads)]
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(burn, [buffer.address for buffer in buffers]))
            times.append(time.perf_counter() - start)
    return 2 * threads * _REPEATS * _CHAINS * target.lanes("float32") / min(times)


def _multiply_add(k: Emitter) -> None:
    (address,) = k.parameters
    chains = [k.variable(k.load(address, index * k.lanes)) for index in range(_CHAINS)]
    for _ in k.range(0, _REPEATS):
        for chain in chains:
            chain.value = k.fma(chain.value, 0.5, 1)
    for index, chain in enumerate(chains):
        k.store(address, index * k.lanes, chain.value)
