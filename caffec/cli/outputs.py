"""Checks on the files that a command is told to write."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from caffec.diagnostics import Diagnostic, quoted


def suffix_of(path: str, *allowed: str) -> str:
    """The suffix, which chooses the format."""
    suffix = Path(path).suffix.lower()
    if suffix not in allowed:
        advice = f"end its name in {', '.join(allowed[:-1])} or {allowed[-1]}"
        raise Diagnostic("usage", f"cannot tell in which format to write {quoted(path)}", help=advice)
    return suffix


def refuse_to_overwrite(targets: Iterable[str | Path], sources: Sequence[str]) -> None:
    """Refuse, before any work is done, a target that is one of the sources or is write-protected."""
    from caffec.formats.atomic import check_replaceable

    for target in filter(os.path.exists, targets):
        for source in filter(os.path.exists, sources):
            if os.path.samefile(source, target):
                message = f"the output would overwrite {quoted(source)}"
                raise Diagnostic("usage", message, help="name another file with -o")
        check_replaceable(target)
