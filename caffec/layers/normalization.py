"""BatchNorm, MVN and LRN."""

import math
from dataclasses import dataclass

from caffec import proto
from caffec.ir import ops, opset
from caffec.ir.graph import Value
from caffec.ir.types import Shape
from caffec.ir.window import Window
from caffec.layers import geometry
from caffec.layers.base import Expansion, all_tops, layer
from caffec.layers.forks import nvcaffe
from caffec.layers.shape_checks import check_window, require_images
from caffec.layers.site import LayerSite

# A sum across channels is unrolled.
MAX_LOCAL_SIZE = 1023


@dataclass(frozen=True)
class Groups:
    """The elements of a blob, grouped by their indices along `axes`."""

    shape: Shape
    axes: tuple[int, ...]

    @property
    def members(self) -> int:
        return math.prod(size for axis, size in enumerate(self.shape) if axis not in self.axes)

    def mean(self, x: Value) -> Value:
        return ops.unbroadcast(x, self.axes) / max(self.members, 1)

    def spread(self, per_group: Value) -> Value:
        return ops.broadcast(per_group, self.shape, self.axes)

    def standardize(self, x: Value, eps: float) -> tuple[Value, Value, Value, Value]:
        """The result, and each group's mean, variance and inverse deviation."""
        mean = self.mean(x)
        centred = x - self.spread(mean)
        variance = self.mean(centred * centred)
        inverse = 1 / ops.sqrt(variance + eps)
        return centred * self.spread(inverse), mean, variance, inverse

    def standardize_grad(self, y: Value, dy: Value, inverse_deviation: Value) -> Value:
        mean, slope = self.mean(dy), self.mean(dy * y)
        return (dy - self.spread(mean) - y * self.spread(slope)) * self.spread(inverse_deviation)


@layer(
    "BatchNorm",
    blocks=("batch_norm_param",),
    in_place=True,
    adapt_weights=nvcaffe.adapt_batch_norm_weights,
    any_size=True,
)
def batch_norm(site: LayerSite, x: Value) -> Expansion:
    param = site.message.batch_norm_param
    # A blob of one axis is one channel.
    groups = Groups(x.shape, () if x.rank == 1 else (site.axis(1, x, "bottom"),))
    if nvcaffe.has_scale_and_bias(site.message):
        return nvcaffe.scaled_batch_norm(site, x, groups)
    per_channel = x.shape[1:2]
    mean_sum, variance_sum = (site.param(per_channel or (1,), learnable=False) for _ in range(2))
    weight = site.param((1,), learnable=False)

    if param.use_global_stats if param.HasField("use_global_stats") else not site.training:
        factor = ops.reshape(ops.where(weight, 1 / weight, 0), ())
        mean, variance = (ops.reshape(total, per_channel) * factor for total in (mean_sum, variance_sum))
        gains = groups.spread(1 / ops.sqrt(variance + param.eps))
        return Expansion((x - groups.spread(mean)) * gains, lambda dy: dy * gains)

    y, mean, variance, inverse = groups.standardize(x, param.eps)
    fraction, unbiased = param.moving_average_fraction, groups.members / max(groups.members - 1, 1)
    site.assign(mean_sum, fraction * mean_sum + mean)
    site.assign(variance_sum, fraction * variance_sum + unbiased * variance)
    site.assign(weight, fraction * weight + 1)
    return Expansion(y, lambda dy: groups.standardize_grad(y, dy, inverse))


@layer("MVN", blocks=("mvn_param",), in_place=True, any_size=True, backward_reads=all_tops)
def mvn(site: LayerSite, bottom: Value) -> Expansion:
    param = site.message.mvn_param
    x = ops.reshape(bottom, bottom.shape + (1,) * (4 - bottom.rank))
    groups = Groups(x.shape, (0,) if param.across_channels else (0, 1))
    centred = x - groups.spread(groups.mean(x))
    if not param.normalize_variance:
        return Expansion(centred, lambda dy: ops.reshape(dy - groups.spread(groups.mean(dy)), bottom.shape))
    inverse = 1 / (ops.sqrt(groups.mean(centred * centred)) + param.eps)
    y = centred * groups.spread(inverse)
    # Caffe's gradient, which is exact only as far as eps is small beside the deviation.
    return Expansion(y, lambda dy: ops.reshape(groups.standardize_grad(y, dy, inverse), bottom.shape))


@layer("LRN", blocks=("lrn_param",), geometry=geometry.pointwise, any_size=True)
def lrn(site: LayerSite, x: Value) -> Expansion:
    param = site.message.lrn_param
    require_images(site, x)
    size, alpha, beta = int(param.local_size), float(param.alpha), float(param.beta)
    if size % 2 == 0:
        raise site.error("bad-window", f"has local_size {size}, which must be odd", "lrn_param", "local_size")
    site.layer.check_limit(size, MAX_LOCAL_SIZE, "has local_size {}", "lrn_param", "local_size")
    if proto.enum_name(param, "norm_region") == "ACROSS_CHANNELS":
        settings = (size, alpha, beta, param.k)
        return Expansion(ops.emit(opset.LRN(*settings), x), lambda dy: ops.emit(opset.LRNGrad(*settings), x, dy))

    window, plane = Window((size, size), (1, 1), (size // 2, size // 2), (1, 1)), x.shape[2:]
    check_window(site, x, window, "lrn_param")
    # Within a channel Caffe adds 1, whatever k is.
    scale = 1 + alpha * ops.ave_pool(x * x, window, plane)
    gain = ops.power(scale, -beta)

    def backward(dy: Value) -> Value:
        direct = dy * gain
        return direct - x * ops.ave_pool_grad(direct * x / scale, window, plane) * (2 * alpha * beta)

    return Expansion(x * gain, backward)
