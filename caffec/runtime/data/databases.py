"""Reads LMDB and LevelDB folders in key order, without writing to them."""

import functools
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from caffec.diagnostics import Diagnostic, escape_in, quoted
from caffec.runtime.data.lmdb_file import LmdbFile

Record = tuple[bytes, bytes]

_RECORDS_PER_READ = 16
_MAX_BOOKMARKS = 1024


class _Database(Protocol):
    """It is closed when it is dropped, and raises OSError about a damaged file."""

    # None where counting would mean reading everything.
    size: int | None

    def count(self) -> int: ...

    def key(self, index: int) -> bytes: ...

    def keys(self) -> list[bytes]: ...

    def read(self, after: bytes | None, count: int) -> list[Record]:
        """At most `count` records, from the first or from the one that follows a key."""


class _LevelDb:
    """LevelDB locks and rewrites any folder it opens, so it gets a stand-in that links to the tables."""

    size: int | None = None

    def __init__(self, folder: Path) -> None:
        plyvel = import_plyvel()
        self._error = plyvel.Error
        stand_in = Path(tempfile.mkdtemp(prefix="caffec-leveldb-"))
        opened: list[Any] = []
        weakref.finalize(self, _remove_stand_in, stand_in, opened, os.getpid())
        for file in folder.iterdir():
            if file.suffix in (".ldb", ".sst"):
                (stand_in / file.name).symlink_to(file.resolve())
            elif file.suffix == ".log" or file.name.startswith(("CURRENT", "MANIFEST-")):
                shutil.copyfile(file, stand_in / file.name)
        try:
            self._database = plyvel.DB(str(stand_in), paranoid_checks=True, max_open_files=100)
        except plyvel.Error as error:
            raise OSError(str(error).replace(str(stand_in), str(folder))) from None
        opened.append(self._database)

    @contextmanager
    def _scan(self, **options: object) -> Iterator[Iterator[Any]]:
        try:
            with self._database.iterator(verify_checksums=True, fill_cache=False, **options) as iterator:
                yield iterator
        except self._error as error:
            raise OSError(str(error)) from None

    def count(self) -> int:
        if self.size is None:
            with self._scan(include_value=False) as keys:
                self.size = sum(1 for _ in keys)
        return self.size

    def key(self, index: int) -> bytes:
        with self._scan(include_value=False) as keys:
            return bytes(next(itertools.islice(keys, index, None)))

    def keys(self) -> list[bytes]:
        with self._scan(include_value=False) as keys:
            return list(keys)

    def read(self, after: bytes | None, count: int) -> list[Record]:
        with self._scan(start=None if after is None else after + b"\0") as records:
            return list(itertools.islice(records, count))


def _remove_stand_in(folder: Path, opened: list[Any], owner: int) -> None:
    if os.getpid() == owner:
        for database in opened:
            database.close()
        shutil.rmtree(folder, ignore_errors=True)


def import_plyvel() -> Any:
    try:
        import plyvel
    except ImportError:
        raise Diagnostic(
            "missing-extra", "LevelDB needs the package plyvel", help='pip install "caffec[leveldb]"'
        ) from None
    return plyvel


def _unreadable(folder: object, reason: object, help: str | None = None) -> Diagnostic:
    return Diagnostic("bad-database", f"cannot read the database {quoted(str(folder))}: {reason}", help=help)


_MARKER_FILES: dict[str, Callable[[Path], _Database]] = {"data.mdb": LmdbFile, "CURRENT": _LevelDb}


def _open(folder: Path) -> _Database:
    if not folder.exists():
        start = None if folder.is_absolute() else f"the path is relative to {quoted(os.getcwd())}"
        message = f"the database {quoted(str(folder))} does not exist"
        raise Diagnostic("missing-database", message, help=escape_in(str(folder)) or start)
    for name, kind in _MARKER_FILES.items():
        if (folder / name).is_file():
            return kind(folder)
    help = f"give its folder, {quoted(str(folder.parent))}" if folder.name in _MARKER_FILES else None
    raise _unreadable(folder, "it is not a folder that holds an LMDB (data.mdb) or a LevelDB (CURRENT)", help)


class DatabaseReader:
    """Reads a database of either format. Record numbers past the end wrap around."""

    def __init__(self, path: str) -> None:
        self.path = path
        with self._reading():
            self._database = _open(Path(path))
        # By the number of the record after each recent read, the last key of that read.
        self._bookmarks: dict[int, bytes] = {}
        self.read(0, 1)

    @property
    def size(self) -> int | None:
        return self._database.size

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise _unreadable(self.path, error.strerror or error) from None

    def __iter__(self) -> Iterator[Record]:
        after = None
        with self._reading():
            while records := self._database.read(after, _RECORDS_PER_READ):
                yield from records
                after = records[-1][0]

    @functools.cached_property
    def keys(self) -> list[bytes]:
        with self._reading():
            return self._database.keys()

    def pick(self, places: Sequence[int]) -> list[Record]:
        """The records at these places among the `keys`, in any order."""
        with self._reading():
            found = [self._database.read(self.keys[place - 1] if place else None, 1) for place in places]
            if not all(found):
                raise OSError("it has lost records since it was opened")
        return [record for (record,) in found]

    def read(self, start: int, count: int) -> list[Record]:
        """Consecutive records. It is fast if `start` is where a recent read ended."""
        with self._reading():
            after = self._bookmarks.get(start)
            if start and after is None:
                after = self._database.key((start - 1) % max(1, self._database.count()))
            records = self._database.read(after, count)
            while len(records) < count:
                if not (more := self._database.read(None, count - len(records))):
                    raise Diagnostic("empty-database", f"the database {quoted(self.path)} holds no records")
                records += more
        self._bookmarks[start + count] = records[-1][0]
        if len(self._bookmarks) > _MAX_BOOKMARKS:
            del self._bookmarks[next(iter(self._bookmarks))]
        return records
