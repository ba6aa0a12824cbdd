"""Reads the records of an LMDB's data file, which is a B+ tree of pages.

The lmdb package cannot serve here. It lets a process open a file only once, so a script could not use the database
that its net reads. It also maps the file, and so kills the process at a missing page, while a file's length does not
tell whether one is missing: pages that were freed before they were written are left off its end.
"""

import bisect
import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from caffec import system

_MAGIC = struct.pack("<I", 0xBEEFC0DE)
# The magic number, version and page size; the main tree's flags, depth, record count and root; the last page and
# the transaction.
_META = struct.Struct("<4sI16xI44x4xHH24xQQQQ")
# The end of a page's header: its flags, and the end of its table of nodes.
_PAGE = struct.Struct("<HH2x")
# A value's size, flags and the key's size. In a branch, the first two are the number of a page.
_NODE = struct.Struct("<IHH")
_PAGE_NUMBER = struct.Struct("<Q")

_BRANCH_PAGE, _LEAF_PAGE = 1, 2
_OVERFLOW_NODE, _DUPLICATES_NODE = 1, 4
_REVERSE_KEYS, _INTEGER_KEYS = 2, 8
_MAX_DEPTH = 32
_MAX_ATTEMPTS = 100


class _Format(NamedTuple):
    header_size: int
    # Where in a page its offsets count from.
    origin: int
    key_alignment: int


# By the version in the file: those of LMDB 0.9 and 1.0.
_FORMATS = {1: _Format(16, 0, 1), 3: _Format(24, 24, 2)}


class _Meta(NamedTuple):
    magic: bytes
    version: int
    page_size: int
    flags: int
    depth: int
    records: int
    root: int
    last_page: int
    transaction: int


# A key; its value's size; flags; and where in the page the value, or the number of the value's first page, lies.
_Node = tuple[bytes, int, int, int]


class LmdbFile:
    """Each read sees the latest commit. A damaged file raises OSError."""

    size: int | None

    def __init__(self, folder: Path) -> None:
        file = (folder / "data.mdb").open("rb", buffering=0)
        weakref.finalize(self, file.close)
        self._file = file.fileno()
        head = system.read_at(self._file, 256, 0)
        for version, self._format in _FORMATS.items():
            if head.startswith(_MAGIC + struct.pack("<I", version), self._format.header_size):
                break
        else:
            raise OSError("data.mdb is not the file of a 64-bit LMDB 0.9 or 1.0")
        self._page_size = self._meta_at(0).page_size
        if not 256 <= self._page_size <= 65536:
            raise _damaged()
        meta = self._meta()
        self.size = meta.records
        if os.fstat(self._file).st_size < (meta.last_page + 1) * self._page_size:
            self._check_complete(meta)

    def count(self) -> int:
        return self._meta().records

    def key(self, index: int) -> bytes:
        for page, offsets in self._leaves(self._meta(), None):
            if index < len(offsets):
                return self._key(page, offsets[index])
            index -= len(offsets)
        raise _damaged()

    def keys(self) -> list[bytes]:
        leaves = self._leaves(self._meta(), None)
        return [key for page, offsets in leaves for key, _, _, _ in self._nodes(page, offsets)]

    def read(self, after: bytes | None, count: int) -> list[tuple[bytes, bytes]]:
        # With no lock to protect them, a commit's pages may be reused once two more have followed it.
        for _ in range(_MAX_ATTEMPTS):
            meta = self._meta()
            try:
                records = self._records(meta, after, count)
            except OSError:
                if self._meta() == meta:
                    raise
            else:
                if self._meta().transaction - meta.transaction in (0, 1):
                    return records
        raise OSError("it is being written faster than a batch can be read")

    def _bytes(self, offset: int, size: int) -> bytes:
        data = system.read_at(self._file, size, offset) if offset < 2**62 else b""
        if len(data) < size:
            raise OSError("data.mdb is cut short; copy it again")
        return data

    def _meta_at(self, offset: int) -> _Meta:
        return _Meta(*_META.unpack(self._bytes(offset + self._format.header_size, _META.size)))

    def _meta(self) -> _Meta:
        """The first two pages take turns to describe the latest commit."""
        meta = max(self._meta_at(0), self._meta_at(self._page_size), key=lambda meta: meta.transaction)
        if meta.magic != _MAGIC or meta.depth > _MAX_DEPTH:
            raise _damaged()
        return meta

    def _check_complete(self, meta: _Meta) -> None:
        for page, offsets in self._leaves(meta, None):
            for _, size, flags, place in self._nodes(page, offsets):
                if flags & _OVERFLOW_NODE:
                    self._bytes(self._overflow_offset(page, place) + size - 1, 1)

    def _records(self, meta: _Meta, after: bytes | None, count: int) -> list[tuple[bytes, bytes]]:
        records: list[tuple[bytes, bytes]] = []
        for page, offsets in self._leaves(meta, after):
            for key, size, flags, place in self._nodes(page, offsets[: count - len(records)]):
                if flags & _DUPLICATES_NODE:
                    raise OSError("it has several values under one key")
                if flags & _OVERFLOW_NODE:
                    records.append((key, self._bytes(self._overflow_offset(page, place), size)))
                else:
                    records.append((key, page[place : place + size]))
            if len(records) == count:
                break
        return records

    def _leaves(self, meta: _Meta, after: bytes | None) -> Iterator[tuple[bytes, tuple[int, ...]]]:
        """Each leaf, with the offsets of those of its nodes that follow a key."""
        return self._descend(meta, meta.root, meta.depth, after) if meta.depth else iter(())

    def _descend(
        self, meta: _Meta, number: int, depth: int, after: bytes | None
    ) -> Iterator[tuple[bytes, tuple[int, ...]]]:
        page = self._bytes(number * self._page_size, self._page_size)
        header_size, origin, _ = self._format
        flags, end = _PAGE.unpack_from(page, header_size - _PAGE.size)
        is_branch = depth > 1
        expected = (number, _BRANCH_PAGE if is_branch else _LEAF_PAGE)
        found = (*_PAGE_NUMBER.unpack_from(page), flags & (_BRANCH_PAGE | _LEAF_PAGE))
        if found != expected or not header_size <= origin + end <= len(page):
            raise _damaged()
        offsets = struct.unpack_from(f"<{(origin + end - header_size) // 2}H", page, header_size)
        if after is not None:
            # Such keys are compared from their last byte. A branch's first node has no key.
            way = -1 if meta.flags & (_REVERSE_KEYS | _INTEGER_KEYS) else 1
            passed = bisect.bisect(offsets, after[::way], is_branch, key=lambda at: self._key(page, at)[::way])
            offsets = offsets[passed - is_branch :]
        if not is_branch:
            yield page, offsets
            return
        for _, low, high, _ in self._nodes(page, offsets):
            yield from self._descend(meta, low | high << 32, depth - 1, after)
            after = None

    def _nodes(self, page: bytes, offsets: Sequence[int]) -> Iterator[_Node]:
        _, origin, alignment = self._format
        unpack, header_size = _NODE.unpack_from, _NODE.size
        try:
            for offset in offsets:
                size, flags, key_size = unpack(page, origin + offset)
                end = origin + offset + header_size + key_size
                yield page[end - key_size : end], size, flags, end + key_size % alignment
        except struct.error:
            raise _damaged() from None

    def _key(self, page: bytes, offset: int) -> bytes:
        [(key, _, _, _)] = self._nodes(page, [offset])
        return key

    def _overflow_offset(self, page: bytes, place: int) -> int:
        """Where in the file a value lies that has pages of its own."""
        number = int.from_bytes(page[place : place + _PAGE_NUMBER.size], "little")
        return number * self._page_size + self._format.header_size


def _damaged() -> OSError:
    return OSError("data.mdb is damaged")
