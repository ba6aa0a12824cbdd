"""What the SSD fork gave for the experiments of `experiments.py`."""

import collections
import os
from pathlib import Path

import numpy as np
import pytest

import caffe
from tests.reference.closeness import assert_close
from tests.ssd import experiments

RECORDED = collections.defaultdict(dict)
with np.load(os.environ.get("CAFFEC_TEST_SSD_RECORDING") or Path(__file__).with_name("recorded.npz")) as file:
    for key, array in file.items():
        kind, seed, name = key.split("/")
        RECORDED[kind, int(seed)][name] = array


@pytest.mark.parametrize(("kind", "seed"), RECORDED)
def test_experiment(kind, seed):
    if kind == "mean_precision":
        caffe.init_log()
    results, expected = experiments.run(kind, seed), RECORDED[kind, seed]
    assert results.keys() == expected.keys()
    for name, array in results.items():
        if array.dtype.kind == "U":
            assert array.tolist() == expected[name].tolist()
        else:
            assert_close({name: array}, expected, kind)
