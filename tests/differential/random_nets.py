"""Draws small nets. Each move adds layers that read the blob `x`, or does nothing if they would not fit it."""

import math

import numpy as np

from tests.differential.draft import Draft

MOST_ELEMENTS = 4000
MOVES = []


def move(weight):
    def register(function):
        MOVES.extend([function] * weight)
        return function

    return register


def draw_net(seed):
    random = np.random.default_rng(seed)
    net = Draft(random, "TRAIN" if random.random() < 0.6 else "TEST", random.random() < 0.7, random.random() < 0.75)
    spatial = [net.number(3, 9) for _ in range(net.one_of(1, 2, 2, 2, 2, 2, 2, 3))]
    data = net.normal((net.number(1, 3), net.one_of(1, 2, 3, 4, 6, 17), *spatial))
    net.blobs.append(data)
    while not net.shareable:
        convolution(net, data)
    length = len(net.lines) + net.number(3, 12)
    while len(net.lines) < length:
        x = net.blobs[-1] if net.chance(0.65) else net.one_of(*net.blobs)
        net.one_of(*MOVES)(net, x if x.rank else data)
    for blob in [blob for blob in net.blobs if not (blob.read or blob.weighted)]:
        add_loss(net, blob)
    return net


def replaced(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def add_learned(net, kind, x, shape, bias, **fields):
    if min(shape) < 1 or math.prod(shape) > MOST_ELEMENTS:
        return
    rate = net.one_of(None, None, 2, 0) if net.shareable else None
    fields["param"] = [{"name": f'"shared{len(net.lines)}_{index}"', "lr_mult": rate} for index in range(1 + bias)]
    net.shareable.append((x.shape, shape, kind, fields))
    weight = 0.25 if net.chance(0.1) else None
    net.add(kind, [x], shape, disposable=True, loss_weight=weight, **fields).weighted = bool(weight)


@move(7)
def convolution(net, x):
    axes = x.rank - 2
    if not 1 <= axes <= 3:
        return
    ranges = [(1, 3), (1, 2), (0, 2), (1, 2)]
    kernel, stride, pad, dilation = ([net.number(*bounds) for _ in range(axes)] for bounds in ranges)
    if net.chance():
        # The windows that real nets use, and that have kernels of their own.
        size = net.one_of(1, 3, 3, 5)
        kernel, stride, pad, dilation = ([value] * axes for value in (size, net.one_of(1, 1, 2), size // 2, 1))
    group = net.one_of(1, net.one_of(*(each for each in range(1, x.shape[1] + 1) if x.shape[1] % each == 0)))
    outputs, bias = group * (net.one_of(1, 2, 5, 16, 19) if group == 1 else net.number(1, 2)), net.chance(0.7)
    reach = [d * (k - 1) + 1 - 2 * p for k, p, d in zip(kernel, pad, dilation, strict=True)]
    windows = list(zip(x.shape[2:], reach, stride, strict=True))
    if net.chance(0.25):
        kind, size = "Deconvolution", [s * (n - 1) + r for n, r, s in windows]
    else:
        kind, size = "Convolution", [(n - r) // s + 1 for n, r, s in windows]
    param = {"kernel_size": kernel, "stride": stride, "pad": pad, "dilation": dilation, "group": group}
    param |= {"num_output": outputs, "bias_term": bias}
    add_learned(net, kind, x, (x.shape[0], outputs, *size), bias, convolution_param=param)


@move(2)
def inner_product(net, x):
    axis, outputs, bias = net.number(min(1, x.rank - 1), x.rank - 1), net.number(1, 9), net.chance(0.7)
    param = {"num_output": outputs, "axis": net.axis(axis, x), "bias_term": bias, "transpose": net.chance(0.3)}
    add_learned(net, "InnerProduct", x, (*x.shape[:axis], outputs), bias, inner_product_param=param)


@move(3)
def share_weights(net, x):
    bottom_shape, top_shape, kind, fields = net.one_of(*net.shareable)
    bottom = net.one_of(*(blob for blob in net.blobs if blob.shape == bottom_shape))
    net.add(kind, [bottom], top_shape, disposable=True, **fields)


@move(3)
def pooling(net, x):
    kernel = net.number(2, 3)
    if x.rank != 4 or min(x.shape[2:]) < kernel:
        return
    method, stride, pad = net.one_of("MAX", "AVE"), net.number(1, kernel), net.number(0, kernel - 1)
    size = [math.ceil((n + 2 * pad - kernel) / stride) + 1 for n in x.shape[2:]]
    size = [out - ((out - 1) * stride >= n + pad) for out, n in zip(size, x.shape[2:], strict=True)]
    param = {"pool": method, "kernel_size": kernel, "stride": stride, "pad": pad}
    if net.chance(0.15):
        param, size = {"pool": method, "global_pooling": True}, (1, 1)
    net.add("Pooling", [x], (*x.shape[:2], *size), disposable=True, pooling_param=param)


@move(1)
def lrn(net, x):
    if x.rank == 4:
        param = {"local_size": net.one_of(1, 3, 5), "alpha": 0.5, "beta": net.one_of(0.75, 0.6), "k": net.one_of(1, 2)}
        net.add("LRN", [x], x.shape, lrn_param=param | {"norm_region": net.one_of("ACROSS_CHANNELS", "WITHIN_CHANNEL")})


@move(3)
def batch_norm(net, x):
    # The variance of a handful of numbers can be so small that rounding decides the result.
    if x.rank > 1 and x.size // x.shape[1] >= 12:
        param = {"use_global_stats": net.one_of(None, None, True, False), "eps": 0.01}
        y = net.add_elementwise("BatchNorm", x, disposable=True, batch_norm_param=param)
        if net.chance(0.7):
            net.add_elementwise("Scale", y, disposable=True, scale_param={"bias_term": True})


@move(2)
def scale_or_bias(net, x):
    axis = net.number(0, x.rank - 1)
    kind, param = net.one_of("Scale", "Bias"), {"axis": net.axis(axis, x)}
    num_axes = net.number(0, x.rank - axis)
    if num_axes and net.chance(0.3):
        operand = net.normal(x.shape[axis : axis + num_axes])
        net.add(kind, [x, operand], x.shape, disposable=True, **{f"{kind.lower()}_param": param})
    else:
        net.add_elementwise(kind, x, disposable=True, **{f"{kind.lower()}_param": param | {"num_axes": num_axes}})


@move(4)
def relu(net, x):
    slope = net.one_of(None, None, None, 0.1, -0.5)
    net.add_elementwise("ReLU", x, in_place_is_right=slope != -0.5, relu_param={"negative_slope": slope})


@move(4)
def activation(net, x):
    kind = net.one_of("Sigmoid", "TanH", "ELU", "Exp", "PReLU", "BNLL", "Power", "Log", "Dropout", "Softmax")
    if kind in ("Sigmoid", "TanH", "BNLL"):
        net.add_elementwise(kind, x, in_place_is_right=kind != "BNLL")
    elif kind == "ELU":
        net.add_elementwise(kind, x, elu_param={"alpha": net.one_of(1, 0.5)})
    elif kind == "Exp":
        param = {"base": net.one_of(None, 2), "scale": -0.2, "shift": net.one_of(0, 1)}
        net.add_elementwise(kind, net.add("AbsVal", [x], x.shape, disposable=True), exp_param=param)
    elif kind == "PReLU" and x.rank > 1:
        net.add_elementwise(kind, x, disposable=True, prelu_param={"channel_shared": net.chance()})
    elif kind == "Dropout" and (net.phase == "TEST" or not net.caffe_is_oracle):
        net.add_elementwise(kind, x, disposable=x.disposable, dropout_param={"dropout_ratio": 0.3})
    elif kind == "Softmax":
        net.add(kind, [x], x.shape, softmax_param={"axis": net.axis(net.number(0, x.rank - 1), x)})
    elif kind in ("Power", "Log"):
        param = {"power": net.one_of(1, 2, 0.5, -1, 1.3)} if kind == "Power" else {"base": net.one_of(None, 10)}
        fields = {f"{kind.lower()}_param": param | {"scale": 0.5, "shift": 1}}
        net.add_elementwise(kind, net.add("AbsVal", [x], x.shape), in_place_is_right=False, **fields)


@move(1)
def activation_that_caffe_1_0_lacks(net, x):
    if not net.caffe_is_oracle:
        kind, param = net.one_of(("Swish", {"beta": 1.5}), ("Clip", {"min": -0.5, "max": 0.75}))
        net.add_elementwise(kind, x, **{f"{kind.lower()}_param": param})


@move(4)
def eltwise(net, x):
    alike = [blob for blob in net.blobs if blob.shape == x.shape and blob is not x] or [x]
    bottoms = [x, *(net.one_of(*alike) for _ in range(net.one_of(1, 1, 2)))]
    operation = net.one_of("SUM", "SUM", "PROD", "MAX")
    coeff = [net.one_of(1, -0.75, 0.5) for _ in bottoms] if operation == "SUM" and net.chance() else None
    net.add("Eltwise", bottoms, x.shape, operation == "SUM", eltwise_param={"operation": operation, "coeff": coeff})


@move(4)
def concat(net, x):
    axis = min(net.one_of(1, net.number(0, 4)), x.rank - 1)
    fitting = [b for b in net.blobs if b.rank == x.rank and replaced(b.shape, axis, 0) == replaced(x.shape, axis, 0)]
    bottoms = [net.one_of(*fitting) for _ in range(net.number(1, 2))]
    bottoms.insert(net.number(0, len(bottoms)), x)
    shape = replaced(x.shape, axis, sum(blob.shape[axis] for blob in bottoms))
    if math.prod(shape) <= MOST_ELEMENTS:
        net.add("Concat", bottoms, shape, disposable=True, concat_param={"axis": net.axis(axis, x)})


@move(3)
def slice_(net, x):
    axis = net.number(0, x.rank - 1)
    if x.shape[axis] > 1:
        points = sorted({net.number(1, x.shape[axis] - 1) for _ in range(net.number(1, 2))})
        shapes = [replaced(x.shape, axis, int(size)) for size in np.diff([0, *points, x.shape[axis]])]
        net.add_many("Slice", [x], shapes, True, slice_param={"axis": net.axis(axis, x), "slice_point": points})


@move(3)
def reshape(net, x):
    # In Caffe these layers lend their gradient's memory to their top, and Flatten swaps it: the gradient is lost.
    loses_gradient = net.caffe_is_oracle and x.producer in ("Reshape", "LSTM", "RNN")
    if net.chance() and x.rank > 1 and not loses_gradient:
        axis = net.number(1, x.rank - 1)
        y = net.add("Flatten", [x], (*x.shape[:axis], math.prod(x.shape[axis:])), flatten_param={"axis": axis})
    else:
        shape = (
            x.shape[0],
            *map(int, net.random.permutation((*x.shape[1:], 1, 1, 1)[:3] if x.rank < 4 else x.shape[1:])),
        )
        y = net.add("Reshape", [x], shape, reshape_param={"shape": {"dim": [0, -1, *shape[2:]]}})
    if net.chance():
        relu(net, y)


@move(1)
def tile(net, x):
    axis, tiles = net.number(0, x.rank - 1), net.number(1, 3)
    if x.size * tiles <= MOST_ELEMENTS:
        shape = replaced(x.shape, axis, x.shape[axis] * tiles)
        net.add("Tile", [x], shape, disposable=True, tile_param={"axis": net.axis(axis, x), "tiles": tiles})


@move(1)
def reduction(net, x):
    axis = net.number(0, x.rank - 1)
    operation = net.one_of("SUM", "ASUM", "SUMSQ", "MEAN")
    coeff = 2 if operation == "MEAN" else 1 / math.prod(x.shape[axis:])
    net.add("Reduction", [x], x.shape[:axis], reduction_param={"axis": axis, "operation": operation, "coeff": coeff})


@move(1)
def crop(net, x):
    axis = net.number(0, x.rank - 1)
    shape = (*x.shape[:axis], *(net.number(1, size) for size in x.shape[axis:]))
    offset = [net.number(0, whole - part) for whole, part in zip(x.shape[axis:], shape[axis:], strict=True)]
    net.add("Crop", [x, net.normal(shape)], shape, disposable=True, crop_param={"axis": axis, "offset": offset})


@move(1)
def recurrent(net, x):
    if x.rank < 3 or x.shape[0] > 3:
        return
    bottoms = [x, net.input(net.random.random(x.shape[:2]) < 0.7)]
    if net.chance(0.3):
        bottoms.append(net.normal((x.shape[1], 3)))
    size = net.number(1, 5)
    net.add(net.one_of("LSTM", "RNN"), bottoms, (*x.shape[:2], size), recurrent_param={"num_output": size})


@move(1)
def look_up(net, x):
    # Under force_backward, Caffe aborts over the gradient of the indices.
    if net.force_backward:
        return
    indices = net.input(net.random.integers(0, x.shape[0], net.number(1, 4)))
    if net.chance():
        net.add("BatchReindex", [x, indices], (*indices.shape, *x.shape[1:]), disposable=True)
    else:
        net.add("Embed", [indices], (*indices.shape, 3), True, embed_param={"input_dim": x.shape[0], "num_output": 3})


def add_loss(net, x):
    kind = net.one_of("EuclideanLoss", "EuclideanLoss", "SoftmaxWithLoss", "SigmoidCrossEntropyLoss", "HingeLoss")
    if not 2 <= x.rank <= 4:
        shape = (x.shape[0] if x.rank else 1, math.prod(x.shape[1:]))
        x = net.add("Reshape", [x], shape, reshape_param={"shape": {"dim": list(shape)}})
    if kind == "EuclideanLoss":
        net.add_loss(kind, [x, net.normal(x.shape)])
    elif kind == "SigmoidCrossEntropyLoss":
        net.add_loss(kind, [x, net.input(net.random.random(x.shape))])
    elif kind == "HingeLoss":
        labels = net.input(net.random.integers(0, x.size // x.shape[0], x.shape[:1]))
        net.add_loss(kind, [x, labels], hinge_loss_param={"norm": net.one_of("L1", "L2")})
    else:
        labels = net.input(net.random.integers(0, x.shape[1], replaced(x.shape, 1, 1)))
        param = {"ignore_label": net.one_of(None, 0), "normalization": net.one_of(None, "FULL", "BATCH_SIZE")}
        net.add_loss(kind, [x, labels], loss_param=param)
