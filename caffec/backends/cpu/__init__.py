"""The CPU backend: generated kernels (`native`), with plain NumPy (`reference`) for -O0 and for rare ops."""

import functools

from caffec.backends.base import Backend, Device, backends
from caffec.ir.kernels import KernelTable
from caffec.ir.options import Options

# The engines are imported on first use, so that a run on another backend never loads LLVM.


def _kernels(options: Options) -> KernelTable:
    from caffec.backends.cpu.exchange import mpi
    from caffec.backends.cpu.reference import reference

    names = reference.name, mpi.name
    # The reference engine imitates in 8 bits whatever layer it is asked to.
    table = KernelTable([reference, mpi], lambda layer: reference.name, names, int8_limit=lambda node: 127)
    if options.optimize:
        from caffec.backends.cpu.native import engine_for, integer, target_for

        target = target_for(options)
        engines, limit = [engine_for(target), reference, mpi], functools.partial(integer.weight_limit, target=target)
        table = KernelTable(engines, lambda layer: engines[0].name, tuple(each.name for each in engines), target, limit)
    return table


def _open(options: Options) -> Device:
    from caffec.backends.cpu.device import CpuDevice

    return CpuDevice(options)


backends.add("cpu", Backend(_kernels, _open))
