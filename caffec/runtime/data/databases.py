"""Reads LMDB and LevelDB folders in key order, without writing to them."""

import itertools
import os
import shutil
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from caffec.diagnostics import Diagnostic, quoted

Record = tuple[bytes, bytes]


class Database(ABC):
    """An open database. It is closed when the last of its readers is dropped."""

    # What the library raises about a damaged file.
    error: type[Exception]
    # None where counting would mean reading everything.
    size: int | None = None

    @abstractmethod
    def records(self, skip: int = 0) -> Iterator[Record]:
        """Keys and values in bytewise key order, after the first `skip`."""

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...


class _Lmdb(Database):
    def __init__(self, folder: Path) -> None:
        import lmdb

        self.error = lmdb.Error
        try:
            # Without a lock, nothing is written and read-only folders work.
            self._environment = lmdb.open(str(folder), readonly=True, lock=False, create=False)
        except lmdb.Error as error:
            in_use = "already open" in str(error)
            help = "close() the script's own lmdb environment first" if in_use else None
            raise _unreadable(folder, error, help) from None
        statistics = self._environment.stat()
        self.size = statistics["entries"]
        # The file is mapped, so reading past its end would kill the process.
        needed = (self._environment.info()["last_pgno"] + 1) * statistics["psize"]
        if (folder / "data.mdb").stat().st_size < needed:
            self._environment.close()
            raise _unreadable(folder, f"data.mdb is cut short of its {needed} bytes", "copy it again")

    def records(self, skip: int = 0) -> Iterator[Record]:
        cursor = self._environment.begin().cursor()
        if next(itertools.islice(cursor.iternext(values=False), skip, None), None) is None:
            return iter(())
        return iter(cursor.iternext())

    def count(self) -> int:
        return self.size or 0

    def close(self) -> None:
        self._environment.close()


class _LevelDb(Database):
    """LevelDB locks and rewrites any folder it opens, so it gets a stand-in that links to the tables."""

    def __init__(self, folder: Path) -> None:
        plyvel = import_plyvel()
        self.error = plyvel.Error
        stand_in = Path(tempfile.mkdtemp(prefix="caffec-leveldb-"))
        opened: list[Any] = []
        self._cleanup = weakref.finalize(self, _remove_stand_in, stand_in, opened, os.getpid())
        for file in folder.iterdir():
            if file.suffix in (".ldb", ".sst"):
                (stand_in / file.name).symlink_to(file.resolve())
            elif file.suffix == ".log" or file.name.startswith(("CURRENT", "MANIFEST-")):
                shutil.copyfile(file, stand_in / file.name)
        try:
            self._database = plyvel.DB(str(stand_in), paranoid_checks=True, max_open_files=100)
        except plyvel.Error as error:
            raise _unreadable(folder, str(error).replace(str(stand_in), str(folder))) from None
        opened.append(self._database)
        self._iterators: set[Any] = set()

    def _scan(self, **options: bool) -> Iterator[Any]:
        # plyvel crashes if the collector frees an open iterator after its database, so none is left to it.
        iterator = self._database.iterator(verify_checksums=True, fill_cache=False, **options)
        self._iterators.add(iterator)
        try:
            yield from iterator
        finally:
            iterator.close()
            self._iterators.remove(iterator)

    def records(self, skip: int = 0) -> Iterator[Record]:
        return itertools.islice(self._scan(), skip, None)

    def count(self) -> int:
        if self.size is None:
            self.size = sum(1 for _ in self._scan(include_value=False))
        return self.size

    def close(self) -> None:
        self._cleanup()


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


_MARKER_FILES: dict[str, type[_Lmdb | _LevelDb]] = {"data.mdb": _Lmdb, "CURRENT": _LevelDb}

# The lmdb package refuses to open one file twice in a process, so its readers share by device and inode.
_shared: "dict[object, tuple[Database, weakref.WeakSet[DatabaseReader]]]" = {}
_sharing = threading.Lock()


def _close_unused() -> None:
    # The collector may call this anywhere, even under the lock. What is missed then goes next time.
    if _sharing.acquire(blocking=False):
        try:
            for identity, (database, readers) in list(_shared.items()):
                if not list(readers):
                    del _shared[identity]
                    database.close()
        finally:
            _sharing.release()


def _open(folder: Path, reader: "DatabaseReader") -> Database:
    if not folder.exists():
        raise Diagnostic(
            "missing-database",
            f"the database {quoted(str(folder))} does not exist",
            help=None if folder.is_absolute() else f"the path is relative to {quoted(os.getcwd())}",
        )
    for name, kind in _MARKER_FILES.items():
        if (folder / name).is_file():
            status = (folder / name).stat()
            identity = (status.st_dev, status.st_ino) if kind is _Lmdb else object()
            with _sharing:
                if identity not in _shared:
                    _shared[identity] = (kind(folder), weakref.WeakSet())
                database, readers = _shared[identity]
                readers.add(reader)
            weakref.finalize(reader, _close_unused)
            return database
    help = f"give its folder, {quoted(str(folder.parent))}" if folder.name in _MARKER_FILES else None
    raise _unreadable(folder, "it is not a folder that holds an LMDB (data.mdb) or a LevelDB (CURRENT)", help)


class DatabaseReader:
    """Reads a database of either format. Record numbers past the end wrap around."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._database = _open(Path(path), self)
        except OSError as error:
            raise _unreadable(path, error.strerror) from None
        self._cursor: Iterator[Record] = iter(())
        # The number of the record that the cursor gives next, and the process that the cursor belongs to.
        self._place: tuple[int, int] | None = None
        if next(iter(self), None) is None:
            raise Diagnostic("empty-database", f"the database {quoted(path)} holds no records")

    @property
    def size(self) -> int | None:
        return self._database.size

    def __iter__(self) -> Iterator[Record]:
        try:
            yield from self._database.records()
        except self._database.error as error:
            raise _unreadable(self.path, error) from None

    def read(self, start: int, count: int) -> list[Record]:
        """Consecutive records. It is fast if `start` is where the last read ended."""
        place, self._place = self._place, None
        try:
            if place != (start, os.getpid()):
                self._cursor = self._database.records(start % self._database.count() if start else 0)
            records = list(itertools.islice(self._cursor, count))
            while len(records) < count:
                self._cursor = self._database.records()
                records += itertools.islice(self._cursor, count - len(records))
        except self._database.error as error:
            raise _unreadable(self.path, error) from None
        self._place = (start + count, os.getpid())
        return records
