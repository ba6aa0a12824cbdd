"""Compiled kernels and tuning results on disk. A missing, damaged or unwritable cache only costs time."""

import contextlib
import hashlib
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
    # The digest tells a reader that an entry is not whole, so writers need no lock and no temporary file.
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with path.open("xb") as file:
            on_failure.callback(path.unlink)
            file.write(_digest(path, content) + b"\n" + content)
        on_failure.pop_all()
    return content


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).hexdigest().encode()
