"""The solver registry, and what an update rule sees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from caffec.ir.graph import Value
from caffec.proto import Message
from caffec.registry import Registry


@dataclass(frozen=True)
class UpdateSite:
    """`rate` is the learning rate times the param's lr_mult. `iteration` counts finished updates. Both are scalars."""

    message: Message
    rate: Value
    iteration: Value


@dataclass(frozen=True)
class SolverType:
    name: str
    # `rule(site, gradient, *history)` gives the amount to subtract from the weights, then the new history.
    rule: Callable[..., Sequence[Value]]
    slots: int
    takes_momentum: bool
    # The slots that hold sums of squares. A negative number there shows that a state is another solver's.
    squares: tuple[int, ...]
    # Whether the gradient enters the history only times the rate, so that a frozen param's stays 0.
    rate_in_history: bool


solver_types: Registry[SolverType] = Registry("solver type")

F = TypeVar("F", bound=Callable[..., Sequence[Value]])


def solver(
    name: str,
    *,
    slots: int = 1,
    takes_momentum: bool = True,
    squares: tuple[int, ...] = (),
    rate_in_history: bool = False,
) -> Callable[[F], F]:
    """Register an update rule that keeps `slots` arrays of history for each param."""

    def register(rule: F) -> F:
        solver_types.add(name, SolverType(name, rule, slots, takes_momentum, squares, rate_in_history))
        return rule

    return register
