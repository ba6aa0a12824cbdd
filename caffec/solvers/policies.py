"""Caffe's rate policies. Each gives the factor on `base_lr` from the iteration alone, so a resume needs no state."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from caffec.proto import Message
from caffec.registry import Registry

Factor = Callable[[Message, int], float]
StepCounter = Callable[[Message, int], int]

_LARGEST_EXPONENT = 700.0


@dataclass(frozen=True)
class RatePolicy:
    factor: Factor
    # The solver fields that it reads, which should be set, and those of them that must be above zero.
    reads: tuple[str, ...]
    positive: tuple[str, ...]
    # How often the rate has dropped by an iteration: Caffe's `current_step`.
    steps: StepCounter | None
    # Whether `factor` gives the rate itself, so that `base_lr` has no part in it.
    absolute: bool = False

    def rate(self, solver: Message, iteration: int) -> float:
        """Under any policy, Intel Caffe can warm up along a line, and NVCaffe along a parabola and stop at a floor."""
        if iteration < solver.warmup_iter:
            rate = _between(solver.warmup_start_lr, solver.base_lr, iteration / solver.warmup_iter)
        elif iteration < solver.rampup_interval:
            rate = _between(solver.rampup_lr, solver.base_lr, (iteration / solver.rampup_interval) ** 2)
        else:
            rate = self.factor(solver, iteration) * (1.0 if self.absolute else solver.base_lr)
        return max(rate, solver.min_lr) if solver.min_lr else rate


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


rate_policies: Registry[RatePolicy] = Registry("rate policy")


def rate_policy(
    name: str, *reads: str, positive: tuple[str, ...] = (), steps: StepCounter | None = None
) -> Callable[[Factor], Factor]:
    """Register `factor(solver, iteration)`."""

    def register(factor: Factor) -> Factor:
        rate_policies.add(name, RatePolicy(factor, reads, positive, steps))
        return factor

    return register


def _even_steps(solver: Message, iteration: int) -> int:
    return int(iteration // solver.stepsize)


def _listed_steps(solver: Message, iteration: int) -> int:
    # Caffe takes at most one step in an iteration, so a repeated or misplaced value acts one iteration later.
    due = -1
    for count, value in enumerate(solver.stepvalue):
        due = max(value, due + 1)
        if due > iteration:
            return count
    return len(solver.stepvalue)


@rate_policy("fixed")
def fixed(solver: Message, iteration: int) -> float:
    return 1.0


@rate_policy("step", "gamma", "stepsize", positive=("stepsize",), steps=_even_steps)
def step(solver: Message, iteration: int) -> float:
    return math.pow(solver.gamma, _even_steps(solver, iteration))


@rate_policy("multistep", "gamma", "stepvalue", steps=_listed_steps)
def multistep(solver: Message, iteration: int) -> float:
    return math.pow(solver.gamma, _listed_steps(solver, iteration))


@rate_policy("exp", "gamma")
def exponential(solver: Message, iteration: int) -> float:
    return math.pow(solver.gamma, iteration)


@rate_policy("inv", "gamma", "power")
def inverse(solver: Message, iteration: int) -> float:
    return math.pow(1 + solver.gamma * iteration, -solver.power)


@rate_policy("poly", "power", "max_iter", positive=("max_iter",))
def polynomial(solver: Message, iteration: int) -> float:
    """It falls to NVCaffe's `min_lr`."""
    last = solver.min_lr / solver.base_lr if solver.min_lr else 0.0
    return _between(last, 1.0, math.pow(max(1 - iteration / solver.max_iter, 0), solver.power))


@rate_policy("sigmoid", "gamma", "stepsize")
def sigmoid(solver: Message, iteration: int) -> float:
    return 1 / (1 + math.exp(min(-solver.gamma * (iteration - solver.stepsize), _LARGEST_EXPONENT)))


def _staged_rate(solver: Message, iteration: int) -> float:
    """Intel Caffe's and MobileNet-YOLO's. A rate holds up to and including its `stageiter`; the last, for ever."""
    stages = zip(solver.stagelr, solver.stageiter, strict=True)
    return float(next((rate for rate, end in stages if iteration <= end), solver.stagelr[-1]))


rate_policies.add("multifixed", RatePolicy(_staged_rate, ("stagelr",), (), None, absolute=True), replaceable=True)
