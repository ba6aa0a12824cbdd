"""The CPU backend: generated kernels (`native`), with plain NumPy (`reference`) for -O0 and for rare ops."""

from caffec.backends.base import Backend, Device, backends
from caffec.ir.kernels import KernelTable
from caffec.ir.options import Options

# The engines are imported on first use, so that a run on another backend never loads LLVM.


def _kernels(options: Options) -> KernelTable:
    from caffec.backends.cpu.exchange import mpi
    from caffec.backends.cpu.reference import reference

    engines, target = [reference, mpi], None
    if options.optimize:
        from caffec.backends.cpu.native import engine_for, host_target

        target = host_target(options.instruction_set)
        engines.insert(0, engine_for(target))
    return KernelTable(engines, lambda layer: engines[0].name, tuple(engine.name for engine in engines), target)


def _open(options: Options) -> Device:
    from caffec.backends.cpu.device import CpuDevice

    return CpuDevice(options)


backends.add("cpu", Backend(_kernels, _open))
