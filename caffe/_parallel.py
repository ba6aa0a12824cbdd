"""The names that multi-GPU scripts use. They behave as in a Caffe built without NCCL, but never train apart."""

from typing import NoReturn

from caffec.diagnostics import Diagnostic
from caffec.runtime.ranks.group import current_group


class _Ranks:
    count = 1
    rank = 0


def has_nccl() -> bool:
    return False


def solver_count() -> int:
    return max(_Ranks.count, current_group().size)


def set_solver_count(count: int) -> None:
    _Ranks.count = count


def solver_rank() -> int:
    return _Ranks.rank or current_group().rank


def set_solver_rank(rank: int) -> None:
    _Ranks.rank = rank


def set_multiprocess(multiprocess: bool) -> None:
    """In Caffe this matters only to NCCL."""


def require_one_solver() -> None:
    if _Ranks.count != 1 or _Ranks.rank:
        _refuse()


class NCCL:
    def __init__(self, solver: object, uid: object) -> None:
        _refuse()

    @staticmethod
    def new_uid() -> bytes:
        _refuse()


def _refuse() -> NoReturn:
    message = "pycaffe scripts train in one process, on one device: gradients are not exchanged between solvers"
    raise Diagnostic("no-nccl", message, help="use one solver, or train from the command line")
