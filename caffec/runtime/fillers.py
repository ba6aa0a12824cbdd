"""Caffe's fillers. They draw from Caffe's distributions, though not Caffe's very numbers."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from caffec import proto
from caffec.diagnostics import Diagnostic, Origin
from caffec.ir.types import Array, Shape, shape_text
from caffec.proto import Message
from caffec.registry import Registry

Filler = Callable[[Message, Shape, Generator], Array]

fillers: Registry[Filler] = Registry("filler type")
filler = fillers.register


def check_filler(message: Message, shape: Shape, owner: str, origin: Origin) -> None:
    """Filling is put off until weights are needed, but its errors are not."""
    if message.type not in fillers:
        fillers.get(message.type, origin.span)
    if message.sparse != -1 and (message.type != "gaussian" or message.sparse < 0 or not shape):
        problem = "sets sparse, which must be 0 or more and needs the gaussian filler"
    elif message.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        problem = f"uses the bilinear filler on {shape_text(shape)}, but it needs square 2-D kernels"
    elif message.type == "uniform" and message.min > message.max:
        problem = "has a uniform filler whose min is above its max"
    elif message.type == "gaussian" and message.std < 0:
        problem = "has a gaussian filler with a negative std"
    else:
        return
    raise Diagnostic("bad-filler", f"{owner} {problem}", origin.span)


def fill(message: Message, shape: Shape, random: Generator) -> Array:
    return fillers.get(message.type)(message, shape, random) if math.prod(shape) else np.zeros(shape)


def _between(low: float, high: float, shape: Shape, random: Generator) -> Array:
    return np.asarray(random.random(shape, np.float32) * (high - low) + low)


def _fan(message: Message, shape: Shape) -> float:
    count = math.prod(shape)
    fan_in, fan_out = (count / size for size in (*shape, 1, 1)[:2])
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return fans[proto.enum_name(message, "variance_norm")]


@filler("constant")
def constant(message: Message, shape: Shape, random: Generator) -> Array:
    return np.broadcast_to(np.float32(message.value), shape)


@filler("uniform")
def uniform(message: Message, shape: Shape, random: Generator) -> Array:
    return _between(message.min, message.max, shape, random)


@filler("gaussian")
def gaussian(message: Message, shape: Shape, random: Generator) -> Array:
    numbers = random.standard_normal(shape, np.float32) * message.std + message.mean
    if message.sparse >= 0:
        numbers *= random.random(shape, np.float32) < message.sparse / shape[0]
    return np.asarray(numbers)


@filler("xavier")
def xavier(message: Message, shape: Shape, random: Generator) -> Array:
    bound = math.sqrt(3 / _fan(message, shape))
    return _between(-bound, bound, shape, random)


@filler("msra")
def msra(message: Message, shape: Shape, random: Generator) -> Array:
    return np.asarray(random.standard_normal(shape, np.float32) * math.sqrt(2 / _fan(message, shape)))


@filler("positive_unitball")
def positive_unitball(message: Message, shape: Shape, random: Generator) -> Array:
    numbers = random.random(shape)
    return np.asarray(numbers / numbers.sum(tuple(range(1, len(shape))), keepdims=True))


@filler("bilinear")
def bilinear(message: Message, shape: Shape, random: Generator) -> Array:
    size = shape[3]
    factor = math.ceil(size / 2)
    taps = 1 - np.abs(np.arange(size) / factor - (size - 1) / (2 * factor))
    return np.broadcast_to(np.outer(taps, taps), shape)
