"""Takes square tiles of a channels-last image to Winograd's domain, and back."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from caffec.backends.cpu.native import cook_toom
from caffec.backends.cpu.native.codegen.emitter import Emitter, Index, Mask
from caffec.backends.cpu.native.codegen.values import Val, select
from caffec.backends.cpu.native.images import Image
from caffec.backends.cpu.native.launch import Binder, Word
from caffec.backends.cpu.native.prefetching import PrefetchQueue
from caffec.ir.types import Shape

MAX_POINTS = 64


class Tiling(NamedTuple):
    """The tiles that cover a batch of images, numbered in row-major order."""

    tile: Word
    down: Word
    across: Word

    @classmethod
    def of(cls, shape: Shape, tile: int) -> "Tiling":
        return cls(tile, math.ceil(shape[2] / tile), math.ceil(shape[3] / tile))

    @classmethod
    def total(cls, shape: Shape, tile: int) -> int:
        return shape[0] * math.ceil(shape[2] / tile) * math.ceil(shape[3] / tile)

    def corner(self, number: Val) -> tuple[Val, Val, Val]:
        """A tile's image, and its first row and column."""
        line = number // self.across
        return line // self.down, line % self.down * self.tile, number % self.across * self.tile


class TileRows:
    """Deals the rows of some tiles out evenly over some work, for prefetching: a long burst would stall the core."""

    def __init__(self, k: Emitter, tiling: Tiling, first_tile: Val, tiles: Val, work: Val) -> None:
        self._k, self._tiling, self._work = k, tiling, work
        self._rows, self._next, self._credit = tiles * tiling.tile, k.variable(first_tile * tiling.tile), k.variable(0)

    def share(self, work: Val) -> Iterator[tuple[Val, Val, Val]]:
        """The image, the row and the first column of each that falls to so much of the work."""
        self._credit.value += work * self._rows
        for _ in self._k.repeat(lambda: self._credit.value >= self._work):
            image, top, left = self._tiling.corner(self._next.value // self._tiling.tile)
            yield image, top + self._next.value % self._tiling.tile, left
            self._credit.value -= self._work
            self._next.value += 1


def prefetch_pixels(
    k: Emitter, queue: PrefetchQueue, x: Image, image: Val, row: Val, left: Val, count: Index, channels: Val
) -> None:
    for column in k.range(left, left + count):
        queue.push(x.pixel(k, image, row, column), channels * k.itemsize)


class InputTransform(NamedTuple):
    """A call that transforms one tile. The channels of each point come out side by side."""

    # A table of the addresses of the tile's pixels.
    pixels: Word
    channels: Word
    destination: Word
    point_stride: Word


class OutputTransform(NamedTuple):
    """A call that transforms one tile back. Points lie `point_stride` apart; pixels come out `width` apart."""

    source: Word
    point_stride: Word
    width: Word
    destination: Word


def input_transform(binder: Binder, tile: int, kernel: int, matrix: str = "inputs") -> int:
    return binder.function(_transform_input, tile, kernel, matrix, arity=len(InputTransform._fields))


def output_transform(binder: Binder, tile: int, kernel: int) -> int:
    return binder.function(_transform_output, tile, kernel, arity=len(OutputTransform._fields))


def list_pixels(k: Emitter, table: Val, x: Image, image: Val, top: Val, left: Val, size: Index, zeros: Val) -> None:
    """Fill a table with the addresses of a square of pixels. Those outside the image are `zeros`."""
    for i in k.range(0, size):
        row = top + i
        start, row_inside = x.pixel(k, image, row, left), (row >= 0) & (row < x.height)
        for j in k.range(0, size):
            inside = row_inside & (left + j >= 0) & (left + j < x.width)
            k.set_word(table, i * size + j, select(inside, k.advance(start, j * x.pixel_stride), zeros))


def _transform_input(k: Emitter, tile: int, kernel: int, matrix_name: str) -> None:
    call, matrix = InputTransform(*k.parameters), getattr(cook_toom.transforms(tile, kernel), matrix_name)
    points, size = matrix.shape

    def transform(channel: Val, mask: Mask) -> None:
        destination = k.advance(call.destination, channel)
        cook_toom.in_two_dimensions(
            k,
            cook_toom.to_points,
            matrix,
            lambda i, j: k.load(k.word(call.pixels, i * size + j), channel, mask),
            lambda i, j, value: k.store(destination, (i * points + j) * call.point_stride, value),
        )

    for channel, mask in k.vectors(call.channels):
        transform(channel, mask)


def _transform_output(k: Emitter, tile: int, kernel: int) -> None:
    call, size = OutputTransform(*k.parameters), tile + kernel - 1

    def transform(column: Val) -> None:
        cook_toom.in_two_dimensions(
            k,
            cook_toom.from_points,
            cook_toom.transforms(tile, kernel).outputs,
            lambda i, j: k.load(call.source, (i * size + j) * call.point_stride + column),
            lambda i, j, value: k.store(call.destination, (i * tile + j) * call.width + column, value),
        )

    for column in k.range(0, call.width, k.lanes):
        transform(column)
