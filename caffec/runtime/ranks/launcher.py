"""Tells from the environment whether an MPI launcher started this process, so that a plain run loads no MPI."""

import os
from typing import NamedTuple

# The names of the rank and of the size: Open MPI, MPICH with its heirs and Slurm's PMI-2, then PMIx and Hydra's port.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    ("PMI_ID", "PMI_SIZE"),
)


class Launch(NamedTuple):
    rank: int
    # None if the launcher does not say.
    size: int | None


def launch() -> Launch:
    """Rank 0 of 1 if there is no launcher."""
    for names in _VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal():
            return Launch(int(rank), int(size) if size.isdecimal() else None)
    return Launch(0, 1)
