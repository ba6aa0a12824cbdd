"""The cases of `recorded_cases.py`, in float64 and in float32."""

import re

import pytest

from caffec.diagnostics import Diagnostic
from tests.conformance import Case, Rejects
from tests.conformance.engines import ENGINES, REFERENCE
from tests.conformance.oracle import expected_results
from tests.conformance.runner import Runner, full_results
from tests.conformance.table import Entry
from tests.conformance.trial import build, draw_bottoms, net_text, trial_of
from tests.forks.recorded_cases import CASES
from tests.reference.closeness import assert_close

[FLOAT32] = [engine for engine in ENGINES if engine.name == "reference32"]


def entries(kind):
    return [Entry("forks", group, case) for group, cases in CASES.items() for case in cases if isinstance(case, kind)]


@pytest.mark.parametrize("entry", entries(Case), ids=str)
def test_gives_what_was_recorded(entry, caplog):
    trial, expected = trial_of(entry), expected_results(entry)
    assert set(re.findall(r"warning\[(.+?)\]", caplog.text)) == set(entry.case.warns)
    assert_close(full_results(Runner(trial, FLOAT32), trial), expected, "float32")


@pytest.mark.parametrize("entry", entries(Rejects), ids=str)
def test_rejection(entry):
    with pytest.raises(Diagnostic) as caught:
        build(net_text(entry), entry.case.phase, REFERENCE).forward(draw_bottoms(entry))
    assert caught.value.code == entry.case.error, caught.value
    assert entry.case.mentions in caught.value.message and caught.value.span is not None
