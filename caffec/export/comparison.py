"""Holds a converted net's outputs to those of its source."""

from collections.abc import Iterable, Mapping

import numpy as np

from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers import layer_types
from caffec.runtime.net import Net

# Of an output's largest magnitude.
TOLERANCE = 1e-3
# Rounding leaves this much of an output that cancels to zero.
_NOISE = 1e-6
_STRAY_SHARE = 0.01
# A mismatch's code, and how its message starts.
_EXPORTED = "export-mismatch", "the exported net does not give caffec's result"
_IMPORTED = "import-mismatch", "the imported net does not give the model's result"


def _sources(net: Net) -> list[int]:
    return [index for index, host in net.hosts.layers.items() if not host.layer.bottoms]


def constant_sources(net: Net) -> list[int]:
    """The data layers that give constants. In a net with no other source they stand for its input instead."""
    sources = {index: net.hosts.layers[index] for index in _sources(net)}
    constant = [
        index
        for index, host in sources.items()
        if not layer_types.get(host.layer.type).is_input and host.constant_tops().keys() == set(host.layer.tops)
    ]
    return constant if len(constant) < len(sources) else []


def constant_blobs(net: Net) -> dict[str, Array]:
    """The tops of the `constant_sources`."""
    return {
        name: array
        for index in constant_sources(net)
        for name, array in zip(net.graph.layers[index].tops, net.hosts.opened(index).forward([]), strict=True)
    }


def declared_inputs(net: Net) -> dict[str, Shape]:
    """The tops of Input and data layers."""
    sources = [index for index in _sources(net) if index not in constant_sources(net)]
    return {
        name: shape
        for index in sources
        for name, shape in zip(net.graph.layers[index].tops, net.info.top_shapes[index], strict=True)
    }


def sample_inputs(shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Numbers in [0, 1), which are valid as pixels, probabilities and labels alike."""
    generator = np.random.default_rng(0)
    return {name: np.asarray(generator.random(shape, np.float32)) for name, shape in shapes.items()}


def stray_share(net: Net) -> float:
    """The share of an output that may differ. Where a net gives the place of a maximum, rounding decides near ties."""
    chooses = any(layer_types.get(layer.type).gives_places(layer) for layer in net.graph.layers)
    return _STRAY_SHARE if chooses else 0


def compare(name: str, exported: Array, own: Array, strays: float = 0, kind: tuple[str, str] = _EXPORTED) -> float:
    """The largest difference relative to `own`, leaving out a share of `strays`. Too large a one is an error."""
    if exported.shape != own.shape:
        raise _mismatch(kind, name, f"has shape {shape_text(exported.shape)}, not {shape_text(own.shape)}")
    with np.errstate(invalid="ignore"):
        same = (exported == own) | (np.isnan(exported) & np.isnan(own))
        errors = np.nan_to_num(np.where(same, 0, np.abs(exported - own)), nan=np.inf, posinf=np.inf)
    if not errors.size:
        return 0.0
    scale = max(float(np.abs(own[np.isfinite(own)]).max(initial=0)), _NOISE / TOLERANCE)
    error = float(np.quantile(errors, 1 - strays, method="higher")) / scale
    if not error <= TOLERANCE:
        raise _mismatch(kind, name, f"differs by {error:.3g} of its largest value, where {TOLERANCE:g} is allowed")
    return error


def check_runs(net: Net, runs: Iterable[tuple[Mapping[str, Array], Mapping[str, Array]]]) -> float:
    """The largest relative difference of an imported net, given inputs and what its source makes of them."""
    errors = []
    for feed, outputs in runs:
        blobs = net.forward({name: x.astype(np.float32) for name, x in feed.items()}, observe=outputs).blobs
        errors += [compare(name, blobs[name], x, stray_share(net), _IMPORTED) for name, x in outputs.items()]
    return max(errors, default=0.0)


def _mismatch(kind: tuple[str, str], name: str, how: str) -> Diagnostic:
    message = f"{kind[1]}: {quoted(name)} {how}"
    return Diagnostic(kind[0], message, notes=["no file was written"], help="please report this net")
