"""What a net would launch at a size that the pretended GPU is too slow to run."""

from caffec.backends.cuda.executable import CudaExecutable
from caffec.backends.cuda.gpu import Gpu
from caffec.backends.cuda.kernels.trials import Trial
from tests.cuda.host_gpu.machine import machine


def dry_run(patch):
    """From now on nothing is compiled or computed. Gives a list that gets the calls of each program that is run."""
    programs = []
    patch.setattr(machine, "capacity", 1 << 40)
    patch.setattr(Trial, "error", lambda *_: 0.0)
    patch.setattr(CudaExecutable, "run", lambda self: programs.append(self.calls))
    for name in ("load_kernels", "zero", "upload", "copy", "download"):
        patch.setattr(Gpu, name, lambda *_, **__: None)
    return programs
