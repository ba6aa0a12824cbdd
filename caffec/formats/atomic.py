"""Writing files so that a name never holds half of one, and a set of files is never half new."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from caffec import system
from caffec.diagnostics import Diagnostic, quoted
from caffec.formats.stopping import deferring_signals, partial_path

FilePath = str | os.PathLike[str]


class _Rename(NamedTuple):
    # As the user gave it.
    name: FilePath
    source: Path
    target: Path


class _Transaction(NamedTuple):
    cleanup: contextlib.ExitStack
    renames: list[_Rename]


_current: ContextVar[_Transaction | None] = ContextVar("transaction", default=None)


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path to write, which becomes `path` if all goes well. If not, `path` is kept."""
    with writing(path):
        if Path(path).is_char_device() or Path(path).is_fifo():
            # Such as /dev/stdout: there is nothing to keep whole, and a rename would destroy it.
            yield Path(path)
            return
        check_replaceable(path)
        with staging(path) as temporary:
            temporary.touch(exist_ok=False)
            yield temporary
            system.sync(temporary)
            check_replaceable(path)
            if os.path.exists(path):
                shutil.copymode(path, temporary)


@contextlib.contextmanager
def staging(path: FilePath) -> Iterator[Path]:
    """Yield a free name for a file or a folder, which is renamed to `path` if all goes well."""
    target = Path(os.path.realpath(path))
    with contextlib.ExitStack() as cleanup:
        # Some writers go by the suffix.
        temporary = cleanup.enter_context(partial_path(target.parent, target.suffix))
        yield temporary
        rename = _Rename(path, temporary, target)
        if transaction := _current.get():
            transaction.cleanup.push(cleanup.pop_all())
            transaction.renames.append(rename)
        else:
            _commit(_Transaction(cleanup, [rename]))


@contextlib.contextmanager
def all_or_none() -> Iterator[None]:
    """Each `replacing` or `staging` that ends in the block gets its name only when the block ends, in that order."""
    with contextlib.ExitStack() as cleanup:
        transaction = _Transaction(cleanup, [])
        cleanup.callback(_current.reset, _current.set(transaction))
        yield
        _commit(transaction)


@contextlib.contextmanager
def writing(path: FilePath) -> Iterator[None]:
    """Explain the system's refusal of a write to `path`."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        help = None if os.path.isdir(Path(path).parent) else "create its folder first"
        if system.is_in_use(error):
            help = "if a program has it open, close it there"
        raise Diagnostic("cannot-write", f"cannot write {quoted(os.fspath(path))}: {reason}", help=help) from error


def check_replaceable(path: FilePath) -> None:
    """A rename asks only the folder's permission, and root needs none, so the file's own mode is looked at here."""
    if not os.path.exists(path):
        return
    with writing(path):
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise OSError(errno.EISDIR, "")
    if not mode & stat.S_IWUSR or not os.access(path, os.W_OK):
        message = f"cannot write {quoted(os.fspath(path))}: it is write-protected"
        raise Diagnostic("cannot-write", message, help="choose another name, move the file, or make it writable")


def _commit(transaction: _Transaction) -> None:
    renames = transaction.renames
    # In a set, the old files leave before the new ones come, so that not even a kill puts one beside the other.
    departures = [
        _Rename(name, target, transaction.cleanup.enter_context(partial_path(target.parent)))
        for name, source, target in reversed(renames)
        if len(renames) > 1 and source.is_file() and target.is_file()
    ]
    with deferring_signals(), contextlib.ExitStack() as undo:
        for name, source, target in departures + renames:
            with writing(name):
                source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()
    for folder in {rename.target.parent for rename in renames}:
        # Not every file system can sync a folder, and the files are already whole.
        with contextlib.suppress(OSError):
            system.sync(folder)
