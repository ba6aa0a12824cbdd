"""Runs a net one layer at a time, to print `debug_info` or to find where numbers stopped being finite."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from caffec.diagnostics import Diagnostic, printable, quoted
from caffec.ir.description import Param
from caffec.ir.graph import Kind
from caffec.ir.net import Layer, write_through
from caffec.ir.types import Array
from caffec.log import logger
from caffec.runtime.net import Net
from caffec.runtime.run import Result, Run, Runner
from caffec.runtime.weights import Scope

_LOWER_THE_RATE = "lower base_lr, or set clip_gradients"
_CHECK_THE_LAYER = "check the data and the layer's settings"


def _forward_by_layer(net: Runner, run: Run, record: bool) -> Iterator[tuple[int, Result]]:
    """Each result has every blob so far."""
    blobs: dict[str, Array] = {}
    for index, layer in enumerate(net.info.net.layers):
        changed = [name for name in layer.written if name in layer.tops or name in blobs]
        result = net.forward(blobs if layer.bottoms else {}, range(index, index + 1), changed, record, run)
        blobs.update(result.blobs)
        edits = run.tops[index].edits if index in run.tops else {}
        for bottom, array in edits.items():
            write_through(blobs, net.info.net.sharing.get(bottom, [bottom]), array, np.reshape)
        yield index, Result(blobs, result.loss)


def _backward_by_layer(net: Runner, run: Run) -> Iterator[tuple[int, dict[str, Array]]]:
    """For each layer that runs backward, the gradients that it gives its bottoms."""
    diffs: dict[str, Array] = {}
    for index, layer in reversed(list(enumerate(net.info.net.layers))):
        seeds = {name: diffs.pop(name) for name in layer.written if name in diffs}
        if net.info.backward.layers[index]:
            wanted = [
                name for name, wants in zip(layer.bottoms, net.info.backward.bottoms[index], strict=True) if wants
            ]
            diffs.update(net.backward(seeds, range(index, index + 1), wanted, run))
            yield index, {name: diffs.get(name, np.zeros(1)) for name in wanted}


def _log_size(direction: str, layer: Layer, what: str, array: Array) -> None:
    size = float(np.abs(array).mean()) if array.size else 0.0
    logger.info("    [%s] Layer %s, %s: %g", direction, printable(layer.name), printable(what), size)


def traced_forward(net: Runner, run: Run | None = None) -> Result:
    """`Net.forward`, with Caffe's `debug_info` lines. A run is given if it is to go backward too."""
    blobs: dict[str, Array] = {}
    loss = 0.0
    for index, result in _forward_by_layer(net, run or net.begin(), record=run is not None):
        layer, blobs, loss = net.info.net.layers[index], result.blobs, loss + result.loss
        for top in layer.tops:
            _log_size("Forward", layer, f"top blob {top} data", blobs[top])
        specs = layer.message.param
        for position, use in enumerate(net.info.uses[index]):
            name = (specs[position].name if position < len(specs) else "") or position
            _log_size("Forward", layer, f"param blob {name} data", net.weights.data(use.param).read())
    return Result({name: blobs[name] for name in net.info.net.outputs}, loss)


def traced_gradients(net: Runner, run: Run) -> Result:
    """`Net.accumulate_gradients`, with Caffe's `debug_info` lines."""
    result = traced_forward(net, run)
    for index, diffs in _backward_by_layer(net, run):
        layer = net.info.net.layers[index]
        for name, diff in diffs.items():
            _log_size("Backward", layer, f"bottom blob {name} diff", diff)
        for position, use in enumerate(net.info.uses[index]):
            if use.param.lr_mult:
                _log_size("Backward", layer, f"param blob {position} diff", net.weights.gradient(use.param).read())
    both = [
        [variable(param).read() for param in net.info.params] for variable in (net.weights.data, net.weights.gradient)
    ]
    l1 = [sum(np.abs(array).sum() for array in arrays) for arrays in both]
    l2 = [np.sqrt(sum(np.vdot(array, array) for array in arrays)) for arrays in both]
    logger.info("    [Backward] All net params (data, diff): L1 norm = (%g, %g); L2 norm = (%g, %g)", *l1, *l2)
    return result


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


def spoilt_layer(net: Net, statistics: bool = True) -> Layer | None:
    """The last layer with weights that are not finite: a bad gradient spreads from it to the earlier ones."""
    params = [param for param in reversed(net.info.params) if statistics or param.learnable]
    return next((param.owner for param in params if not _is_finite(net.weights.data(param).read())), None)


@contextlib.contextmanager
def _repeating(net: Net) -> Iterator[None]:
    statistics = net.weights.checkpoint(Scope.STATISTICS)
    try:
        yield
    finally:
        statistics.restore()


def explain_loss(net: Net, run: Run, loss: float, iteration: int) -> Diagnostic:
    """Repeat a pass whose loss was not finite, to say where that began."""
    summary = f"the loss is {loss:g} at iteration {iteration}"
    if layer := spoilt_layer(net, statistics=False):
        message = f"{summary}: the weights of layer {quoted(layer.name)} are not finite"
        return Diagnostic("non-finite-loss", message, layer.span("name"), help=_LOWER_THE_RATE)
    with _repeating(net):
        for index, result in _forward_by_layer(net, run, record=False):
            layer = net.graph.layers[index]
            for top in (top for top in layer.tops if not _is_finite(result.blobs[top])):
                message = f"{summary}: it began in layer {quoted(layer.name)}, whose top {quoted(top)} is not finite"
                advice = _LOWER_THE_RATE if layer.bottoms and iteration else _CHECK_THE_LAYER
                return Diagnostic("non-finite-loss", message, layer.span("name"), help=advice)
    return Diagnostic("non-finite-loss", f"{summary}, although every blob is finite", help=_LOWER_THE_RATE)


def explain_gradients(net: Net, runs: Sequence[Run], iteration: int) -> Diagnostic:
    """Repeat the passes of a step whose gradients were not finite, to name the layer where that began."""
    summary = f"a gradient is not finite at iteration {iteration}, so the weights were left as they were"
    stored = net.weights.of_kind(Kind.GRADIENT)
    spoilt = [
        x for x in net.info.params if x.gradient_port in stored and not _is_finite(net.weights.gradient(x).read())
    ]
    gradients = net.weights.checkpoint(Scope.ALL)
    try:
        found = next(_bad_gradients(net, runs, spoilt), None)
    finally:
        gradients.restore()
    if found is None and spoilt:
        found = spoilt[-1].owner, "its weights"
    if found is None:
        return Diagnostic("non-finite-gradient", summary, help=_LOWER_THE_RATE)
    layer, what = found
    message = f"{summary}: it began in layer {quoted(layer.name)}, with the gradient of {what}"
    return Diagnostic("non-finite-gradient", message, layer.span("name"), help=_CHECK_THE_LAYER)


def _bad_gradients(net: Net, runs: Sequence[Run], spoilt: Sequence[Param]) -> Iterator[tuple[Layer, str]]:
    """Host layers are not called again, so their params' gradients are known only from those that were `spoilt`."""
    net.weights.clear_gradients()
    for run in runs:
        for _ in _forward_by_layer(net, run, record=True):
            pass
        for index, diffs in _backward_by_layer(net, run):
            layer = net.graph.layers[index]
            yield from ((layer, f"its bottom {quoted(name)}") for name, x in diffs.items() if not _is_finite(x))
            for use in net.info.uses[index]:
                is_bad = index in net.hosts.layers and use.param in spoilt
                if is_bad or not _is_finite(net.weights.gradient(use.param).read()):
                    yield layer, "its weights"
