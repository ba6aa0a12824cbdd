"""The one report of the error that ends a command."""

import traceback

from caffec.diagnostics import Diagnostic, printable, quoted
from caffec.log import log_to_stderr, logger


def report_fatal(error: BaseException) -> None:
    """Log it at glog's severity F, with the cause on the first line, where tools that wrap Caffe look."""
    log_to_stderr()
    logger.fatal("%s", _describe(error), stacklevel=2)


def _describe(error: BaseException) -> str:
    if isinstance(error, Diagnostic):
        return error.render()
    # A note says where the error came from, such as a Python layer, whose author needs the traceback.
    notes = getattr(error, "__notes__", [])
    if isinstance(error, OSError) and not notes:
        subject = f"{quoted(str(error.filename))}: " if error.filename else ""
        return Diagnostic("system", f"{subject}{error.strerror or error}").render()
    if isinstance(error, MemoryError):
        notes = [*filter(None, [str(error)]), *notes]
        return Diagnostic("out-of-memory", "out of memory", notes=notes, help="use a smaller batch or input").render()
    cause = ": ".join(filter(None, [type(error).__name__, str(error).strip().partition("\n")[0]]))
    headline = Diagnostic("exception", printable(", ".join([cause, *notes]))).render()
    return f"{headline}\n{''.join(traceback.format_exception(error)).rstrip()}"
