"""The log, in glog's format, because Caffe's users parse it."""

import contextlib
import errno
import logging
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger("caffec")

_GLOG_LEVELS = {"0": logging.INFO, "1": logging.WARNING, "2": logging.ERROR, "3": logging.CRITICAL}


class GlogFormatter(logging.Formatter):
    """Puts `I1231 03:11:52.647416  9669 solver.py:272] ` before every line: parsers drop lines without it.

    A fatal error has it on its first line alone, because DIGITS shows the last line marked F as the cause.
    """

    def format(self, record: logging.LogRecord) -> str:
        fatal = record.levelno >= logging.FATAL
        severity = "F" if fatal else record.levelname[0]
        clock = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        micros = int(record.created % 1 * 1e6)
        prefix = f"{severity}{clock}.{micros:06d} {record.process:5d} {record.filename}:{record.lineno}] "
        return prefix + record.getMessage().replace("\n", "\n" if fatal else "\n" + prefix)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError as error:
            # Ctrl-C kills `tee` first, a hang-up takes the terminal, and the run must still reach its snapshot.
            descriptor = sys.stderr.fileno()
            with open(os.dup(descriptor), "wb") as original, open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
                sys.stderr.flush()
                # A disk may get room again, so only this line is dropped.
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    os.dup2(original.fileno(), descriptor)


class LogFile(logging.Handler):
    """Appends to a file that the first line creates. Lines that cannot be written are dropped, with one warning."""

    def __init__(self, path: Path, level: int = logging.NOTSET) -> None:
        super().__init__(level)
        self.setFormatter(GlogFormatter())
        self.path = path.absolute()
        self._warned = False
        self._mid_line = False

    def emit(self, record: logging.LogRecord) -> None:
        self.append(self.format(record) + "\n")

    def append(self, text: str) -> bool:
        """Gives whether that worked. Nothing is buffered, so no failure is left for the exit."""
        try:
            with self.path.open("ab") as file:
                file.write(b"\n" * self._mid_line + text.encode(errors="backslashreplace"))
            self._mid_line = False
            return True
        except OSError as error:
            with contextlib.suppress(OSError), self.path.open("rb") as written:
                written.seek(-1, os.SEEK_END)
                self._mid_line = written.read(1) != b"\n"
            if not self._warned:
                self._warned = True
                logger.warning('warning[no-log-file]: cannot write a log in "%s": %s', self.path.parent, error.strerror)
            return False


def log_files() -> list[Path]:
    return [handler.path for handler in logger.handlers if isinstance(handler, LogFile)]


def log_to_stderr() -> None:
    """Log as Caffe does. Until this is called, only warnings show, through Python's own logging."""
    if not any(isinstance(handler, _StderrHandler) for handler in logger.handlers):
        handler = _StderrHandler()
        handler.setFormatter(GlogFormatter())
        logger.addHandler(handler)
    logger.setLevel(_GLOG_LEVELS.get(os.environ.get("GLOG_minloglevel", "0"), logging.INFO))  # noqa: SIM112


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """For opening a net again, when its warnings have been given."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
