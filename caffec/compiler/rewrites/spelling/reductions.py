"""Work along whole axes: sums, maxima and what is made of them. An axis that is reduced stays, with 1 for its size."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from caffec.compiler.rewrites.spelling import basic
from caffec.compiler.rewrites.spelling.arithmetic import add, exp, log, mul, power, sub
from caffec.compiler.rewrites.spelling.draft import Blob, unary
from caffec.compiler.rewrites.spelling.indexing import take
from caffec.compiler.rewrites.spelling.refusals import Unspellable, first_of
from caffec.compiler.rewrites.spelling.views import Tensor, draft_of, reshape, stored, stored_order, transpose
from caffec.ir.types import Array
from caffec.ir.window import Window


def mean(x: Tensor, axes: Iterable[int]) -> Tensor:
    return _reduce(x, "AVE", axes)


def total(x: Tensor, axes: Iterable[int]) -> Tensor:
    axes = list(axes)
    return mul(mean(x, axes), float(math.prod(x.shape[axis] for axis in axes)))


def largest(x: Tensor, axes: Iterable[int]) -> Tensor:
    return _reduce(x, "MAX", axes)


def _reduce(x: Tensor, method: str, axes: Iterable[int]) -> Tensor:
    order, restore = stored_order(x)
    x, folded = transpose(x, order), {order.index(axis) for axis in axes}
    for is_folded, group in itertools.groupby(range(x.ndim), folded.__contains__):
        run = list(group)
        if is_folded and any(x.shape[axis] > 1 for axis in run):
            shape = tuple(1 if axis in run else size for axis, size in enumerate(x.shape))
            x = reshape(_reduce_run(stored(x), method, run[0], run[-1] + 1), shape)
    return restore(x)


def _reduce_run(x: Blob, method: str, start: int, stop: int) -> Blob:
    count = math.prod(x.shape[start:stop])

    def by_pooling() -> Blob:
        images, axes = (x, range(start, stop)) if x.ndim == 4 and start > 1 else (basic.around(x, start, stop), [2])
        kernel = tuple(images.shape[axis] if axis in axes else 1 for axis in (2, 3))
        size = tuple(1 if axis in axes else images.shape[axis] for axis in (2, 3))
        return basic.pooling(images, method, Window(kernel, (1, 1), (0, 0), (1, 1)), size)

    def by_product() -> Blob:
        lines = basic.reshape(x, (*x.shape[:start], count, *x.shape[stop:]))
        return basic.mix(lines, start, np.full((1, count), 1 / count))

    if method == "MAX":
        return by_pooling()
    return first_of(by_product, by_pooling) if (start, stop) == (1, 2) else first_of(by_pooling, by_product)


def standardize(x: Tensor, axes: Iterable[int], eps: float) -> Tensor:
    """MVN will not do: its eps is outside the root."""
    axes = list(axes)
    centred = sub(x, mean(x, axes))
    return mul(centred, power(add(mean(power(centred, 2.0), axes), eps), -0.5))


def batch_norm(x: Tensor, means: Array, variances: Array, eps: float) -> Tensor:
    """By these statistics in phase TEST. In phase TRAIN a BatchNorm layer uses the batch's, and updates them."""
    if x.ndim > 1 and "BatchNorm" in draft_of(x).vocabulary:
        arrays = means, variances, np.ones(1)
        return unary("BatchNorm", stored(x), None, *arrays, batch_norm_param={"eps": eps})
    shape = (-1, *[1] * (x.ndim - 2))
    gains = 1 / np.sqrt(variances.astype(np.float64) + eps)
    return add(mul(x, gains.reshape(shape)), -(means * gains).reshape(shape))


def softmax(x: Tensor, axis: int) -> Tensor:
    order, restore = stored_order(x)
    return restore(unary("Softmax", stored(transpose(x, order)), softmax_param={"axis": order.index(axis)}))


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """The logarithm of Softmax would be minus infinity wherever that underflows."""
    shifted = sub(x, largest(x, [axis]))
    return sub(shifted, log(total(exp(shifted), [axis])))


def arg_max(x: Tensor, axis: int, last: bool) -> Tensor:
    """Caffe gives a tie to the last, so the first is found by searching backwards."""
    size = x.shape[axis]
    if not last:
        return sub(size - 1.0, arg_max(take(x, axis, np.arange(size)[::-1]), axis, last=True))
    order, restore = stored_order(x)
    blob, axis = stored(transpose(x, order)), order.index(axis)
    shape = basic.resized(blob.shape, axis, 1)
    return restore(unary("ArgMax", blob, shape, argmax_param={"axis": axis}, propagate_down=[False]))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's, where one of the two is a constant vector or matrix."""
    if isinstance(b, np.ndarray) and math.prod(b.shape[:-2]) == 1:
        y = _mix(a, a.ndim - 1, b.reshape(b.shape[-2:]).T if b.ndim > 1 else b[None])
    elif isinstance(a, np.ndarray) and math.prod(a.shape[:-2]) == 1:
        y = _mix(b, max(b.ndim - 2, 0), a.reshape(-1, a.shape[-1]))
    else:
        raise Unspellable("multiplies two tensors of which neither is one constant matrix")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    return reshape(y, (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *rows, *columns))


def _mix(x: Tensor, axis: int, matrix: Array) -> Tensor:
    order, restore = stored_order(x)
    return restore(basic.mix(stored(transpose(x, order)), order.index(axis), matrix, learns=True))


def lrn(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    if size % 2 == 0:
        raise Unspellable("has an even size")
    images = stored(x if x.ndim == 4 else reshape(x, (*x.shape[:2], math.prod(x.shape[2:]), 1)))
    return reshape(unary("LRN", images, lrn_param={"local_size": size, "alpha": alpha, "beta": beta, "k": k}), x.shape)
