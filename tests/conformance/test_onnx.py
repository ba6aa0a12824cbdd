"""Every case through ONNX: exported once, and run in ONNX Runtime at the case's batch size and at another."""

import dataclasses

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from caffec.export.comparison import declared_inputs
from caffec.export.onnx import export_onnx
from caffec.export.onnx.check import Session, zero_states
from tests.conformance.case import Case
from tests.conformance.engines import REFERENCE
from tests.conformance.oracle import expected_tops
from tests.conformance.runner import Runner
from tests.conformance.table import entries
from tests.conformance.trial import draw_bottoms, trial_of
from tests.reference.closeness import assert_close

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

# The only reasons for which a case may be refused, by the words of the refusal.
EXEMPT = {
    "draws random numbers": "an ONNX engine would draw other numbers, and a deploy net draws none",
    "is of type Filter": "it is a host layer, whose tops' sizes depend on the data",
    "is of type Python": "it is the user's Python code",
    "adapts its threshold by eta": "NonMaxSuppression has one threshold",
    "the net has no outputs": "an ONNX graph needs one",
}
# Cases that export, but that ONNX need not get right.
UNDEFINED = dict.fromkeys(
    ["pooling.Pooling.nan_is_kept", "pooling.Pooling.global_nan_is_kept"], "ONNX does not say how MaxPool treats a NaN"
)


def run_passes(session, export, bottoms, batch, passes):
    feed = zero_states(export, batch) | {name: np.asarray(array, np.float32) for name, array in bottoms.items()}
    for _ in range(passes):
        results = session.run(feed)
        feed |= {name: results[f"{name}_out"] for name in feed if name not in bottoms}
    return {blob: results[name] for blob, name in export.output_names.items()}


@pytest.mark.parametrize("entry", [entry for entry in entries(Case) if str(entry) not in UNDEFINED], ids=str)
def test_case_through_onnx(entry):
    trial, passes = trial_of(entry), entry.case.passes
    runner = Runner(trial, REFERENCE, probed=False)
    for key, array in trial.params.items():
        runner.net.weights.assign(runner.params[key], array)
    try:
        export = export_onnx(runner.net)
    except Diagnostic as refusal:
        assert refusal.code == "not-exportable" and any(words in refusal.message for words in EXEMPT), refusal
        return
    assert export.batch.inputs or entry.module != "recurrent", export.fixed_because
    model, axis = export.model(), export.batch
    onnx.checker.check_model(model, full_check=True)
    session = Session(model)
    declared = declared_inputs(runner.net)
    batch = axis.size_in(declared)
    # What a data layer gives is an input of the export.
    runner.forward(trial)
    inputs = {name: runner.net.last_batch[name] for name in declared}
    assert_close(run_passes(session, export, inputs, batch, passes), expected_tops(entry), "through ONNX")
    if axis.inputs and declared.keys() == trial.bottoms.keys():
        larger = draw_bottoms(entry, list(axis.shapes(declared, batch + axis.step).values()))
        expected = runner.forward(dataclasses.replace(trial, bottoms=larger))
        results = run_passes(session, export, larger, batch + axis.step, passes)
        assert_close({f"top {name}": top for name, top in results.items()}, expected, "at another batch size")
