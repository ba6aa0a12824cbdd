"""Random nets give the same numbers optimised, at -O0 and in real Caffe. `--random-nets N` says how many."""

import functools
import math

import numpy as np
import pytest

from caffec import proto
from caffec.api.nets import open_net
from caffec.grammar import parse_text
from caffec.ir.graph import Kind
from caffec.ir.net import NetState
from caffec.ir.options import Options
from tests.compiler.nets import backward_in_ranges, forward_in_ranges
from tests.differential.random_nets import draw_net
from tests.reference.closeness import TOLERANCE, relative_error
from tests.reference.experiments import Experiment, run_in_caffe


def oracle_seeds(config):
    return [seed for seed in range(config.getoption("random_nets")) if draw_net(seed).caffe_is_oracle]


def pytest_generate_tests(metafunc):
    if "oracle_seed" in metafunc.fixturenames:
        metafunc.parametrize("oracle_seed", oracle_seeds(metafunc.config))
    else:
        metafunc.parametrize("seed", range(metafunc.config.getoption("random_nets")))


class Trial:
    """A drawn net with its weights. Results are arrays by name."""

    def __init__(self, seed, optimize, dtype="float32"):
        self.draft = draw_net(seed)
        solver = proto.new("SolverParameter", momentum=0.9, weight_decay=0.01)
        options = Options(optimize=optimize, dtype=dtype, verify_passes=True)
        document = parse_text(self.draft.text, "NetParameter")
        self.net = open_net(document, NetState(self.draft.phase), options, solver=solver, seed=seed)
        self.params = {param.key: param for param in self.net.info.params}
        self.observed = [*self.draft.observed, *self.net.graph.outputs]
        random = np.random.default_rng(seed)
        self.start = {name: initial_weights(param, random) for name, param in self.params.items()}
        self.restart()

    def restart(self):
        self.net.passes = 0
        self.net.weights.clear_gradients()
        for name, param in self.params.items():
            self.net.weights.assign(param, self.start[name])
            self.net.weights.history(param, 0).write(0)
        for variable in self.net.weights.of_kind(Kind.STATE).values():
            variable.write(0)

    def recorded(self):
        feed = self.draft.feed
        result = self.net.forward(feed, observe=self.observed, record=True)
        return blobs_of(result) | self.after_backward(self.net.backward(observe=feed))

    def in_ranges(self):
        """Forward is cut at one place and backward at another."""
        count = len(self.net.all_layers)
        forward, backward = ([range(cut), range(cut, count)] for cut in self.draft.random.integers(2, count, 2))
        forward_in_ranges(self.net, self.draft.feed, forward)
        return self.after_backward(backward_in_ranges(self.net, backward))

    def after_backward(self, diffs):
        feed = self.draft.feed
        inputs = {f"diff {name}": diffs.get(name, np.zeros_like(x)) for name, x in feed.items()}
        return inputs | self.weights() | self.gradients()

    def fused(self):
        return blobs_of(self.net.accumulate_gradients(self.draft.feed)) | self.weights() | self.gradients()

    def inferred(self):
        return blobs_of(self.net.forward(self.draft.feed))

    def trained(self, as_one_program):
        """Two steps, so that momentum, recurrent state and the new weights all get read."""
        for iteration in range(2):
            if as_one_program:
                result = self.net.step(1e-3, iteration, self.draft.feed)
            else:
                self.net.weights.clear_gradients()
                result = self.net.accumulate_gradients(self.draft.feed)
                self.net.update(1e-3, iteration)
        history = {f"history {name}": self.net.weights.history(param, 0).read() for name, param in self.params.items()}
        return blobs_of(result) | self.weights() | history

    def weights(self):
        return {f"param {name}": self.net.weights.data(param).read().copy() for name, param in self.params.items()}

    def gradients(self):
        # Caffe leaves anything at all in the gradient of a param that does not learn.
        learning = {name: param for name, param in self.params.items() if param.lr_mult}
        return {f"gradient {name}": self.net.weights.gradient(param).read().copy() for name, param in learning.items()}


def initial_weights(param, random):
    if not param.learnable:
        return random.uniform(0.5, 1.5, param.shape).astype(np.float32)
    fan = math.prod(param.shape) / max(min(param.shape[:2]), 1) if len(param.shape) > 1 else 2
    return np.asarray(random.standard_normal(param.shape) / math.sqrt(fan), np.float32)


def blobs_of(result):
    return {f"blob {name}": array for name, array in result.blobs.items()}


@functools.cache
def unoptimised(seed):
    return Trial(seed, optimize=False).recorded()


@functools.cache
def scales_of_cancelled_arrays(seed):
    """Some results are large terms that cancel, and carry those terms' rounding. Float64 tells which.

    The gradient of a bias before BatchNorm is 0, and so is BatchNorm of a constant. These are measured against the
    size of the terms: the net's largest gradient, or that of its inputs, which is 1. Every other array is measured
    against itself.
    """
    exact, rounded = Trial(seed, optimize=False, dtype="float64").recorded(), unoptimised(seed)
    sizes = {name: np.abs(array).max() for name, array in exact.items()}
    terms = max(1, *(size for name, size in sizes.items() if name.startswith(("gradient ", "diff "))))
    zero = [name for name in sizes if sizes[name] < 1e-12 * terms]
    near_zero = [name for name in sizes if relative_error(rounded[name], exact[name]) > TOLERANCE / 10]
    return dict.fromkeys(zero + near_zero, terms)


def assert_agree(actual, expected, seed):
    text = draw_net(seed).text
    for name, array in actual.items():
        assert np.isfinite(array).all(), f"{name} in\n{text}"
        scale = scales_of_cancelled_arrays(seed).get(name, np.abs(expected[name]).max())
        np.testing.assert_allclose(
            array, expected[name], rtol=0, atol=TOLERANCE * scale, err_msg=f"{name} in\n{text}", strict=True
        )


def test_optimised_agrees_with_unoptimised(seed):
    trial = Trial(seed, optimize=True)
    for run in (trial.recorded, trial.fused, trial.inferred, trial.in_ranges):
        trial.restart()
        assert_agree(run(), unoptimised(seed), seed)


def test_a_fused_step_agrees_with_gradients_then_update(seed):
    """In float64, since the solver's history is mostly weight decay wherever a gradient cancels."""
    fused, apart = (Trial(seed, optimize, "float64").trained(as_one_program=optimize) for optimize in (True, False))
    for name, expected in apart.items():
        np.testing.assert_allclose(fused[name], expected, 1e-8, 1e-10, err_msg=f"{name} in\n{draw_net(seed).text}")


@pytest.fixture(scope="module")
def caffe_outcomes(real_caffe, pytestconfig):
    experiments = {}
    for seed in oracle_seeds(pytestconfig):
        trial = Trial(seed, optimize=False)
        draft = trial.draft
        experiments[seed] = Experiment(draft.text, draft.phase, draft.feed, trial.start, observe=trial.observed)
    return dict(zip(experiments, run_in_caffe(real_caffe, list(experiments.values())), strict=True))


def test_real_caffe_agrees(oracle_seed, caffe_outcomes):
    outcome, draft, ours = caffe_outcomes[oracle_seed], draw_net(oracle_seed), unoptimised(oracle_seed)
    assert outcome.failure is None, f"{outcome.failure}\n{draft.text}"
    if not draft.force_backward:
        # Nobody asked for the inputs' gradients, and Caffe's recurrent layers write them regardless.
        ours = {name: array for name, array in ours.items() if not name.startswith("diff ")}
    kinds = {"blob": outcome.blobs, "diff": outcome.diffs, "param": outcome.params, "gradient": outcome.gradients}
    expected = {f"{kind} {name}": array for kind, arrays in kinds.items() for name, array in arrays.items()}
    assert_agree(ours, expected, oracle_seed)
