"""Every solver and rate policy, against a NumPy model of Caffe's formulas and against Caffe itself."""

import numpy as np
import pytest

from caffec.ir.options import Options
from caffec.runtime.loading import save_weights
from caffec.solvers import rate_policies, solver_types
from tests.training import samples
from tests.training.samples import assert_close, caffec, live_weights, make_solver, run_caffe, stored_weights

STEPS = 24
STEP = 'lr_policy: "step" gamma: 0.5 stepsize: 7'
CASES = {
    "SGD": f"base_lr: 0.05 momentum: 0.9 {STEP}",
    "Nesterov": f'type: "Nesterov" base_lr: 0.05 momentum: 0.9 {STEP}',
    "AdaGrad": f"solver_type: ADAGRAD base_lr: 0.05 delta: 1e-4 {STEP}",
    "RMSProp": f'type: "RMSProp" base_lr: 0.01 rms_decay: 0.9 delta: 1e-4 {STEP}',
    "AdaDelta": f'type: "AdaDelta" base_lr: 1 momentum: 0.9 delta: 1e-4 {STEP}',
    "Adam": f'type: "Adam" base_lr: 0.02 momentum: 0.9 momentum2: 0.99 delta: 1e-3 {STEP}',
    "fixed": 'base_lr: 0.05 lr_policy: "fixed"',
    "exp": 'base_lr: 0.05 momentum: 0.5 lr_policy: "exp" gamma: 0.9',
    "inv": 'base_lr: 0.05 momentum: 0.5 lr_policy: "inv" gamma: 0.2 power: 0.75',
    "poly": 'base_lr: 0.05 momentum: 0.5 lr_policy: "poly" power: 2',
    "sigmoid": 'base_lr: 0.05 momentum: 0.5 lr_policy: "sigmoid" gamma: -0.3 stepsize: 10',
    "multistep": 'base_lr: 0.05 momentum: 0.5 lr_policy: "multistep" gamma: 0.5 stepvalue: [5, 5, 15, 9]',
    "iter_size": f"base_lr: 0.05 momentum: 0.9 iter_size: 3 {STEP}",
    "clipping": f"base_lr: 0.05 momentum: 0.9 clip_gradients: 0.8 {STEP}",
    "clipping_a_sum": f'type: "Adam" base_lr: 0.02 delta: 1e-3 clip_gradients: 2 iter_size: 2 {STEP}',
    "clipping_to_zero": f"base_lr: 0.05 momentum: 0.9 clip_gradients: 0 {STEP}",
    "L1": f'base_lr: 0.05 momentum: 0.9 regularization_type: "L1" {STEP}',
}
COMMON = f" weight_decay: 0.01 max_iter: {STEPS} random_seed: 3"


def model_rates(solver):
    counter = 0
    for i in range(STEPS):
        counter += counter < len(solver.stepvalue) and i >= solver.stepvalue[counter]
        factors = {
            "fixed": 1,
            "step": solver.gamma ** (i // max(solver.stepsize, 1)),
            "multistep": solver.gamma**counter,
            "exp": solver.gamma**i,
            "inv": abs(1 + solver.gamma * i) ** -solver.power,
            "poly": (1 - i / STEPS) ** solver.power,
            "sigmoid": 1 / (1 + np.exp(-solver.gamma * (i - solver.stepsize))),
        }
        yield solver.base_lr * factors[solver.lr_policy]


def model_update(solver, r, t, g, h, s):
    mu, delta = solver.momentum, solver.delta
    if solver.type in ("SGD", "Nesterov"):
        old, h[:] = h.copy(), mu * h + r * g
        return h if solver.type == "SGD" else (1 + mu) * h - mu * old
    if solver.type in ("AdaGrad", "RMSProp"):
        h[:] = h + g**2 if solver.type == "AdaGrad" else solver.rms_decay * h + (1 - solver.rms_decay) * g**2
        return r * g / (np.sqrt(h) + delta)
    if solver.type == "AdaDelta":
        h[:] = mu * h + (1 - mu) * g**2
        e = g * np.sqrt((s + delta) / (h + delta))
        s[:] = mu * s + (1 - mu) * e**2
        return r * e
    h[:], s[:] = mu * h + (1 - mu) * g, solver.momentum2 * s + (1 - solver.momentum2) * g**2
    return r * np.sqrt(1 - solver.momentum2**t) / (1 - mu**t) * h / (np.sqrt(s) + delta)


def model_training(solver, start):
    """Least squares with `samples.LINEAR`, in float64."""
    weights = [array.astype(np.float64) for array in start]
    history = [np.zeros((2, *array.shape)) for array in start]
    for i, rate in enumerate(model_rates(solver)):
        batch = np.arange(4 * i * solver.iter_size, 4 * (i + 1) * solver.iter_size) % len(samples.ROWS)
        error = (samples.ROWS[batch] @ weights[0].T + weights[1] - samples.TARGETS[batch]) / 4
        gradients = [error.T @ samples.ROWS[batch], error.sum(0)]
        norm = np.sqrt(sum((g**2).sum() for g in gradients))
        scale = solver.clip_gradients / norm if 0 <= solver.clip_gradients < norm else 1
        for w, g, slots, lr_mult, decay_mult in zip(weights, gradients, history, (1, 2), (1, 0), strict=True):
            decay = solver.weight_decay * decay_mult * (np.sign(w) if solver.regularization_type == "L1" else w)
            w -= model_update(solver, rate * lr_mult, i + 1, g * scale / solver.iter_size + decay, *slots)
    return weights


def test_every_solver_and_policy_has_a_case():
    # Caffe has no multifixed, so tests/forks has its rates.
    assert {*solver_types, *rate_policies} - {"step", "multifixed"} <= set(CASES)


@pytest.mark.parametrize("keep_updates", [False, True], ids=["fused", "apart"])
@pytest.mark.parametrize("case", CASES)
def test_reaches_the_numpy_models_weights(case, keep_updates):
    solver = make_solver(CASES[case] + COMMON, options=Options(optimize=not keep_updates, verify_passes=True))
    solver.keep_updates = keep_updates
    expected = model_training(solver.message, live_weights(solver.net))
    solver.step(STEPS)
    assert_close(live_weights(solver.net), expected)


@pytest.mark.parametrize("case", CASES)
def test_reaches_real_caffes_weights(case, real_caffe):
    save_weights(make_solver(CASES[case] + COMMON, samples.CLASSIFIER).net, "start.caffemodel")
    run_caffe(real_caffe, "train -solver solver.prototxt -weights start.caffemodel")
    theirs = stored_weights(f"run_iter_{STEPS}.caffemodel")
    assert caffec("train -solver solver.prototxt -weights start.caffemodel") == 0
    assert_close(stored_weights(f"run_iter_{STEPS}.caffemodel"), theirs)


@pytest.mark.parametrize("file_format", ["BINARYPROTO", "HDF5"])
@pytest.mark.parametrize("case", ["Adam", "multistep"])
def test_each_program_resumes_the_others_state(case, file_format, real_caffe):
    # After 11 batches of 4 the 22 records start again, which is where Caffe resumes.
    fields = f"{CASES[case]} {COMMON} snapshot: 11 snapshot_format: {file_format}"
    suffix = ".h5" * (file_format == "HDF5")
    resume, final = (
        f"train -solver solver.prototxt -snapshot run_iter_11.solverstate{suffix}",
        f"run_iter_24.caffemodel{suffix}",
    )
    make_solver(fields, samples.CLASSIFIER).solve()
    ours = stored_weights(final)
    run_caffe(real_caffe, resume)
    assert_close(stored_weights(final), ours)

    run_caffe(real_caffe, "train -solver solver.prototxt")
    theirs = stored_weights(final)
    assert caffec(resume) == 0
    assert_close(stored_weights(final), theirs)
