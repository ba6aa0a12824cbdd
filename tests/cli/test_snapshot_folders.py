"""`--snapshot latest`, and `test` over a folder."""

import re
import shutil
from pathlib import Path

import pytest

from tests.training import samples
from tests.training.samples import FIXED, assert_equal, caffec, stored_weights

SEEDED = FIXED + " momentum: 0.9 random_seed: 1 max_iter: 12"


def test_a_requeued_job_starts_afresh_and_then_goes_on(capsys):
    assert caffec(f"train -O0 --solver {samples.write_solver(SEEDED, prefix='start')} --iterations 1") == 0
    whole = f"train -O0 --solver {samples.write_solver(SEEDED, prefix='whole')} --weights start_iter_1.caffemodel"
    assert caffec(whole) == 0
    samples.write_solver(SEEDED, prefix="run[1]")
    # Another run's, whose prefix starts with this one's.
    shutil.copy("start_iter_1.solverstate", "run[1]_iter_5_iter_99.solverstate")
    for stop, said in [(9, "starts afresh"), (10, "from run[1]_iter_9."), (12, "from run[1]_iter_10.")]:
        assert caffec(f"{whole} --snapshot latest --iterations {stop}") == 0
        assert said in capsys.readouterr().err
    assert_equal(stored_weights("run[1]_iter_12.caffemodel"), stored_weights("whole_iter_12.caffemodel"))


@pytest.mark.parametrize("word", ["latest", "run_iter_2.solverstate"])
def test_a_state_in_hdf5_is_found(word, capsys):
    command = f"train -O0 --solver {samples.write_solver(SEEDED + ' snapshot_format: HDF5')} --iterations"
    assert caffec(f"{command} 2") == caffec(f"{command} 3 --snapshot {word}") == 0
    assert "Resuming from run_iter_2.solverstate.h5" in capsys.readouterr().err


@pytest.fixture
def snapshots():
    Path("out").mkdir()
    solver = samples.write_solver(SEEDED + " snapshot: 4", samples.CLASSIFIER, "out/run")
    assert caffec(f"train -O0 --solver {solver}") == 0
    Path("out/cut.caffemodel").write_bytes(Path("out/run_iter_4.caffemodel").read_bytes()[:-9])


@pytest.mark.parametrize(
    ("flag", "column", "falling"), [("", "accuracy", 1), ("loss", "loss", 0), ("max:loss", "loss", 1)]
)
def test_snapshots_are_ranked_on_the_same_batches(snapshots, flag, column, falling, capsys):
    command = "test -O0 --model net.prototxt --iterations 3 --weights out"
    assert caffec(f"{command} --rank_by={flag}") == 0
    printed = capsys.readouterr()
    header, *rows = (line.split() for line in printed.out.splitlines())
    assert header[1] == column and len(rows) == 3 and "cut.caffemodel" in printed.err
    values = [float(row[1]) for row in rows]
    assert values == sorted(values, reverse=falling)
    for row in rows:
        assert caffec(command + row[-1].removeprefix("out")) == 0
        assert re.search(rf"\] {column} = (\S+)", capsys.readouterr().err)[1] == row[1]
