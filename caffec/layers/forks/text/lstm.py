"""Lstm, which is older than BVLC's LSTM: it needs no sequence indicators, orders its blobs otherwise, and can clip."""

import math

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import shape_text
from caffec.layers.base import Expansion, all_bottoms, layer
from caffec.layers.recurrent import Recurrence, Weights, run_lstm
from caffec.layers.shape_checks import require_positive
from caffec.layers.site import LayerSite

_BLOCK = "lstm_param"


@layer("Lstm", bottoms=(1, 2), blocks=(_BLOCK,), any_size=True, backward_reads=all_bottoms)
def lstm(site: LayerSite, bottom: Value, indicators: Value | None = None) -> Expansion:
    """With sequence indicators, the state carries over from one pass to the next."""
    param = site.message.lstm_param
    require_positive(site, _BLOCK, "num_output", "batch_size")
    site.axis(1, bottom, "bottom")
    size = param.num_output
    # CTPN and caffe_ocr take (steps, streams, ...). The original has one axis for both, and `batch_size` streams.
    is_flat = bottom.rank == 2 or indicators is not None or param.batch_size not in (1, bottom.shape[1])
    leading = bottom.shape[: 1 if is_flat else 2]
    steps, streams = (leading[0] // param.batch_size, param.batch_size) if is_flat else leading
    if steps == 0 or steps * streams != math.prod(leading):
        message = f"needs one time step or more of each of {streams} streams, but gets {shape_text(bottom.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 0)
    x = ops.reshape(bottom, (steps, streams, math.prod(bottom.shape[len(leading) :])))
    for_input, for_hidden = (site.param((4 * size, width), param.weight_filler) for width in (x.shape[2], size))
    weights = Weights(for_input, site.param((4 * size,), param.bias_filler), [], for_hidden)
    if indicators is None:
        cont, initial, kept = ops.full_like(x, 1, (steps, streams)), [ops.full_like(x, 0, (streams, size))] * 2, []
    elif indicators.size == steps * streams:
        cont = ops.not_equal(ops.reshape(indicators, (steps, streams)), 0)
        initial = kept = [site.state((streams, size)) for _ in range(2)]
    else:
        message = f"needs {steps * streams} sequence indicators, but gets {shape_text(indicators.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 1)
    final, output, backward = run_lstm(Recurrence(x, cont, [], weights, initial), param.clipping_threshold)
    for state, value in zip(kept, final, strict=False):
        site.assign(state, value)

    def gradients(dy: Value) -> list[Value | None]:
        (dx,), diffs = backward(ops.reshape(dy, output.shape))
        return [
            ops.reshape(dx, bottom.shape),
            *[None] * len(site.layer.bottoms[1:]),
            diffs.input,
            diffs.hidden,
            diffs.bias,
        ]

    return Expansion(ops.reshape(output, (*leading, size)), gradients)


@layer("ContinuationIndicator", bottoms=(0, None), blocks=("continuation_indicator_param",), any_size=True)
def continuation_indicator(site: LayerSite, *_: Value) -> Expansion:
    """The sequence indicators for streams that all start at the first time step."""
    param = site.message.continuation_indicator_param
    require_positive(site, "continuation_indicator_param", "time_step", "batch_size")
    site.layer.check_size((param.time_step, param.batch_size))
    return Expansion(ops.iota_like(ops.broadcast(site.constant(0), (param.time_step, param.batch_size)), 0) > 0)
