"""Every case on every engine."""

import re

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from tests.conformance.case import Case, Rejects
from tests.conformance.data import normal
from tests.conformance.engines import ENGINES, REFERENCE
from tests.conformance.oracle import expected_after_reshape, expected_results
from tests.conformance.runner import Runner, full_results, fused_runner
from tests.conformance.table import entries
from tests.conformance.trial import build, draw_bottoms, net_text, reshaped_trial_of, trial_of
from tests.reference.closeness import assert_close

STEP = 1e-6


def on_engines(kind):
    """Grouped by case, so that what is worked out for one engine serves the next."""
    table = entries(kind)
    firsts = {(entry.module, entry.group): entry for entry in reversed(table)}.values()
    return [
        pytest.param(entry, engine, id=f"{entry}-{engine.name}")
        for entry in table
        for engine in ENGINES
        if not engine.sampled or (kind is Case and entry in firsts)
    ]


def require(engine):
    if reason := engine.missing():
        pytest.skip(reason)


@pytest.mark.parametrize(("entry", "engine"), on_engines(Case))
def test_case(entry, engine, caplog):
    require(engine)
    case, trial, expected = entry.case, trial_of(entry), expected_results(entry)
    if case.top_shapes is not None:
        assert [expected[f"top {name}"].shape for name in trial.outputs] == list(case.top_shapes)

    caplog.clear()
    runner = Runner(trial, engine)
    assert set(re.findall(r"warning\[(.+?)\]", caplog.text)) == set(case.warns)

    results = full_results(runner, trial)
    assert_close(results, expected, "forward, then backward")
    if case.backward and not engine.sampled:
        assert_close(fused_runner(trial, engine).accumulate(trial), expected, "forward and backward as one program")
        # Only inference folds weights.
        if case.phase == "TEST":
            assert_close(runner.forward(trial), expected, "forward alone")
    if case.backward and engine.options.dtype == "float64" and not case.not_smooth:
        check_finite_differences(runner, trial, results)
    if engine is not REFERENCE and (reshaped := reshaped_trial_of(entry)):
        assert_close(full_results(runner, reshaped), expected_after_reshape(entry), "after a reshape")


def check_finite_differences(runner, trial, results):
    """Along one random direction for each bottom and param."""
    gradients = {name: results[f"diff {name}"] for name in trial.differentiable}
    moving = [key for key in trial.learnable if runner.params[key].lr_mult or trial.entry.case.force_backward]
    gradients |= {key: results[f"gradient {key}"] for key in moving}
    for name, gradient in gradients.items():
        direction = np.float64(normal().array(f"direction/{name}", gradient.shape))
        above, below = (runner.objective(trial, name, step * direction) for step in (STEP, -STEP))
        rounding = 1e-14 * max(abs(above), 1) / STEP
        slope = pytest.approx((above - below) / (2 * STEP), abs=1e-5 * np.linalg.norm(gradient) + rounding)
        assert np.sum(gradient * direction) == slope, f"the gradient of {name} against a finite difference"


@pytest.mark.parametrize(("entry", "engine"), on_engines(Rejects))
def test_rejection(entry, engine):
    require(engine)
    with pytest.raises(Diagnostic) as caught:
        build(net_text(entry), entry.case.phase, engine).forward(draw_bottoms(entry))
    assert caught.value.code == entry.case.error, caught.value
    assert entry.case.mentions in caught.value.message
    assert caught.value.span is not None
