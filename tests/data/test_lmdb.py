"""Our reader of LMDB files, against the lmdb package."""

import os
import random
from pathlib import Path

import lmdb
import pytest

from caffec.diagnostics import Diagnostic
from caffec.runtime.data.databases import DatabaseReader
from caffec.runtime.data.lmdb_file import LmdbFile
from tests.data import samples


def churn(environment, seed, commits=6):
    """Keys and values of many sizes, some deleted again. Gives the records that are left."""
    draws, keys = random.Random(seed), []
    for _ in range(commits):
        with environment.begin(write=True) as transaction:
            for _ in range(200):
                keys.append(draws.randbytes(draws.choice([1, 7, 8, 200, 511])))
                transaction.put(keys[-1], draws.randbytes(draws.choice([0, 5, 800, 2030, 4080, 4096, 9001])))
            for key in draws.sample(keys, 60):
                transaction.delete(key)
    with environment.begin() as transaction:
        return list(transaction.cursor())


@pytest.mark.parametrize("options", [{}, {"writemap": True}, {"lib_version": 0}, {"lib_version": 1}], ids=str)
def test_records_are_those_that_lmdb_gives(options):
    if "lib_version" in options and int(lmdb.__version__.split(".")[0]) < 3:
        pytest.skip("needs lmdb 3, which writes both formats")
    with lmdb.open("db", map_size=1 << 26, sync=False, **options) as environment:
        expected = churn(environment, seed=1)
        assert environment.stat()["depth"] >= 3
        os.mkdir("compact")
        environment.copy("compact", compact=True)
    for folder in ("db", "compact"):
        reader = DatabaseReader(folder)
        assert (list(reader), reader.size) == (expected, len(expected))
        for start in range(0, 2 * len(expected), 37):
            assert reader.read(start, 5) == (expected * 3)[start : start + 5]


def test_a_script_may_open_the_database_before_or_after_the_net():
    samples.write_arrays(samples.noise(3, 1, 2, 2))
    first = samples.data_layer()
    with lmdb.open("db") as environment:
        assert samples.labels(first) == samples.labels(samples.data_layer()) == [0, 1]
        assert environment.stat()["entries"] == 3


def test_a_reader_follows_a_writer():
    with lmdb.open("db", map_size=1 << 26, sync=False) as environment:
        churn(environment, seed=1, commits=1)
        reader = DatabaseReader("db")
        expected = churn(environment, seed=2)
        assert list(reader) == expected


def test_a_file_may_lack_its_last_pages_if_they_are_free():
    with lmdb.open("db", map_size=1 << 26) as environment:
        for first in (0, 100, 200, 300):
            with environment.begin(write=True) as transaction:
                for number in range(first, first + 100):
                    transaction.put(b"%03d" % number, bytes(12300))
                for number in range(390, first + 100):
                    transaction.delete(b"%03d" % number)
        assert os.path.getsize("db/data.mdb") < (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    assert len(list(DatabaseReader("db"))) == 390


def test_a_file_cut_short_under_a_reader_is_an_error():
    samples.write_arrays(samples.noise(100, 1, 30, 30))
    reader = DatabaseReader("db")
    os.truncate("db/data.mdb", 50_000)
    with pytest.raises(Diagnostic, match="cut short"):
        list(reader)


def test_damage_is_a_diagnostic():
    samples.write_records([bytes(size) for size in (900, 5000) * 10])
    whole, draws, refused = Path("db/data.mdb").read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        for _ in range(4):
            damaged[draws.randrange(0, len(whole), 4096) + draws.randrange(160)] = draws.randrange(256)
        Path("db/data.mdb").write_bytes(damaged)
        try:
            DatabaseReader("db").read(3, 30)
        except Diagnostic:
            refused += 1
    assert refused > 20


def test_going_back_a_few_batches_needs_no_scan(monkeypatch):
    samples.write_arrays(samples.noise(20, 1, 2, 2))
    source = samples.data_layer()
    samples.labels(source, 2)
    position, expected = source.position(), samples.labels(source, 3)
    monkeypatch.delattr(LmdbFile, "key")
    source.seek(position)
    assert samples.labels(source, 3) == expected
