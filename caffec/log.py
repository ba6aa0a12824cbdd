"""The log, in glog's format, because Caffe's users parse it."""

import logging
import os
import sys
import time

logger = logging.getLogger("caffec")

_GLOG_LEVELS = {"0": logging.INFO, "1": logging.WARNING, "2": logging.ERROR, "3": logging.CRITICAL}


class GlogFormatter(logging.Formatter):
    """Puts `I1231 03:11:52.647416  9669 solver.py:272] ` before every line: parsers drop lines without it."""

    def format(self, record: logging.LogRecord) -> str:
        clock = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        micros = int(record.created % 1 * 1e6)
        prefix = f"{record.levelname[0]}{clock}.{micros:06d} {record.process:5d} {record.filename}:{record.lineno}] "
        return "\n".join(prefix + line for line in record.getMessage().split("\n"))


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            # Ctrl-C kills `tee` first, a hang-up takes the terminal, and the run must still reach its snapshot.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def log_to_stderr() -> None:
    """Log as Caffe does. Until this is called, only warnings show, through Python's own logging."""
    if not any(isinstance(handler, _StderrHandler) for handler in logger.handlers):
        handler = _StderrHandler()
        handler.setFormatter(GlogFormatter())
        logger.addHandler(handler)
    logger.setLevel(_GLOG_LEVELS.get(os.environ.get("GLOG_minloglevel", "0"), logging.INFO))  # noqa: SIM112
