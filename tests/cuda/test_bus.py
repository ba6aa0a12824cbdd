"""What crosses between the host and the GPU in a steady step of a net with a Python layer."""

from collections import Counter

import pytest

import caffe
from caffec.ir.layout import round_up
from caffec.ir.options import Options
from tests.cuda.host_gpu.machine import machine
from tests.cuda.test_training import patient_loader
from tests.data.conftest import _in_a_scratch_folder
from tests.parallel.launching import SEEDED, python_layer
from tests.training import samples
from tests.training.samples import dense, small_data

__all__ = ["_in_a_scratch_folder", "patient_loader", "small_data"]

# In bytes: a batch's pixels, the places of its crops, its mean and its labels, each in whole vectors.
BATCH = sum(round_up(size, 16) for size in (3 * 36, 3 * 3 * 4, 4, 3 * 4))
# Each unlike any other blob's: the labels, and the blobs "own" and "early".
LABELS, OWN, EARLY = 3 * 4, 3 * 7 * 4, 3 * 11 * 4
SCALAR, MAX_SCALARS = 4, 8
# The bottom comes down and the top goes up; then the top's gradient comes down and the bottom's goes up.
EXPECTED = Counter({("up", BATCH): 1, ("down", OWN): 2, ("up", OWN): 2})
RESIZES = "reshape 0 1"


def net(settings, bypass=False):
    before = samples.data("TRAIN", 3) + samples.BODY + dense("early", "second", 11) + dense("own", "early", 7)
    after = python_layer("Halve", "own", "middle", settings) + dense("late", "middle", 11)
    if bypass:
        after += 'layer { name: "sum" type: "Eltwise" bottom: "early" bottom: "late" top: "sum" }'
    return before + after + dense("score", "sum" if bypass else "late", 4) + samples.HEAD.replace('"second"', '"score"')


@pytest.fixture(params=["command", "pycaffe"])
def crossing(request, host_gpu, patient_loader):
    """Gives the transfers of a net's fifth step, but for its few scalars."""

    def count(text):
        if request.param == "command":
            solver = samples.make_solver(SEEDED, text, options=Options("cuda"))
            request.addfinalizer(solver.close)
        else:
            caffe.set_mode_gpu()
            request.addfinalizer(caffe.set_mode_cpu)
            solver = caffe.get_solver(samples.write_solver(SEEDED, text))
        for _ in range(5):
            machine.transfers.clear()
            solver.step(1)
        transfers = Counter(machine.transfers)
        assert transfers.pop(("up", SCALAR)) + transfers.pop(("down", SCALAR)) <= MAX_SCALARS
        return transfers

    return count


@pytest.mark.parametrize("bypass", [False, True])
def test_only_the_python_layer_s_own_blobs_cross(crossing, bypass):
    assert crossing(net("", bypass)) == EXPECTED


def test_the_tape_stays_when_its_tops_change_shape(crossing):
    assert crossing(net(RESIZES)) == EXPECTED + Counter({("up", LABELS): 1})


def test_a_blob_that_bypasses_such_a_layer_crosses_too_but_not_its_gradient(crossing):
    more = Counter({("up", LABELS): 1, ("down", EARLY): 1, ("up", EARLY): 1})
    assert crossing(net(RESIZES, bypass=True)) == EXPECTED + more
