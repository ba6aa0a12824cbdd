"""SmoothL1Loss, as Fast R-CNN, Faster R-CNN and R-FCN each have it."""

import math
from collections.abc import Sequence

from caffec.ir import ops
from caffec.ir.graph import Operand, Value
from caffec.layers.base import Expansion, layer
from caffec.layers.forks.neighbours import of_same_type, with_block
from caffec.layers.loss_support import normalizer
from caffec.layers.shape_checks import require_one_shape
from caffec.layers.site import LayerSite

_BLOCK = "smooth_l1_loss_param"


@layer("SmoothL1Loss", bottoms=(2, 4), tops=(1, 2), blocks=(_BLOCK, "loss_param"), loss=True, any_size=True)
def smooth_l1_loss(site: LayerSite, *bottoms: Value) -> Expansion:
    sigma = site.message.smooth_l1_loss_param.sigma
    if not sigma > 0:
        raise site.error("missing-field", "needs a positive sigma", _BLOCK, "sigma")
    return smooth_l1(site, bottoms, sigma, _default_normalization(site))


def smooth_l1(site: LayerSite, given: Sequence[Value], sigma: float, normalization: str | None) -> Expansion:
    """A third bottom weighs the differences, and a fourth their losses. A second top has each position's loss.

    `normalization` is the default for `loss_param`. With None the divisor is always the batch size.
    """
    site.axis(0, given[0], "bottom")
    # The forks compare shapes as four axes.
    bottoms = [ops.reshape(each, each.shape + (1,) * (4 - each.rank)) for each in given]
    require_one_shape(site, bottoms)
    weights: list[Operand] = [*bottoms[2:], 1.0, 1.0]
    inside, outside = weights[:2]
    items, _, *plane = bottoms[0].shape
    divisor = normalizer(site, items, items * math.prod(plane), None, normalization) if normalization else max(items, 1)
    sharpness = sigma**2
    error = (bottoms[0] - bottoms[1]) * inside
    near = abs(error) < 1 / sharpness
    losses = ops.where(near, 0.5 * sharpness * error * error, abs(error) - 0.5 / sharpness) * outside

    def backward(dy: Value, *_: Value) -> list[Value]:
        slope = ops.where(near, sharpness * error, ops.sign(error)) * (dy / divisor)
        # The forks with three bottoms leave the weights out of the gradient, which matters unless they are 0 or 1.
        if len(bottoms) == 4:
            slope = slope * inside * outside
        return [ops.reshape(slope, given[0].shape), ops.reshape(-slope, given[1].shape)]

    tops = [ops.sum(losses) / divisor]
    if site.top_count == 2:
        tops.append(ops.reshape(ops.sum(losses, [1]), (losses.shape[0], 1, *losses.shape[2:])))
    return Expansion(tops, backward)


def _default_normalization(site: LayerSite) -> str | None:
    """R-FCN follows `loss_param`, and by default counts positions. The others divide by the batch size."""
    if len(site.message.bottom) == 4 or site.message.HasField(_BLOCK):
        if site.message.HasField("loss_param"):
            message = "has loss_param, which Faster R-CNN's SmoothL1Loss ignores: it divides by the batch size"
            site.warn("ignored-field", message, "loss_param")
        return None
    is_rfcn = bool(with_block(site.layer, "psroi_pooling_param")) or any(
        each.message.HasField("loss_param") or len(each.message.top) == 2 for each in of_same_type(site.layer)
    )
    return "VALID" if is_rfcn else "BATCH_SIZE"
