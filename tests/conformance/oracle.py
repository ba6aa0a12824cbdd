"""What a case should give, named as `runner.py` names results.

Anything else that can run a net, such as an exported model, is checked by giving it `trial.prototxt()`,
`trial.params` and `trial.bottoms` of `trial_of(entry)`, and comparing its outputs with `expected_tops(entry)`.
"""

import functools
from pathlib import Path

import numpy as np

from tests.conformance.case import Expected, RecordedFrom
from tests.conformance.engines import REFERENCE
from tests.conformance.recording import recorded_results
from tests.conformance.runner import Runner, full_results
from tests.conformance.trial import reshaped_trial_of, trial_of
from tests.reference.closeness import assert_close


@functools.lru_cache(4)
def expected_results(entry):
    trial, expected = trial_of(entry), entry.case.expected
    if not isinstance(expected, Expected):
        return recorded_results(trial)
    if isinstance(expected, RecordedFrom):
        return _checked_against_fork(trial)
    assert expected.tops is not None or expected.check, "an `Expected` needs tops or a check"
    results = full_results(Runner(trial, REFERENCE), trial)
    given = [np.float64(array) for array in (*trial.bottoms.values(), *trial.params.values())]
    tops = [f"top {name}" for name in trial.outputs]
    if expected.check:
        expected.check(*(results[name] for name in tops), *given)
    stated = _stated(expected.tops, tops, given)
    gradients = [*(f"diff {name}" for name in trial.differentiable), *(f"gradient {key}" for key in trial.learnable)]
    # A loss top's gradient is taken to be 1.
    top_diffs = [np.float64(trial.probes.get(name, 1.0)) for name in trial.outputs]
    stated |= _stated(expected.gradients, gradients, [*top_diffs, *given])
    if stated:
        assert_close({name: results[name] for name in stated}, stated, "the reference engine")
    return results | stated


def _checked_against_fork(trial):
    results, prefix = full_results(Runner(trial, REFERENCE), trial), f"{trial.entry.name}/"
    with np.load(Path(__file__).with_name("fork_results.npz")) as stored:
        recorded = {key.removeprefix(prefix): stored[key] for key in stored.files if key.startswith(prefix)}
    assert recorded.keys() == results.keys() - {"loss"}
    assert_close({name: results[name] for name in recorded}, recorded, "the reference engine")
    return results | recorded


def expected_tops(entry):
    return {name: expected_results(entry)[f"top {name}"] for name in trial_of(entry).outputs}


@functools.lru_cache(4)
def expected_after_reshape(entry):
    """From a reference net that has run at no other shape."""
    return full_results(Runner(trial_of(entry), REFERENCE), reshaped_trial_of(entry))


def _stated(statement, names, arguments):
    if statement is None:
        return {}
    arrays = statement(*arguments) if callable(statement) else statement
    arrays = arrays if isinstance(arrays, list | tuple) else [arrays]
    return {name: np.asarray(array, np.float64) for name, array in zip(names, arrays, strict=True)}
