"""What Caffe keeps for the whole process: the device, the random seed and the log."""

import logging
import operator
import random
import threading

from caffec.diagnostics import Diagnostic, warn
from caffec.ir.options import Options
from caffec.log import log_to_stderr, logger

_LOG_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)

_CPU = Options()


class _Choice(threading.local):
    """A thread's own choice if it has made one, as in Caffe, and otherwise the last that any thread made."""

    on_gpu = False
    gpu = 0

    def make(self, name: str, value: object) -> None:
        setattr(self, name, value)
        setattr(_Choice, name, value)


class _Process:
    # A new object for each call of `set_random_seed`, from which nets draw their seeds.
    seeds = random.Random()
    logging_started = False
    warned_of_cpu = False


_choice = _Choice()


def set_mode_cpu() -> None:
    _choice.make("on_gpu", False)


def set_mode_gpu() -> None:
    """Nets that exist already move at their next pass. With a GPU that cannot be used this raises."""
    if _has_gpu():
        _check_gpu(_choice.gpu)
        _choice.make("on_gpu", True)


def set_device(device_id: int) -> None:
    number = operator.index(device_id)
    if number < 0:
        raise Diagnostic("bad-gpu", f"there is no GPU {number}", help="to run on the CPU, call set_mode_cpu()")
    if _has_gpu() and _choice.on_gpu:
        _check_gpu(number)
    _choice.make("gpu", number)


def _has_gpu() -> bool:
    """Nearly every script asks for one, and runs as well without."""
    from caffec.backends.cuda.presence import is_gpu_absent

    if not is_gpu_absent():
        return True
    if not _Process.warned_of_cpu:
        _Process.warned_of_cpu = True
        warn(Diagnostic("running-on-cpu", "there is no NVIDIA GPU, so the script runs on the CPU"))
    return False


def _check_gpu(number: int) -> None:
    from caffec.backends import backends

    backends.get("cuda").open(Options("cuda", gpu=number))


def options() -> Options:
    return Options("cuda", gpu=_choice.gpu) if _choice.on_gpu else _CPU


def set_random_seed(seed: int) -> None:
    _Process.seeds = random.Random(operator.index(seed))


def seeds() -> random.Random:
    return _Process.seeds


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Level 0 shows everything, 1 warnings, 2 errors. The log always goes to stderr."""
    log_to_stderr()
    if level is not None:
        logger.setLevel(_LOG_LEVELS[min(max(level, 0), len(_LOG_LEVELS) - 1)])
    _Process.logging_started = True


def start_logging() -> None:
    """Not on import, so that a script may set GLOG_minloglevel later."""
    if not _Process.logging_started:
        init_log()


def log(message: str) -> None:
    start_logging()
    logger.info("%s", message, stacklevel=2)


def layer_type_list() -> list[str]:
    from caffec.layers import layer_types

    return list(layer_types)
