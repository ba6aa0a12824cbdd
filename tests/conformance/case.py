"""A conformance case is data, not a test function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from tests.conformance.data import Data


@dataclass(frozen=True)
class Expected:
    """An oracle in place of Caffe 1.0, and the reason why that is none.

    `tops` and `gradients` are each a list of arrays, or a NumPy function that returns one (or a tuple of several).
    The reference engine is held to them in float64, and the other engines to the reference.
    """

    reason: str
    # A function takes the bottoms, then the params.
    tops: Sequence | Callable | None = None
    # Of the differentiable bottoms, then of the learnable params. A function takes the tops' gradients, then the
    # bottoms and params. Left out, finite differences alone vouch for them.
    gradients: Sequence | Callable | None = None
    # For random layers: takes the tops, then the bottoms and params, and asserts what must hold.
    check: Callable | None = None


@dataclass(frozen=True)
class RecordedFrom(Expected):
    """What the program named in `reason`, usually a fork, gave for the case. It is kept in `fork_results.npz`."""


@dataclass(frozen=True)
class SameAs:
    """Caffe 1.0 is no oracle for the case itself, but is for this text, not run in place. Outputs pair off in order."""

    reason: str
    # By default the case's own. Layers with params keep their names.
    text: str | None = None


@dataclass(frozen=True)
class _Subject:
    name: str
    # The fields of one layer, of the type that the case is listed under, with bottoms x0, x1... and tops y0, y1...
    # Or, if it starts with `layer`, a whole net without its inputs.
    text: str
    # A list is named x0, x1...
    bottoms: Sequence[Data] | Mapping[str, Data] = ()
    _: KW_ONLY
    # Of one layer: how many tops it has, and whether the first overwrites x0.
    tops: int = 1
    in_place: bool = False
    phase: str = "TRAIN"


@dataclass(frozen=True, kw_only=True)
class Case(_Subject):
    # Of the net's outputs, in the order of their names. Worth stating where the shape is the point.
    top_shapes: Sequence[tuple[int, ...]] | None = None
    # The net's first params, in order; None is the default, which is normal, or positive for statistics.
    # A recipe without a shape takes the param's. "fillers" keeps what the layer's own fillers give.
    params: Sequence[Data | None] | str = ()
    # Forward passes over the same bottoms, for layers with state. The last is the one that is compared.
    passes: int = 1
    # False for layers that have no backward pass.
    backward: bool = True
    # False leaves it to the net's rules which gradients are computed, so the bottoms get none.
    force_backward: bool = True
    # The codes of the warnings that it gives. Any other fails the case.
    warns: Sequence[str] = ()
    expected: Expected | SameAs | None = None
    # The reason why finite differences do not apply, such as a tie or a kink.
    not_smooth: str | None = None
    # The bottoms' shapes for the second run, or the reason why there are no others. By default the first that the
    # net accepts of: larger batch and image, larger batch, longer last axis.
    reshaped: Sequence[tuple[int, ...]] | str | None = None


@dataclass(frozen=True)
class Rejects(_Subject):
    """Building the net, or running it forward, raises the diagnostic with this code."""

    error: str = ""
    _: KW_ONLY
    # Text that its message contains.
    mentions: str = ""
