"""Writes a new LMDB or LevelDB, which appears under its name only once it is complete."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from caffec.diagnostics import Diagnostic, quoted
from caffec.formats.atomic import staging, writing
from caffec.formats.files import FilePath
from caffec.registry import Registry
from caffec.runtime.data.databases import Record, import_plyvel
from caffec.system.names import decode_name, encode_name

_COMMIT_BYTES = 16 << 20
_PROBE_BYTES = 64 << 10
_Commit = Callable[[list[Record]], None]


class DatabaseWriter:
    def __init__(self, path: FilePath, commit: _Commit) -> None:
        self.count = 0
        self._path = path
        self._commit = commit
        self._pending: list[Record] = []
        self._pending_bytes = 0

    def put(self, key: str, value: bytes) -> None:
        self._pending.append((encode_name(key), value))
        self._pending_bytes += len(value)
        self.count += 1
        if self._pending_bytes >= _COMMIT_BYTES:
            self.flush()

    def flush(self) -> None:
        with writing(self._path):
            self._commit(self._pending)
        self._pending, self._pending_bytes = [], 0


@contextmanager
def _lmdb(folder: str) -> Iterator[_Commit]:
    import lmdb

    data = Path(folder, "data.mdb")

    def commit(records: list[Record]) -> None:
        for key, _ in records:
            if len(key) > environment.max_key_size():
                limit = environment.max_key_size()
                raise OSError(f"the key {quoted(decode_name(key))} is longer than LMDB's {limit} bytes")
        while True:
            try:
                with environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(records)
                return
            except lmdb.MapFullError:
                environment.set_mapsize(2 * environment.info()["map_size"])
            except lmdb.Error as error:
                raise _cause(error, data) from None

    # On Windows the lmdb package would spell the folder's name in the locale's code page.
    os.mkdir(folder, 0o775)
    size = 4 * _COMMIT_BYTES
    try:
        # Nobody else knows the folder yet, and on a full disk LMDB's mapped lock file is a SIGBUS.
        with lmdb.open(folder, map_size=size, sync=False, mode=0o775, lock=False, create=False) as environment:
            yield commit
            environment.sync(True)
            used = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    except lmdb.Error as error:
        raise _cause(error, data) from None
    # On Windows the file is as long as the map.
    if data.stat().st_size > used:
        os.truncate(data, used)
    Path(folder, "lock.mdb").touch(0o664)


def _cause(error: Exception, file: Path) -> OSError:
    """LMDB calls a short write an I/O error. One more write to the file, which is lost anyway, gives the reason."""
    try:
        with file.open("ab") as stream:
            stream.write(bytes(_PROBE_BYTES))
    except OSError as cause:
        return cause
    return _without_path(error)


def _without_path(error: Exception) -> OSError:
    """The libraries' messages end in the system's, after the name of a hidden file."""
    return OSError(os.fsdecode(error.args[0]).rpartition(": ")[2])


@contextmanager
def _leveldb(folder: str) -> Iterator[_Commit]:
    plyvel = import_plyvel()

    def commit(records: list[Record]) -> None:
        try:
            with database.write_batch(sync=True) as batch:
                for key, value in records:
                    batch.put(key, value)
        except plyvel.Error as error:
            raise _without_path(error) from None

    try:
        database = plyvel.DB(folder, create_if_missing=True)
    except plyvel.Error as error:
        raise _without_path(error) from None
    with database:
        yield commit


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
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        # The rename fails, and replaces nothing, if another database has appeared meanwhile.
        with staging(path) as folder, open_backend(str(folder)) as commit:
            writer = DatabaseWriter(path, commit)
            yield writer
            writer.flush()
