"""Runs a net one layer at a time, to print `debug_info` or to find where numbers stopped being finite."""

from collections.abc import Iterator

import numpy as np

from caffec.diagnostics import Diagnostic, printable, quoted
from caffec.ir.net import Layer
from caffec.ir.types import Array
from caffec.log import logger
from caffec.runtime.net import Feed, Net, Result

_LOWER_THE_RATE = "lower base_lr, or set clip_gradients"


def _forward_by_layer(net: Net, feed: Feed, record: bool) -> Iterator[tuple[int, Result]]:
    """One pass, with the random numbers that it would draw if run whole. Each result has every blob so far."""
    blobs: dict[str, Array] = {}
    this_pass = net.passes
    for index, layer in enumerate(net.graph.layers):
        net.passes = this_pass
        given = blobs if layer.bottoms else {name: feed[name] for name in layer.tops if name in feed}
        changed = [name for name in layer.written if name in layer.tops or name in blobs]
        result = net.forward(given, range(index, index + 1), changed, record)
        blobs.update(result.blobs)
        yield index, Result(blobs, result.loss)


def _log_size(direction: str, layer: Layer, what: str, array: Array) -> None:
    size = float(np.abs(array).mean()) if array.size else 0.0
    logger.info("    [%s] Layer %s, %s: %g", direction, printable(layer.name), printable(what), size)


def traced_forward(net: Net, record: bool = False) -> Result:
    """`Net.forward`, with Caffe's `debug_info` lines."""
    blobs: dict[str, Array] = {}
    loss = 0.0
    for index, result in _forward_by_layer(net, {}, record):
        layer, blobs, loss = net.graph.layers[index], result.blobs, loss + result.loss
        for top in layer.tops:
            _log_size("Forward", layer, f"top blob {top} data", blobs[top])
        specs = layer.message.param
        for position, use in enumerate(net.info.uses[index]):
            name = (specs[position].name if position < len(specs) else "") or position
            _log_size("Forward", layer, f"param blob {name} data", net.weights.data(use.param).read())
    return Result({name: blobs[name] for name in net.graph.outputs}, loss)


def traced_gradients(net: Net) -> Result:
    """`Net.accumulate_gradients`, with Caffe's `debug_info` lines."""
    result = traced_forward(net, record=True)
    diffs: dict[str, Array] = {}
    for index in reversed(net.all_layers):
        layer = net.graph.layers[index]
        seeds = {name: diffs.pop(name) for name in layer.written if name in diffs}
        if not net.info.backward.layers[index]:
            continue
        wanted = [name for name, wants in zip(layer.bottoms, net.info.backward.bottoms[index], strict=True) if wants]
        diffs.update(net.backward(seeds, range(index, index + 1), wanted))
        for name in wanted:
            _log_size("Backward", layer, f"bottom blob {name} diff", diffs.get(name, np.zeros(1)))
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


def explain_loss(net: Net, loss: float, iteration: int) -> Diagnostic:
    """Repeat the last pass, whose loss was not finite, to say where that began."""
    summary = f"the loss is {loss:g} at iteration {iteration}"
    if layer := spoilt_layer(net, statistics=False):
        message = f"{summary}: the weights of layer {quoted(layer.name)} are not finite"
        return Diagnostic("non-finite-loss", message, layer.span("name"), help=_LOWER_THE_RATE)
    net.passes -= 1
    for index, result in _forward_by_layer(net, dict(net.last_batch), record=False):
        layer = net.graph.layers[index]
        for top in layer.tops:
            if not _is_finite(result.blobs[top]):
                message = f"{summary}: it began in layer {quoted(layer.name)}, whose top {quoted(top)} is not finite"
                advice = _LOWER_THE_RATE if layer.bottoms and iteration else "check the data and the layer's settings"
                return Diagnostic("non-finite-loss", message, layer.span("name"), help=advice)
    return Diagnostic("non-finite-loss", f"{summary}, although every blob is finite", help=_LOWER_THE_RATE)
