"""A Caffe net as the PyTorch module that a PyTorch user would write, with the weights of a caffec net."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from caffec import proto
from caffec.ir.net import TRAIN, Layer
from caffec.ir.types import Shape
from caffec.layers import layer_types
from caffec.runtime.net import Net

Operation = Callable[..., Any]


class TorchNet(nn.Module):
    """Called with the tops of the net's data or Input layers, by name, it gives the net's outputs."""

    def __init__(self, net: Net) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self._outputs = list(net.graph.outputs)
        self._loss_weights: dict[str, float] = {}
        self._steps: list[tuple[Operation, list[str], list[str]]] = []
        layers = net.graph.layers
        merged = {index + 1 for index in range(len(layers) - 1) if _merges(layers[index], layers[index + 1])}
        for index, layer in enumerate(layers):
            self._loss_weights.update(pair for pair in zip(layer.tops, layer.loss_weights, strict=True) if pair[1])
            if index in merged or (not layer.bottoms and layer_types.get(layer.type).expand is None):
                continue
            if layer.type not in _BUILDERS:
                raise NotImplementedError(f"layer type {layer.type} has no PyTorch form here")
            last = index + 1 if index + 1 in merged else index
            uses = [use for each in range(index, last + 1) for use in net.info.uses[each]]
            weights = [torch.tensor(net.weights.data(use.param).read()).reshape(use.shape) for use in uses]
            operation = _BUILDERS[layer.type](layer, net.info.bottom_shapes[index][0], weights)
            if isinstance(operation, nn.Module):
                self.layers.append(operation.train(_is_training(layer)))
            self._steps.append((operation, layer.bottoms, layers[last].tops))
        read_later = {*self._outputs, *self._loss_weights}
        # Blobs are dropped after their last reader, as local variables would be.
        self._dead: list[set[str]] = []
        for _, bottoms, tops in reversed(self._steps):
            self._dead.insert(0, set(bottoms) - read_later - set(tops))
            read_later.update(bottoms)

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        blobs = dict(inputs)
        for (operation, bottoms, tops), dead in zip(self._steps, self._dead, strict=True):
            blobs.update(dict.fromkeys(tops, operation(*(blobs[name] for name in bottoms))))
            for name in dead:
                del blobs[name]
        return {name: blobs[name] for name in (*self._outputs, *self._loss_weights)}

    def loss(self, outputs: Mapping[str, Tensor]) -> Tensor:
        terms = [
            outputs[name] if weight == 1 else weight * outputs[name] for name, weight in self._loss_weights.items()
        ]
        return sum(terms[1:], terms[0])


def _merges(first: Layer, second: Layer) -> bool:
    return (first.type, second.type) == ("BatchNorm", "Scale") and second.bottoms == first.tops


def _is_training(layer: Layer) -> bool:
    param = layer.message.batch_norm_param
    return not param.use_global_stats if param.HasField("use_global_stats") else layer.phase == TRAIN


def _with_weights(module: nn.Module, weights: Sequence[Tensor]) -> nn.Module:
    for name, weight in zip(("weight", "bias"), weights, strict=False):
        setattr(module, name, nn.Parameter(weight.contiguous()))
    return module


def _pair(param: Any, field: str, stem: str, default: int) -> tuple[int, int]:
    if stem and param.HasField(f"{stem}_h"):
        return getattr(param, f"{stem}_h"), getattr(param, f"{stem}_w")
    value = getattr(param, field)
    values = [value] if isinstance(value, int) else list(value) or [default]
    return values[0], values[-1]


def _convolution(layer: Layer, shape: Shape, weights: Sequence[Tensor]) -> Operation:
    param = layer.message.convolution_param
    module = nn.Conv2d(
        shape[1],
        param.num_output,
        _pair(param, "kernel_size", "kernel", 0),
        _pair(param, "stride", "stride", 1),
        _pair(param, "pad", "pad", 0),
        _pair(param, "dilation", "", 1),
        param.group,
        param.bias_term,
        device="meta",
    )
    return _with_weights(module, weights)


def _inner_product(layer: Layer, shape: Shape, weights: Sequence[Tensor]) -> Operation:
    param = layer.message.inner_product_param
    linear = nn.Linear(math.prod(shape[param.axis :]), param.num_output, param.bias_term, device="meta")
    matrix, *bias = weights
    return nn.Sequential(
        nn.Flatten(param.axis), _with_weights(linear, [matrix.T if param.transpose else matrix, *bias])
    )


def _pooling(layer: Layer, shape: Shape, weights: Sequence[Tensor]) -> Operation:
    param = layer.message.pooling_param
    module = {"MAX": nn.MaxPool2d, "AVE": nn.AvgPool2d}[proto.enum_name(param, "pool")]
    kernel = shape[2:] if param.global_pooling else _pair(param, "kernel_size", "kernel", 0)
    stride, pad = _pair(param, "stride", "stride", 1), _pair(param, "pad", "pad", 0)
    return module(kernel, stride, pad, ceil_mode=proto.enum_name(param, "round_mode") == "CEIL")


def _lrn(layer: Layer, shape: Shape, weights: Sequence[Tensor]) -> Operation:
    param = layer.message.lrn_param
    size = param.local_size
    if proto.enum_name(param, "norm_region") == "ACROSS_CHANNELS":
        return nn.LocalResponseNorm(size, param.alpha, param.beta, param.k)
    return lambda x: x * (1 + param.alpha * functional.avg_pool2d(x * x, size, 1, size // 2)) ** -param.beta


def _batch_norm(layer: Layer, shape: Shape, weights: Sequence[Tensor]) -> Operation:
    """After the three blobs of statistics come those of the Scale layer, if one follows."""
    param = layer.message.batch_norm_param
    mean_sum, variance_sum, count, *affine = weights
    kind = nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d
    module = kind(shape[1], param.eps, 1 - param.moving_average_fraction, affine=False)
    factor = 1 / count.item() if count.item() else 0.0
    module.running_mean, module.running_var = mean_sum * factor, variance_sum * factor
    return _with_weights(module, affine)


def _relu(layer: Layer, shape: Shape, weights: Sequence[Tensor]) -> Operation:
    slope, in_place = layer.message.relu_param.negative_slope, bool(layer.in_place_tops)
    return nn.LeakyReLU(slope, in_place) if slope else nn.ReLU(in_place)


def _eltwise(layer: Layer, shape: Shape, weights: Sequence[Tensor]) -> Operation:
    param = layer.message.eltwise_param
    combine = {"SUM": torch.add, "PROD": torch.mul, "MAX": torch.maximum}[proto.enum_name(param, "operation")]

    def eltwise(*bottoms: Tensor) -> Tensor:
        total, *rest = [c * x for c, x in zip(param.coeff, bottoms, strict=True)] if param.coeff else bottoms
        for x in rest:
            total = combine(total, x)
        return total

    return eltwise


def _softmax_loss(layer: Layer, shape: Shape, weights: Sequence[Tensor]) -> Operation:
    """With Caffe's default normalization. Labels may be floats, as Caffe's are."""
    param = layer.message.loss_param
    ignored = {"ignore_index": param.ignore_label} if param.HasField("ignore_label") else {}
    return lambda x, label: functional.cross_entropy(x, label.long().reshape(len(x), *x.shape[2:]), **ignored)


_BUILDERS: dict[str, Callable[[Layer, Shape, Sequence[Tensor]], Operation]] = {
    "BatchNorm": _batch_norm,
    "Concat": lambda layer, *_: lambda *bottoms: torch.cat(bottoms, layer.message.concat_param.axis),
    "Convolution": _convolution,
    "Dropout": lambda layer, *_: nn.Dropout(layer.message.dropout_param.dropout_ratio),
    "Eltwise": _eltwise,
    "InnerProduct": _inner_product,
    "LRN": _lrn,
    "Pooling": _pooling,
    "ReLU": _relu,
    "Softmax": lambda layer, *_: nn.Softmax(layer.message.softmax_param.axis),
    "SoftmaxWithLoss": _softmax_loss,
    "Split": lambda *_: lambda x: x,
}
