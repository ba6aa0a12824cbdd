"""The entry points: find the command, run it, and turn failure into a message and an exit status."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import itertools
import logging
import os
import pkgutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import caffec.cli
from caffec.cli import usage
from caffec.cli.actions import ACTIONS, Action
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.log import GlogFormatter, log_to_stderr, logger
from caffec.runtime.ranks.launcher import launch
from caffec.version import VERSION

CAFFE_VERSION = "1.0.0"

_HELP_WORDS = {"-h", "-help", "--help", "-helpshort", "--helpshort"}
_VERSION_WORDS = {"-version", "--version"}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """`caffec COMMAND ...`, also installed as `caffe`."""
    program = "caffe" if _program_name() == "caffe" else "caffec"
    return _exit_status(program, None, argv)


def tool_main(argv: Sequence[str] | None = None) -> int:
    """Caffe's separate tools, such as `convert_imageset`: the program's name is the command."""
    return _exit_status(_program_name(), _program_name(), argv)


def _program_name() -> str:
    return Path(sys.argv[0]).stem


def _exit_status(program: str, command: str | None, argv: Sequence[str] | None) -> int:
    log_to_stderr()
    try:
        _dispatch(program, command, list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Diagnostic as diagnostic:
        problem = diagnostic
    except OSError as error:
        subject = f"{quoted(str(error.filename))}: " if error.filename else ""
        problem = Diagnostic("system", f"{subject}{error.strerror or error}")
    except MemoryError as error:
        notes = [str(error)] if str(error) else []
        problem = Diagnostic("out-of-memory", "out of memory", notes=notes, help="use a smaller batch or input")
    print(problem.render(), file=sys.stderr)
    return 1


def _dispatch(program: str, command: str | None, words: list[str]) -> None:
    flag_words = set(itertools.takewhile(lambda word: word != "--", words))
    if flag_words & _VERSION_WORDS:
        caffe = f"version {CAFFE_VERSION}"
        print(f"caffec version {VERSION} (caffe {caffe})" if program == "caffec" else f"{program} {caffe}")
        return
    for module in pkgutil.iter_modules(caffec.cli.__path__):
        importlib.import_module(f"caffec.cli.{module.name}")
    wants_help = bool(flag_words & _HELP_WORDS)
    words = [word for word in words if not (wants_help and word in _HELP_WORDS)]
    if command is None and wants_help and not any(word in ACTIONS for word in words):
        print(usage.overview(program))
        return
    action = ACTIONS.get(command) if command else _take_command(program, words)
    invocation = command or f"{program} {action.name}"
    if wants_help:
        print(usage.describe(action, invocation))
        return
    try:
        args = action.parse(words, invocation)
    except Diagnostic as problem:
        problem.notes += (usage.synopsis(action, invocation),)
        raise
    with _logging_flags(program, args):
        action.run(args)


def _take_command(program: str, words: list[str]) -> Action:
    """Remove the command from `words`. Flags may precede it, and a flag's value may look like a command."""
    named = [position for position, word in enumerate(words) if word in ACTIONS]
    for position in named:
        with contextlib.suppress(Diagnostic):
            _, strays = ACTIONS.get(words[position]).split(words[:position])
            if not strays:
                return ACTIONS.get(words.pop(position))
    if words and not words[0].startswith("-"):
        return ACTIONS.get(words[0])
    if named:
        return ACTIONS.get(words.pop(named[0]))
    raise Diagnostic("usage", "no known command was given\n" + usage.overview(program))


@contextlib.contextmanager
def _logging_flags(program: str, args: argparse.Namespace) -> Iterator[None]:
    if args.minloglevel is not None:
        logger.setLevel((logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)[args.minloglevel])
    folder = args.log_dir or os.environ.get("GLOG_log_dir")  # noqa: SIM112
    # Only rank 0 logs, and another's empty file would take the link to its own.
    handler = _open_log_file(Path(folder), program) if folder and not (args.logtostderr or launch().rank) else None
    if handler is None:
        yield
        return
    logger.addHandler(handler)
    try:
        yield
    except Diagnostic as diagnostic:
        handler.handle(logger.makeRecord(logger.name, logging.ERROR, __file__, 0, str(diagnostic), (), None))
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()


def _open_log_file(folder: Path, program: str) -> logging.Handler | None:
    """A file named as glog names it, and the link `caffe.INFO` to it, which scripts follow."""
    import platform

    user = os.environ.get("USER", "invalid-user")
    name = f"{program}.{platform.node()}.{user}.log.INFO.{time.strftime('%Y%m%d-%H%M%S')}.{os.getpid()}"
    try:
        handler = logging.FileHandler(folder / name, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        warn(Diagnostic("no-log-file", f"cannot write a log in {quoted(str(folder))}: {error.strerror}"))
        return None
    handler.setFormatter(GlogFormatter())
    link = folder / f"{program}.INFO"
    with contextlib.suppress(OSError):
        if link.is_symlink():
            link.unlink()
        link.symlink_to(name)
    return handler
