"""What real Caffe gives for each case, kept as one file for each module of cases."""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path

import numpy as np

from tests.conformance.case import Case, Expected, SameAs
from tests.conformance.runner import is_probed
from tests.conformance.table import entries
from tests.conformance.trial import Trial
from tests.reference.experiments import Experiment, run_in_caffe

FOLDER = Path(__file__).with_name("recordings")


def recorded_entries(modules):
    return [entry for entry in entries(Case, modules) if not isinstance(entry.case.expected, Expected)]


def record(real_caffe, modules):
    """Run the modules' cases in Caffe. Gives each module's arrays, as `save` takes them."""
    trials = [Trial.of(entry) for entry in recorded_entries(modules)]
    stand_ins = [_stand_in(trial) for trial in trials]
    experiments = [_experiment(stand_in) for stand_in in stand_ins]
    outcomes = run_in_caffe(real_caffe, experiments)
    failures = [f"{trial.entry}: {each.failure}" for trial, each in zip(trials, outcomes, strict=True) if each.failure]
    if failures:
        raise RuntimeError("Caffe cannot run these cases, so they need another `expected`:\n" + "\n".join(failures))
    recordings = {module: {} for module in modules}
    for trial, stand_in, experiment, outcome in zip(trials, stand_ins, experiments, outcomes, strict=True):
        results = _results(trial, stand_in, outcome)
        # One array and one index to a case, since each member of an archive costs more than a small array does.
        index = {"digest": _digest(experiment), "shapes": {name: np.shape(array) for name, array in results.items()}}
        numbers = np.concatenate([np.ravel(array) for array in results.values()], dtype=np.float32)
        recordings[trial.entry.module][trial.entry.name] = (index, numbers)
    return recordings


def save(module, recording):
    path = FOLDER / f"{module}.npz"
    if not recording:
        path.unlink(missing_ok=True)
        return
    index = json.dumps({name: index for name, (index, _) in recording.items()}).encode()
    np.savez_compressed(path, index=index, **{name: numbers for name, (_, numbers) in recording.items()})


@functools.cache
def load(module):
    path = FOLDER / f"{module}.npz"
    if not path.exists():
        return {}
    with np.load(path) as archive:
        return {name: (index, archive[name]) for name, index in json.loads(archive["index"].item()).items()}


def unpack(index, numbers):
    shapes = index["shapes"]
    parts = np.split(numbers, np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def recorded_results(trial):
    entry = trial.entry
    index, numbers = load(entry.module).get(entry.name, ({}, None))
    fresh = index.get("digest") == _digest(_experiment(_stand_in(trial)))
    assert fresh, f"the recording of {entry} is missing or stale: run scripts/record_conformance.py {entry.module}"
    return unpack(index, numbers)


def _stand_in(trial):
    """The trial that Caffe runs for this one."""
    case = trial.entry.case
    if not isinstance(case.expected, SameAs):
        return trial
    twin = dataclasses.replace(case, text=case.expected.text or case.text, in_place=False)
    return Trial.of(dataclasses.replace(trial.entry, case=twin))


def _experiment(trial):
    case = trial.entry.case
    probed = is_probed(case)
    return Experiment(
        trial.prototxt(probed),
        case.phase,
        inputs=trial.feed(probed),
        params=trial.params,
        diffs={} if probed else trial.probes,
        observe=trial.outputs,
        passes=case.passes,
        backward=case.backward,
    )


def _digest(experiment):
    digest = hashlib.sha256(json.dumps([experiment.prototxt.split(), experiment.settings()]).encode())
    for name, array in experiment.arrays().items():
        digest.update(f"{name}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


def _results(trial, stand_in, outcome):
    results = {"loss": outcome.loss}
    results |= {f"top {ours}": outcome.blobs[its] for ours, its in zip(trial.outputs, stand_in.outputs, strict=True)}
    results |= {f"statistic {key}": outcome.params[key] for key in trial.params if key not in trial.learnable}
    if trial.entry.case.backward:
        results |= {f"diff {name}": outcome.diffs[name] for name in trial.differentiable}
        results |= {f"gradient {key}": outcome.gradients[key] for key in trial.learnable}
    return results
