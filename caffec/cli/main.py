"""The entry points: find the command, run it, and turn failure into a message and an exit status."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import itertools
import logging
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import caffec.cli
from caffec import system
from caffec.cli import usage
from caffec.cli.actions import ACTIONS, Action
from caffec.diagnostics import Diagnostic
from caffec.fatal import report_fatal
from caffec.log import LogFile, log_to_stderr, logger
from caffec.registry import PLUGIN_FILES, load_plugin_file
from caffec.runtime.ranks.launcher import launch
from caffec.version import VERSION

CAFFE_VERSION = "1.0.0"

_HELP_WORDS = {"-h", "-help", "--help", "-helpshort", "--helpshort"}
_VERSION_WORDS = {"-version", "--version"}
_INTERRUPTED = 128 + signal.SIGINT
_TERMINATED = 128 + signal.SIGTERM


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
    _configure_streams()
    log_to_stderr()
    # The log file stays open until a failure has been written to it.
    with contextlib.ExitStack() as log_file:
        try:
            _dispatch(program, command, list(sys.argv[1:] if argv is None else argv), log_file)
            sys.stdout.flush()
            return 0
        except KeyboardInterrupt:
            return _INTERRUPTED
        except SystemExit as request:
            if request.code in (None, 0, _TERMINATED):
                raise
            report_fatal(request)
            raise SystemExit(request.code if isinstance(request.code, int) else 1) from request
        except Exception as error:
            # The reader has gone, as `head` does.
            if isinstance(error, BrokenPipeError) and not hasattr(error, "__notes__"):
                return 1
            report_fatal(error)
            if isinstance(error, Diagnostic | OSError | MemoryError):
                return 1
            # A caller in this process still gets an exception, and Python prints no second traceback.
            raise SystemExit(1) from error
        finally:
            _flush_stdout()


def _configure_streams() -> None:
    """A name that the terminal's encoding lacks must not end the run."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", **system.STREAM_SETTINGS)


def _flush_stdout() -> None:
    """Drop what cannot be written, or Python would complain again when it flushes at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(program: str, command: str | None, words: list[str], log_file: contextlib.ExitStack) -> None:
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
    log_file.enter_context(_logging_flags(program, args))
    with _plugins(args.plugin):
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
def _plugins(paths: Sequence[str]) -> Iterator[None]:
    """The environment takes them to the ranks that this process starts."""
    for path in paths:
        load_plugin_file(path)
    earlier = os.environ.get(PLUGIN_FILES, "")
    if paths:
        os.environ[PLUGIN_FILES] = os.pathsep.join([earlier, *map(os.path.abspath, paths)])
    try:
        yield
    finally:
        if paths:
            os.environ[PLUGIN_FILES] = earlier


@contextlib.contextmanager
def _logging_flags(program: str, args: argparse.Namespace) -> Iterator[None]:
    if args.minloglevel is not None:
        logger.setLevel((logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)[args.minloglevel])
    folder = args.log_dir or os.environ.get("GLOG_log_dir")  # noqa: SIM112
    if not folder or args.logtostderr:
        yield
        return
    handler = _open_log_file(Path(folder), program)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


def _open_log_file(folder: Path, program: str) -> LogFile:
    """A file named as glog names it, and the link `caffe.INFO` to it, which scripts follow."""
    import platform

    user = os.environ.get(system.USER_VARIABLE, "invalid-user")
    name = f"{program}.{platform.node()}.{user}.log.INFO.{time.strftime('%Y%m%d-%H%M%S')}.{os.getpid()}"
    if launch().rank:
        # Only rank 0 logs and takes the link. Another has a file only if it fails.
        return LogFile(folder / name, logging.FATAL)
    handler = LogFile(folder / name)
    link = folder / f"{program}.INFO"
    if handler.append(""):
        with contextlib.suppress(OSError):
            if link.is_symlink():
                link.unlink()
            link.symlink_to(name)
    return handler
