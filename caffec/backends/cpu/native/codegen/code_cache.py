"""Object code on disk. A missing, damaged or unwritable cache only costs time."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    return platformdirs.user_cache_path("caffec") / "cpu"


def read(key: str) -> bytes | None:
    try:
        entry = (folder() / key).read_bytes()
    except OSError:
        return None
    code = entry[_DIGEST_SIZE:]
    return code if entry[:_DIGEST_SIZE] == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    """Written aside and renamed, so that a reader never sees part of an entry and writers need no lock."""
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as aside:
            Path(aside, key).write_bytes(_digest(key, code) + code)
            os.replace(Path(aside, key), folder() / key)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
