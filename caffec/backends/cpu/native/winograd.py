"""Convolution by Winograd's minimal filtering, a block of tiles at a time so that its transforms stay in cache."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val, minimum, select
from caffec.backends.cpu.native.cook_toom import TILES
from caffec.backends.cpu.native.direct import DirectConv
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode, bind_epilogue
from caffec.backends.cpu.native.images import CHANNELS_LAST, Image
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.packing import filter_matrices, is_packed
from caffec.backends.cpu.native.prefetching import PrefetchQueue, exceed_caches
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.tiles import Prefetcher, TileCall, Tiles, bind_tiles, panel_width
from caffec.backends.cpu.native.winograd_filters import WinogradFilters, filter_function
from caffec.backends.cpu.native.winograd_tiles import (
    MAX_POINTS,
    InputTransform,
    OutputTransform,
    TileRows,
    Tiling,
    input_transform,
    list_pixels,
    output_transform,
    prefetch_pixels,
)
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, round_up, row_major
from caffec.ir.target import Target
from caffec.ir.types import Shape
from caffec.ir.window import Window

_MIN_CHANNELS = 16
_L2_SHARE = 900 / 1024
# Weights that do not fit in cache are read again for each block, which takes this many tiles to pay for.
_TILES_TO_PAY_FOR_WEIGHTS = 48
_MIN_TASK_TILES = 4


@dataclass(frozen=True)
class WinogradConv(DirectConv):
    """(x, transformed filters). The padding in `window` may be negative."""

    tile: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        x, filters = shapes
        self.require_images(shapes, self.outputs)
        self.require(len(x) == 4 and self.tile in tile_sizes(self.window, x[1], self.outputs, self.groups), shapes)
        rows = ((self.tile + self.window.kernel[0] - 1) ** 2, x[1] // self.groups)
        self.require(is_packed(filters, self.groups, rows, self.outputs // self.groups), shapes)
        return [(x[0], self.outputs, *self.window.convolved(x[2:]))]


def tile_sizes(window: Window, channels: int, outputs: int, groups: int) -> tuple[int, ...]:
    """The tiles that can compute such a convolution, on images of any size."""
    is_plain = window.stride == window.dilation == (1, 1) and window.kernel[0] == window.kernel[1]
    return TILES.get(window.kernel[0], ()) if is_plain and min(channels, outputs) >= _MIN_CHANNELS * groups else ()


def conv(op: WinogradConv, x: Value, w: Value, transposed: bool, target: Target) -> Value:
    matrices = filter_matrices(w, op.groups, transposed)
    width = panel_width(matrices.shape[3], target, w.dtype)
    return ops.emit(op, x, ops.emit(WinogradFilters(op.tile, op.window.kernel[0], width, transposed), matrices))


def needs(node: Node) -> Needs:
    return [CHANNELS_LAST, Need(row_major(5), dense=True)], CHANNELS_LAST


def load_functions(binder: Binder, kernel: int, width: int, epilogue: EpilogueCode) -> None:
    binder.function(_winograd_kernel, width, epilogue)
    for tile in TILES[kernel]:
        for function in (filter_function, input_transform, output_transform):
            function(binder, tile, kernel)


class _Arguments(NamedTuple):
    transform_input: Word
    transform_output: Word
    # The side of a tile of the input.
    size: Word
    pad_top: Word
    pad_left: Word
    height: Word
    width: Word
    channels: Word
    zeros: Word
    # Offset tables of the tiles and the channels of one point of the transformed input.
    tile_rows: Word
    channel_steps: Word
    # In scratch, how far apart the points of the transformed input lie, and those of the products after it.
    input_stride: Word
    product_stride: Word
    # 1 if the images are too large to be in the cache, and else 0.
    prefetches: Word


class _Task(NamedTuple):
    first_channel: Word
    filters: Word
    first_tile: Word
    tiles: Word
    first_column: Word
    columns: Word


def bind(node: Node[WinogradConv], binder: Binder) -> list[Launch]:
    op, (x, filters), lanes = node.op, node.operands, binder.lanes
    shape, (groups, panels, points, channels, width) = node.outputs[0].shape, filters.shape
    kernel, columns, total = op.window.kernel[0], shape[1] // groups, Tiling.total(shape, op.tile)
    tiles = bind_tiles(binder, width)
    # An odd number of vectors keeps tiles and points from falling in the same sets of the cache.
    tile_stride = round_up(channels, lanes) | lanes
    blocks, column_cuts = _cut(binder, total, filters, points * (tile_stride + width))
    first_tile, tile_count = pieces(
        total, blocks, tiles.max_rows if blocks > 8 and total >= 3 * blocks * tiles.max_rows else 1
    )
    first_column, column_count = pieces(columns, column_cuts, width)
    max_tiles = int(tile_count.max())

    group = np.arange(groups)[:, None, None]
    panel = group * panels + first_column // width
    task = _Task(
        group * channels,
        binder.address(filters) + panel * points * channels * width * binder.itemsize,
        first_tile[:, None],
        tile_count[:, None],
        group * columns + first_column,
        column_count,
    )
    arguments = _Arguments(
        input_transform(binder, op.tile, kernel),
        output_transform(binder, op.tile, kernel),
        op.tile + kernel - 1,
        op.window.pad[0],
        op.window.pad[1],
        shape[2],
        shape[3],
        channels,
        binder.shared_zeros(channels),
        binder.offset_table([max_tiles], [tile_stride]),
        binder.offset_table([channels], [1]),
        max_tiles * tile_stride | lanes,
        max_tiles * width | lanes,
        int(exceed_caches(binder, x, node.outputs[0])),
    )
    epilogue, epilogue_words = bind_epilogue(node, binder)
    words = [*arguments, *Tiling.of(shape, op.tile), *Image.of(x, binder), tiles.functions, *epilogue_words]
    scratch = points * (arguments.input_stride + arguments.product_stride)
    return [binder.launch(binder.function(_winograd_kernel, width, epilogue), words, task_table(task), scratch)]


def _cut(binder: Binder, tiles: int, filters: Value, elements_per_tile: int) -> tuple[int, int]:
    """How many blocks of tiles, and how many pieces of the columns. Each piece transforms its block anew."""
    groups, panels = filters.shape[:2]
    room = int(binder.target.l2_bytes * _L2_SHARE) - filters.nbytes // groups
    block = room // (elements_per_tile * binder.itemsize)
    block = min(block, 2 * _TILES_TO_PAY_FOR_WEIGHTS) if block >= 12 else _TILES_TO_PAY_FOR_WEIGHTS
    blocks = math.ceil(tiles / (block * 1.1))
    if blocks * groups >= binder.threads or (room > 0 and tiles >= _MIN_TASK_TILES * binder.threads):
        return round_up(blocks, binder.threads // math.gcd(groups, binder.threads)), 1
    column_cuts = math.gcd(panels, binder.threads)
    return round_up(blocks, binder.threads // column_cuts), column_cuts


def _winograd_kernel(k: Emitter, width: int, epilogue_code: EpilogueCode) -> None:
    words, task_words, inputs = kernel_inputs(k)
    arguments, tiling, x = words.record(_Arguments), words.record(Tiling), words.record(Image)
    tiles, epilogue, task = Tiles.read(k, words, width), Epilogue(k, epilogue_code, words), task_words.record(_Task)
    x = x._replace(address=k.advance(x.address, task.first_channel))
    channels, points = arguments.channels, arguments.size * arguments.size
    products = k.advance(inputs, points * arguments.input_stride)
    pixels, results = k.stack(8 * MAX_POINTS), k.stack(max(TILES[3]) ** 2 * width * k.itemsize)

    queue = PrefetchQueue(k, width)

    def transform_input(tile: Val) -> None:
        image, top, left = tiling.corner(task.first_tile + tile)
        top, left = top - arguments.pad_top, left - arguments.pad_left
        list_pixels(k, pixels, x, image, top, left, arguments.size, arguments.zeros)
        destination = k.advance(inputs, k.offset(arguments.tile_rows, tile))
        k.call(arguments.transform_input, *InputTransform(pixels, channels, destination, arguments.input_stride))

    def prefetch(column: Val, image: Val, row: Val, left: Val) -> None:
        """What `transform_output` will touch in one row of a tile."""
        first_pixel = (image * arguments.height + row) * arguments.width + left
        count = select(row < arguments.height, minimum(arguments.width - left, tiling.tile), 0)
        for pixel in k.range(first_pixel, first_pixel + count):
            epilogue.prefetch_row(pixel, task.first_column + column, width, queue)

    def multiply(column: Val, point: Val, stored: TileRows, next_inputs: TileRows) -> None:
        a = k.advance(inputs, point * arguments.input_stride)
        b = k.advance(task.filters, (column * points + point * width) * channels)
        prefetcher = Prefetcher(k, tiles, b, channels, task.tiles)
        for row, height in tiles.cover(k, task.tiles):
            queue.begin(channels)
            for place in stored.share(height):
                prefetch(column, *place)
            for image, line, left in next_inputs.share(height):
                overlap = arguments.size - tiling.tile
                last = line - arguments.pad_top + overlap, left - arguments.pad_left + overlap
                prefetch_pixels(k, queue, x, image, *last, tiling.tile, channels)
            rows = arguments.tile_rows + row * 4
            sums = k.advance(products, point * arguments.product_stride + row * width)
            tiles.run(
                k,
                height,
                TileCall(a, rows, arguments.channel_steps, channels, b, sums, 0, *prefetcher.next(), *queue.entries()),
            )

    def transform_output(column: Val, tile: Val) -> None:
        image, top, left = tiling.corner(task.first_tile + tile)
        columns = minimum(task.columns - column, width)
        k.call(
            arguments.transform_output,
            *OutputTransform(k.advance(products, tile * width), arguments.product_stride, width, results),
        )
        for i in k.range(0, minimum(arguments.height - top, tiling.tile)):
            first_pixel = (image * arguments.height + top + i) * arguments.width + left
            count, source = minimum(arguments.width - left, tiling.tile), k.advance(results, i * tiling.tile * width)
            epilogue.store_tile(first_pixel, count, task.first_column + column, columns, source, width)

    for tile in k.range(0, task.tiles):
        transform_input(tile)
    prefetched, work = task.tiles * arguments.prefetches, task.tiles * points
    # The next task of this thread most likely takes the next tiles.
    panels = (task.columns + width - 1) // width
    next_inputs = TileRows(k, tiling, task.first_tile + task.tiles, prefetched, work * panels)
    for column in k.range(0, task.columns, width):
        stored = TileRows(k, tiling, task.first_tile, prefetched, work)
        for point in k.range(0, points):
            multiply(column, point, stored, next_inputs)
        for tile in k.range(0, task.tiles):
            transform_output(column, tile)
