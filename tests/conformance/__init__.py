"""The conformance suite: one table of cases, run on every engine. docs/testing.md is its manual.

Every module in `cases/` gives `CASES`, which maps a layer type to a list of `Case` and `Rejects`:

    CASES = {
        "Pooling": [
            Case("output_size_rounds_up", "pooling_param { kernel_size: 3 stride: 2 }", [distinct(2, 3, 6, 6)]),
            Rejects("zero_stride", "pooling_param { kernel_size: 2 stride: 0 }", [normal(1, 1, 4, 4)], "bad-window"),
        ],
    }

`scripts/record_conformance.py MODULE` then stores what real Caffe gives in `recordings/MODULE.npz`. A module may
also give `EXEMPT`, which maps a layer type to the reason why it has no case.

`case.py` has every field of a case, and `data.py` the kinds of input. `trial.py` makes a case into a net and its
numbers, `runner.py` runs that on an engine from `engines.py`, and `oracle.py` says what should come out.
"""

from tests.conformance.case import Case, Expected, RecordedFrom, Rejects, SameAs
from tests.conformance.data import Data, distinct, fixed, labels, literal, normal, positive, uniform

__all__ = [
    "Case",
    "Data",
    "Expected",
    "RecordedFrom",
    "Rejects",
    "SameAs",
    "distinct",
    "fixed",
    "labels",
    "literal",
    "normal",
    "positive",
    "uniform",
]
