"""Compiled kernels and tuning results on disk. A missing, damaged or unwritable cache only costs time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("caffec")


def cached(identity: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave when it was last called for this identity, which must name all that it depends on."""
    path = folder() / hashlib.sha256(identity.encode()).hexdigest()
    with contextlib.suppress(OSError):
        digest, _, content = path.read_bytes().partition(b"\n")
        if digest == _digest(path, content):
            return content
    content = make()
    # Written aside and renamed, so that a reader never sees part of an entry and writers need no lock.
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as aside:
            Path(aside, path.name).write_bytes(_digest(path, content) + b"\n" + content)
            os.replace(Path(aside, path.name), path)
    return content


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).hexdigest().encode()
