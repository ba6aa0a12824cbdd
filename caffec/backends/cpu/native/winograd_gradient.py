"""The weight gradient by Winograd's algorithm: the transpose of the forward one.

A task owns a block of channels by a block of outputs. It transforms their tiles a few at a time and sums the
products in Winograd's domain, all within the second-level cache, and transforms the sums back once.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native import cook_toom
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val, minimum
from caffec.backends.cpu.native.direct import DirectWeightGrad, as_filters
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.images import CHANNELS_LAST, Image
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.long_sums import CARRY_BYTES, carry, carry_elements, place_in_run
from caffec.backends.cpu.native.prefetching import PrefetchQueue
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.tiles import TileCall, Tiles, bind_tiles, panel_width
from caffec.backends.cpu.native.winograd import tile_sizes
from caffec.backends.cpu.native.winograd_tiles import (
    MAX_POINTS,
    InputTransform,
    TileRows,
    Tiling,
    input_transform,
    list_pixels,
    prefetch_pixels,
)
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, row_major
from caffec.ir.opset import ConvWeightGrad
from caffec.ir.sizes import smaller
from caffec.ir.target import Target
from caffec.ir.types import Shape

_BLOCK_CHANNELS = 64
# About so many outputs, in whole panels. Each block of them transforms x anew.
_BLOCK_COLUMNS = 64
_BLOCK_TILES = 32
# With fewer blocks of weights than this, their sums over tiles are cut as well.
_ENOUGH_TASKS = 16


@dataclass(frozen=True)
class WinogradWeightGrad(DirectWeightGrad):
    """(x, dy), with the result of its parent."""

    tile: int

    def fits(self, x: Shape, dy: Shape) -> bool:
        suits = len(x) == 4 and self.tile in tile_sizes(self.window, x[1], dy[1], self.groups)
        return suits and dy[2:] == self.window.convolved(x[2:]) and 0 < self.sums <= Tiling.total(dy, self.tile)


def weight_grad(op: ConvWeightGrad, x: Value, dy: Value, tile: int, target: Target) -> Value:
    (shape,) = op.infer([x.shape, dy.shape])
    columns = shape[0] // op.groups
    blocks = math.ceil(columns / _block_columns(columns, panel_width(columns, target, x.dtype)))
    wanted = math.ceil(_ENOUGH_TASKS / (op.groups * blocks * math.ceil(shape[1] / _BLOCK_CHANNELS)))
    sums = smaller(wanted, math.ceil(Tiling.total(dy.shape, tile) / (2 * _BLOCK_TILES))) if wanted > 1 else 1
    partial = WinogradWeightGrad(op.window, op.groups, sums, tile)
    return as_filters(ops.emit(partial, x, dy), shape, add_up=wanted > 1)


def _block_columns(columns: int, width: int) -> int:
    panels = math.ceil(columns / width)
    return math.ceil(panels / math.ceil(panels / round(_BLOCK_COLUMNS / width))) * width


class _Arguments(NamedTuple):
    transform_x: Word
    transform_dy: Word
    pad_top: Word
    pad_left: Word
    zeros: Word
    # Offset tables of the channels and the tiles of a transformed block of x.
    channel_rows: Word
    tile_steps: Word
    outputs: Word


class _Task(NamedTuple):
    result: Word
    first_tile: Word
    tiles: Word
    first_channel: Word
    channels: Word
    first_column: Word
    columns: Word


def _needs(node: Node) -> Needs:
    return [CHANNELS_LAST, CHANNELS_LAST], Need(row_major(3), dense=True)


def _point_strides(width: int, lanes: int) -> tuple[int, int, int]:
    """In scratch, of x, and for one panel of dy and of the sums. A vector more spreads points over the cache."""
    return _BLOCK_TILES * _BLOCK_CHANNELS + lanes, _BLOCK_TILES * width + lanes, _BLOCK_CHANNELS * width + lanes


@native.kernel(WinogradWeightGrad, needs=_needs)
def bind_weight_grad(node: Node[WinogradWeightGrad], binder: Binder) -> list[Launch]:
    op, (x, dy) = node.op, node.operands
    sums, depth, outputs = node.outputs[0].shape
    kernel, channels, columns = op.window.kernel[0], x.shape[1] // op.groups, outputs // op.groups
    width = panel_width(columns, binder.target, binder.dtype)
    part, group = np.arange(sums)[:, None, None, None], np.arange(op.groups)[:, None, None]
    first_tile, tiles = (each[part] for each in pieces(Tiling.total(dy.shape, op.tile), sums))
    channel, count = (each[:, None] for each in pieces(channels, math.ceil(channels / _BLOCK_CHANNELS), binder.lanes))
    block = _block_columns(columns, width)
    column = np.arange(0, columns, block)
    start = (part * depth + channel * kernel**2) * outputs + group * columns + column
    task = _Task(
        binder.address(node.outputs[0]) + start * binder.itemsize,
        first_tile,
        tiles,
        group * channels + channel,
        count,
        group * columns + column,
        np.minimum(columns - column, block),
    )
    arguments = _Arguments(
        input_transform(binder, op.tile, kernel),
        input_transform(binder, op.tile, kernel, "outputs"),
        op.window.pad[0],
        op.window.pad[1],
        binder.shared_zeros(max(_BLOCK_CHANNELS, width)),
        binder.offset_table([_BLOCK_CHANNELS], [1]),
        binder.offset_table([_BLOCK_TILES], [_BLOCK_CHANNELS]),
        outputs,
    )
    images = [*Image.of(x, binder), *Image.of(dy, binder)]
    words = [*arguments, *Tiling.of(dy.shape, op.tile), *images, bind_tiles(binder, width).functions]
    function = binder.function(_weight_grad_kernel, op.tile, kernel, width)
    x_stride, dy_stride, sum_stride = _point_strides(width, binder.lanes)
    points = MAX_POINTS * block // width
    carried = carry_elements(binder, points * sum_stride, math.ceil(tiles.max() / _BLOCK_TILES))
    scratch = MAX_POINTS * x_stride + points * (dy_stride + sum_stride) + carried
    return [binder.launch(function, words, task_table(task), scratch)]


def _weight_grad_kernel(k: Emitter, tile: int, kernel: int, width: int) -> None:
    words, task_words, xs = kernel_inputs(k)
    arguments, tiling, x, dy = words.record(_Arguments), words.record(Tiling), words.record(Image), words.record(Image)
    tiles, task = Tiles.read(k, words, width), task_words.record(_Task)
    x = x._replace(address=k.advance(x.address, task.first_channel))
    dy = dy._replace(address=k.advance(dy.address, task.first_column))
    size = tile + kernel - 1
    x_stride, dy_stride, sum_stride = _point_strides(width, k.lanes)
    # The panels of a point follow each other.
    panels = (task.columns + width - 1) // width
    dys = k.advance(xs, size**2 * x_stride)
    sums = k.advance(dys, panels * (size**2 * dy_stride))
    carried = k.advance(sums, panels * (size**2 * sum_stride))

    pixels, queue = k.stack(8 * MAX_POINTS), PrefetchQueue(k, width)
    blocks = (task.tiles + _BLOCK_TILES - 1) // _BLOCK_TILES
    for block in k.range(0, blocks):
        done = block * _BLOCK_TILES
        count = minimum(task.tiles - done, _BLOCK_TILES)
        for index in k.range(0, count):
            image, top, left = tiling.corner(task.first_tile + done + index)
            list_pixels(k, pixels, x, image, top - arguments.pad_top, left - arguments.pad_left, size, arguments.zeros)
            k.call(
                arguments.transform_x,
                *InputTransform(pixels, task.channels, k.advance(xs, index * _BLOCK_CHANNELS), x_stride),
            )
            for panel in k.range(0, panels):
                part = dy._replace(address=k.advance(dy.address, panel * width))
                list_pixels(k, pixels, part, image, top, left, tile, arguments.zeros)
                columns, destination = minimum(task.columns - panel * width, width), panel * dy_stride + index * width
                transform = InputTransform(pixels, columns, k.advance(dys, destination), panels * dy_stride)
                k.call(arguments.transform_dy, *transform)
        following = done + _BLOCK_TILES
        next_count = minimum(task.tiles - following, _BLOCK_TILES)
        upcoming = TileRows(k, tiling, task.first_tile + following, next_count, task.channels * panels * size**2)
        for product in k.range(0, panels * size**2):
            a, b = k.advance(xs, product // panels * x_stride), k.advance(dys, product * dy_stride)
            for row, height in tiles.cover(k, task.channels):
                queue.begin(count)
                for image, line, left in upcoming.share(height):
                    prefetch_pixels(k, queue, dy, image, line, left, tile, task.columns)
                    # Earlier tiles have read the rest of x's.
                    last = line - arguments.pad_top + (kernel - 1), left - arguments.pad_left + (kernel - 1)
                    prefetch_pixels(k, queue, x, image, *last, tile, task.channels)
                rows, totals = arguments.channel_rows + row * 4, k.advance(sums, product * sum_stride + row * width)
                # The sums may not all fit in the second-level cache, so it fetches the next product's.
                ahead = k.advance(totals, sum_stride), height * (width * k.itemsize) // _BLOCK_TILES, *queue.entries()
                tiles.run(
                    k, height, TileCall(a, rows, arguments.tile_steps, count, b, totals, place_in_run(block), *ahead)
                )
            start = product * sum_stride
            carry(k, [k.advance(sums, start)], carried + start * CARRY_BYTES, task.channels * width, block, blocks)

    def transform_back(channel: Val, column: Val) -> None:
        mask = k.first_lanes(minimum(task.columns - column, k.lanes))
        source = k.advance(sums, column // width * sum_stride + channel * width + column % width)
        result = k.advance(task.result, channel * kernel**2 * arguments.outputs + column)
        cook_toom.in_two_dimensions(
            k,
            cook_toom.from_points,
            cook_toom.transforms(tile, kernel).taps,
            lambda i, j: k.load(source, panels * ((i * size + j) * sum_stride)),
            lambda i, j, value: k.store(result, (i * kernel + j) * arguments.outputs, value, mask),
        )

    for channel in k.range(0, task.channels):
        for column in k.range(0, task.columns, k.lanes):
            transform_back(channel, column)
