"""Chooses an algorithm for each convolution, from its shapes and the CPU's vector width."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from caffec.backends.cpu.native import (
    depthwise,
    depthwise_gradient,
    direct,
    elementwise,
    margins,
    overlap_add,
    packing,
    product,
    sequences,
    winograd,
    winograd_gradient,
)
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.epilogue import EpilogueCode, epilogue_code
from caffec.backends.cpu.native.launch import Binder
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.tiles import panel_width
from caffec.ir.graph import Node, Value
from caffec.ir.layout import round_up
from caffec.ir.opset import AccumulatingMap, Conv, ConvDataGrad, Convolution, ConvWeightGrad
from caffec.ir.target import Target
from caffec.ir.types import Shape

# Rough costs, in cycles of one core.
_PER_VECTOR_PRODUCT = 0.55
_PER_TRANSFORMED_VECTOR = 3.5
_PER_WEIGHT_BYTE_READ = 0.24
_PER_WEIGHT_BYTE_PACKED = 0.4


@native.lowering(Conv)
def lower_conv(node: Node[Conv], target: Target) -> Sequence[Value]:
    op, (x, w), shape = node.op, node.inputs, node.outputs[0].shape
    if depthwise.suits(x, shape, op.groups, target):
        return [depthwise.conv(op.window, x, w, shape, op.groups, False, target)]
    if overlap_add.suits(op.window, x, shape[1], op.groups, False, target):
        return [overlap_add.conv(op.window, x, w, shape[2:], transposed=False)]
    if tile := _best_tile(op, x, w, shape, target):
        return [winograd.conv(winograd.WinogradConv(op.window, op.groups, shape[1], tile), x, w, False, target)]
    return [direct.conv(op, x, w, target)]


@native.lowering(ConvDataGrad)
def lower_data_grad(node: Node[ConvDataGrad], target: Target) -> Sequence[Value]:
    op, (dy, w), shape = node.op, node.inputs, node.outputs[0].shape
    if depthwise.suits(dy, shape, op.groups, target):
        return [depthwise.conv(op.window, dy, w, shape, op.groups, True, target)]
    if overlap_add.suits(op.window, dy, shape[1], op.groups, True, target):
        return [overlap_add.conv(op.window, dy, w, op.size, transposed=True)]
    if tile := _best_tile(op, dy, w, shape, target):
        # At stride 1 the data gradient is a convolution too, with the filters flipped.
        pad = tuple(taps - 1 - pad for taps, pad in zip(op.window.kernel, op.window.pad, strict=True))
        flipped = winograd.WinogradConv(dataclasses.replace(op.window, pad=pad), op.groups, shape[1], tile)
        return [winograd.conv(flipped, dy, w, True, target)]
    return [direct.data_grad(op, dy, w, target)]


@native.lowering(ConvWeightGrad)
def lower_weight_grad(node: Node[ConvWeightGrad], target: Target) -> Sequence[Value]:
    op, (x, dy) = node.op, node.inputs
    if depthwise_gradient.suits(op.window, x.shape, dy.shape, op.groups):
        return [depthwise_gradient.weight_grad(op, x, dy)]
    if op.winograd and (tiles := winograd.tile_sizes(op.window, x.shape[1], dy.shape[1], op.groups)):
        # No weights are read or packed here, so the largest tile always pays.
        return [winograd_gradient.weight_grad(op, x, dy, max(tiles), target)]
    return [direct.weight_grad(op, x, dy)]


def _best_tile(op: Convolution, x: Value, w: Value, shape: Shape, target: Target) -> int:
    """The cheapest Winograd tile, or 0 if the direct product is cheaper or is called for."""
    tiles = winograd.tile_sizes(op.window, x.shape[1], shape[1], op.groups) if op.winograd else ()
    return min((0, *tiles), key=functools.partial(_cost, op, x, w, shape, target)) if tiles else 0


def winograd_speed(node: Node[Conv], target: Target) -> float:
    """How many times as fast as the direct product the algorithm for a convolution is."""
    convolution = node.op, node.inputs[0], node.inputs[1], node.outputs[0].shape, target
    tile = _best_tile(*convolution)
    return _cost(*convolution, 0) / _cost(*convolution, tile) if tile else 1


def _cost(op: Convolution, x: Value, w: Value, shape: Shape, target: Target, tile: int) -> float:
    window, groups = op.window, op.groups
    lanes, channels, outputs = target.lanes(x.dtype), x.shape[1] // groups, shape[1] // groups
    vectors = round_up(outputs, panel_width(outputs, target, x.dtype)) // lanes
    points = (max(tile, 1) + window.kernel[0] - 1) ** 2
    places = shape[0] * math.prod(math.ceil(size / max(tile, 1)) for size in shape[2:])
    weight_bytes = points * channels * vectors * target.vector_bytes
    products = places * points * channels * vectors * _PER_VECTOR_PRODUCT
    transforms = places * points * (channels / lanes + vectors) * _PER_TRANSFORMED_VECTOR if tile else 0
    packing = 0 if w.invariant else weight_bytes * _PER_WEIGHT_BYTE_PACKED
    # Reading the weights overlaps with the products, though never fully.
    overlapped: float = (products**4 + (weight_bytes * _PER_WEIGHT_BYTE_READ) ** 4) ** 0.25
    return overlapped + transforms + packing


def _load_algorithms(binder: Binder, kernel: int, width: int, epilogue: EpilogueCode) -> None:
    winograd.load_functions(binder, kernel, width, epilogue)
    packing.pack_function(binder)
    margins.repair_function(binder)


def _precompile_alternatives(bind: Callable[[Any, Binder], list[Launch]]) -> Callable[[Any, Binder], list[Launch]]:
    """Another image size may bring padding, a line buffer or another algorithm, and is not to wait for LLVM."""

    def bind_all(node: Node[direct.DirectConv], binder: Binder) -> list[Launch]:
        op = node.op
        binder.foresee(elementwise.load_copies)
        binder.foresee(sequences.load_function)
        if winograd.tile_sizes(op.window, node.inputs[0].shape[1], op.outputs, op.groups):
            width, epilogue = node.inputs[1].shape[-1], epilogue_code(node)
            depth = node.inputs[0].shape[1] // op.groups * math.prod(op.window.kernel)
            binder.foresee(_load_algorithms, op.window.kernel[0], width, epilogue)
            binder.foresee(product.load_functions, width, op.outputs // op.groups, depth, epilogue)
        return bind(node, binder)

    return bind_all


def _can_accumulate(node: Node[Any]) -> bool:
    """Its rows must be pixels in order, and at any size: Winograd's tiles are not, nor a strided gradient's phases."""
    op = node.op
    is_phased = isinstance(op, direct.DirectDataGrad) and max(op.window.stride, default=1) > 1
    return not (is_phased or winograd.tile_sizes(op.window, node.inputs[0].shape[1], op.outputs, op.groups))


for _op, _bind in (direct.DirectConv, direct.bind_conv), (direct.DirectDataGrad, direct.bind_data_grad):
    native.kernel(_op, needs=direct.needs, epilogue=True)(_precompile_alternatives(_bind))
    native.region(_op, AccumulatingMap, needs=direct.needs, accepts=_can_accumulate)(_precompile_alternatives(_bind))
native.kernel(winograd.WinogradConv, needs=winograd.needs, epilogue=True)(_precompile_alternatives(winograd.bind))
