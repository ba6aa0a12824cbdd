"""Writes a new LMDB or LevelDB, which appears under its name only once it is complete."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from caffec.diagnostics import Diagnostic, quoted
from caffec.formats.files import FilePath
from caffec.registry import Registry
from caffec.runtime.data.databases import Record, import_plyvel

_COMMIT_BYTES = 16 << 20
_Commit = Callable[[list[Record]], None]


class DatabaseWriter:
    def __init__(self, commit: _Commit) -> None:
        self.count = 0
        self._commit = commit
        self._pending: list[Record] = []
        self._pending_bytes = 0

    def put(self, key: str, value: bytes) -> None:
        self._pending.append((os.fsencode(key), value))
        self._pending_bytes += len(value)
        self.count += 1
        if self._pending_bytes >= _COMMIT_BYTES:
            self.flush()

    def flush(self) -> None:
        self._commit(self._pending)
        self._pending, self._pending_bytes = [], 0


@contextmanager
def _lmdb(folder: str) -> Iterator[_Commit]:
    import lmdb

    def commit(records: list[Record]) -> None:
        for key, _ in records:
            if len(key) > environment.max_key_size():
                limit = environment.max_key_size()
                raise OSError(f"the key {quoted(os.fsdecode(key))} is longer than LMDB's {limit} bytes")
        while True:
            try:
                with environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(records)
                return
            except lmdb.MapFullError:
                environment.set_mapsize(2 * environment.info()["map_size"])

    try:
        with lmdb.open(folder, map_size=4 * _COMMIT_BYTES, sync=False, mode=0o775) as environment:
            yield commit
            environment.sync(True)
    except lmdb.Error as error:
        raise OSError(str(error)) from None


@contextmanager
def _leveldb(folder: str) -> Iterator[_Commit]:
    plyvel = import_plyvel()

    def commit(records: list[Record]) -> None:
        with database.write_batch(sync=True) as batch:
            for key, value in records:
                batch.put(key, value)

    try:
        with plyvel.DB(folder, create_if_missing=True) as database:
            yield commit
    except plyvel.Error as error:
        raise OSError(str(error)) from None


_backends: Registry[Callable[[str], AbstractContextManager[_Commit]]] = Registry("database backend")
_backends.add("lmdb", _lmdb)
_backends.add("leveldb", _leveldb)


@contextmanager
def create_database(path: FilePath, backend: str = "lmdb") -> Iterator[DatabaseWriter]:
    """A writer for a database that must not exist yet. If the block raises, nothing is left behind."""
    target = Path(path)
    open_backend = _backends.get(backend.lower())
    if os.path.lexists(target):
        raise Diagnostic(
            "database-exists", f"{quoted(str(path))} already exists", help="remove it or choose another name"
        )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as aside:
            folder = os.path.join(aside, "database")
            with open_backend(folder) as commit:
                writer = DatabaseWriter(commit)
                yield writer
                writer.flush()
            # This fails, and replaces nothing, if another database has appeared meanwhile.
            os.rename(folder, target)
    except OSError as error:
        message = f"cannot write the database {quoted(str(path))}: {error.strerror or error}"
        raise Diagnostic("cannot-write", message) from None
