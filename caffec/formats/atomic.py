"""Writing a file so that its name never holds half of it."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from caffec.diagnostics import Diagnostic, quoted


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, which becomes `path` if all goes well. If not, `path` is kept."""
    try:
        target = Path(path)
        if target.is_char_device() or target.is_fifo():
            # Such as /dev/stdout: there is nothing to keep whole, and a rename would destroy it.
            yield target
            return
        target = Path(os.path.realpath(target))
        # Hidden, so that scripts looking for the newest snapshot skip it. Some writers go by the suffix.
        temporary = target.parent / f".partial-{os.urandom(6).hex()}{target.suffix}"
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            _sync(temporary)
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        no_folder = not os.path.isdir(Path(path).parent)
        help = "create its folder first" if no_folder else None
        raise Diagnostic("cannot-write", f"cannot write {quoted(os.fspath(path))}: {reason}", help=help) from error
    # Not every file system can sync a folder, and the file is already whole.
    with contextlib.suppress(OSError):
        _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
