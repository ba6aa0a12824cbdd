"""Runs a trial on one engine, along each of the paths that users take.

Results are flat mappings, with the names `loss`, `top NAME`, `statistic KEY`, `diff NAME` and `gradient KEY`.
"""

import numpy as np

from caffec.ir.graph import Kind
from tests.conformance.trial import build


def is_probed(case):
    """Whether probes must be layers of the net: without `force_backward`, only a loss makes layers run backward."""
    return case.backward and not case.force_backward


class Runner:
    def __init__(self, trial, engine, probed=None, learned=()):
        self.case = trial.entry.case
        self.probed = is_probed(self.case) if probed is None else probed
        self.learned = learned
        self.net = build(trial.prototxt(self.probed, learned), self.case.phase, engine)
        self.params = {param.key: param for param in self.net.info.params}

    def forward(self, trial):
        """Inference, which keeps nothing for a backward pass."""
        return self._forward_results(trial, self.net.forward(self._start(trial), observe=trial.outputs))

    def inputs(self, trial, names):
        """These tops of the layers without bottoms, as `forward` has them."""
        feed, run = self._start(trial), self.net.begin()
        self.net.forward(feed, observe=trial.outputs, run=run)
        layers = self.net.graph.layers
        given = {
            x: top for index in run.tops for x, top in zip(layers[index].tops, run.tops[index].arrays, strict=True)
        }
        return {name: np.array(given[name]) for name in names}

    def forward_backward(self, trial):
        """Two programs joined by a tape, as pycaffe runs them."""
        result = self.net.forward(self._start(trial), observe=trial.outputs, record=True)
        # Twice, to show that params' gradients add up while blobs' do not.
        for _ in range(2):
            diffs = self.net.backward({} if self.probed else trial.probes, observe=trial.differentiable)
        results = self._forward_results(trial, result)
        for name in trial.differentiable:
            results[f"diff {name}"] = diffs.get(name, np.zeros_like(trial.bottoms[name]))
        return results | {f"gradient {key}": self._gradient(key) / 2 for key in trial.learnable}

    def accumulate(self, trial):
        """One program, as a solver runs it."""
        result = self.net.accumulate_gradients(self._start(trial), observe=trial.outputs)
        results = self._forward_results(trial, result)
        results |= {f"diff {name}": self._gradient(f"{name}/0") for name in self.learned}
        return results | {f"gradient {key}": self._gradient(key) for key in trial.learnable}

    def objective(self, trial, name, change):
        """The function whose gradient the other methods give, with one bottom or param changed in the last pass."""
        feed = self._start(trial)
        if name in feed:
            feed[name] = feed[name] + change
        else:
            self.net.weights.assign(self.params[name], trial.params[name] + change)
        blobs, loss, *_ = self.net.forward(feed, observe=trial.outputs)
        return loss if self.probed else loss + sum(np.sum(blobs[top] * probe) for top, probe in trial.probes.items())

    def _start(self, trial):
        """Put the net as it is before the last pass, and give the feed for that."""
        net, feed = self.net, trial.feed(self.probed)
        for key, array in (trial.params | {f"{name}/0": feed.pop(name) for name in self.learned}).items():
            net.weights.assign(self.params[key], array)
        for variable in net.weights.of_kind(Kind.STATE).values():
            variable.write(0)
        net.weights.clear_gradients()
        net.passes = 0
        for _ in range(self.case.passes - 1):
            net.forward(feed, observe=trial.outputs)
        return feed

    def _forward_results(self, trial, result):
        results = {f"top {name}": array for name, array in result.blobs.items()}
        statistics = [key for key in trial.params if key not in trial.learnable]
        results |= {f"statistic {key}": self.net.weights.data(self.params[key]).read().copy() for key in statistics}
        return results if self.probed and trial.probes else results | {"loss": np.asarray(result.loss)}

    def _gradient(self, key):
        return self.net.weights.gradient(self.params[key]).read().copy()


def fused_runner(trial, engine):
    """A solver stores no blob's gradient, so in training the bottoms are made params."""
    learned = trial.differentiable if trial.entry.case.phase == "TRAIN" else ()
    return Runner(trial, engine, probed=True, learned=learned)


def full_results(runner, trial):
    return runner.forward_backward(trial) if trial.entry.case.backward else runner.forward(trial)
