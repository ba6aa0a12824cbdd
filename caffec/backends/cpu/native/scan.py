"""The loop over time steps, on the register tile.

Streams are independent, so where it pays a task takes some of them through all time steps. With few streams or large
weights, a task takes some columns instead, and each time step is a round of the launch. Every sum runs in the order
of the weights' rows either way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.formulas import render
from caffec.backends.cpu.native.codegen.values import Val, maximum, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.packing import is_packed, pack
from caffec.backends.cpu.native.prefetching import PrefetchQueue
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.tiles import BLOCK_BYTES, Prefetcher, TileCall, Tiles, bind_tiles
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, round_up, row_major
from caffec.ir.opset import Transpose, View
from caffec.ir.scan import Scan
from caffec.ir.target import LINE_BYTES, Target
from caffec.ir.types import Shape

# So many streams take long enough to hide the reading of weights that are not in cache.
_MAX_TASK_STREAMS = 96
_TASKS_PER_THREAD = 6
# With fewer weights for each task, waiting for the others after each time step costs more than sharing it saves.
_MIN_TASK_WEIGHTS = 2**15


@dataclass(frozen=True)
class PackedScan(Scan):
    """With each block of the weights in panels."""

    # Whether the fed states start as zeros, as in a backward pass, so that the first product is zero too.
    from_zero: bool

    def fits_weights(self, shape: Shape, size: int) -> bool:
        return is_packed(shape, self.blocks, (self.fed * size,), size)


class _Arguments(NamedTuple):
    weights: Word
    # In elements, as are all strides.
    block_stride: Word
    depth: Word
    block_depth: Word
    steps_per_round: Word
    # There are two copies of the states: each time step reads one and writes the other.
    copy_stride: Word
    stream_stride: Word
    state_stride: Word
    # Tables of offsets in the states: of a task's streams, and of the columns that are fed to the product.
    streams: Word
    fed_columns: Word
    constants: Word


class _Task(NamedTuple):
    states: Word
    first_stream: Word
    streams: Word
    first_column: Word
    columns: Word


class _Sequence(NamedTuple):
    """In the order of the loop."""

    start: Word
    step_stride: Word
    stream_stride: Word


@native.lowering(Scan)
def lower_scan(node: Node[Scan], target: Target) -> Sequence[Value]:
    op, (weights, *others) = node.op, node.inputs
    depth, size, view = weights.shape[0], others[0].shape[2], weights.producer
    if view and isinstance(view.op, Transpose) and view.op.axes == (1, 0):
        # Cut into blocks as they lie: reshaping the transpose would copy them.
        matrices = ops.transpose(ops.reshape(view.inputs[0], (op.blocks, 1, size, depth)), (0, 1, 3, 2))
    else:
        matrices = ops.transpose(ops.reshape(weights, (1, depth, op.blocks, size)), (2, 0, 1, 3))
    from_zero = all(map(_is_zero, others[: op.fed]))
    return weights.graph.add(PackedScan(**vars(op), from_zero=from_zero), pack(matrices, target), *others)


def _is_zero(value: Value) -> bool:
    while value.producer and isinstance(value.producer.op, View):
        value = value.producer.inputs[0]
    graph = value.graph
    return any(graph.inputs.get(port) is value and not array.any() for port, array in graph.constants.items())


def _needs(node: Node[PackedScan]) -> Needs:
    _, states, sequences = node.op.split(node.inputs)
    rows = Need(row_major(3))
    return [Need(row_major(4), dense=True), *[rows] * len(states), *[replace(rows, splat=True)] * len(sequences)], rows


@native.kernel(PackedScan, needs=_needs)
def bind_scan(node: Node[PackedScan], binder: Binder) -> list[Launch]:
    op = node.op
    weights, initial, sequences = op.split(node.inputs)
    steps, streams, size = sequences[0].shape
    _, panels, depth, width = weights.shape
    tiles = bind_tiles(binder, width)

    line = LINE_BYTES // binder.itemsize
    state_stride = round_up(size, line)
    # An odd number of lines, so that the streams of a tile do not compete for one set of the cache.
    stream_stride = op.states * state_stride | line
    copy_stride = streams * stream_stride
    states = binder.zeros(2 * copy_stride)

    stream_cuts, column_cuts = _cuts(binder, tiles, weights, streams)
    first_stream, counts = (each[:, None] for each in pieces(streams, stream_cuts))
    first_state = states + first_stream * stream_stride * binder.itemsize
    tasks = task_table(_Task(first_state, first_stream, counts, *pieces(size, column_cuts, width)))
    rounds, task_streams = steps if column_cuts > 1 else 1, int(counts.max())
    depth_blocks = math.ceil(depth * width * binder.itemsize / BLOCK_BYTES)
    arguments = _Arguments(
        binder.address(weights),
        panels * depth * width,
        depth,
        round_up(math.ceil(depth / depth_blocks), 4),
        steps // rounds,
        copy_stride,
        stream_stride,
        state_stride,
        binder.offset_table([task_streams], [stream_stride]),
        binder.offset_table([op.fed, size], [state_stride, 1]),
        binder.constants(op.body.constants),
    )
    words = [*arguments, tiles.functions]
    for value in [*sequences, *node.outputs[op.states :]]:
        times, (step_stride, row_stride, _) = op.times(steps), value.layout.strides
        start = binder.address(value) + times.start * step_stride * binder.itemsize
        words += _Sequence(start, times.step * step_stride, row_stride)
    splats = tuple(value.layout.strides[2] == 0 for value in sequences)
    function = binder.function(_scan_kernel, replace(op, body=op.body.code(), reverse=False), splats, width, arity=4)
    loop = binder.launch(function, words, tasks, op.blocks * task_streams * width)._replace(rounds=rounds)

    def kept(copy: int, state: int) -> tuple[int, int]:
        return states + (copy * copy_stride + state * state_stride) * binder.itemsize, stream_stride

    def given(value: Value) -> tuple[int, int]:
        return binder.address(value), value.layout.strides[1]

    def copies(pairs: list[tuple[int, ...]]) -> Launch:
        words = [streams, size, op.states, binder.words(pairs)]
        return binder.launch(binder.function(_copy_kernel), words, task_table([0]))

    return [
        copies([given(value) + kept(0, state) for state, value in enumerate(initial)]),
        loop,
        copies([kept(steps % 2, state) + given(value) for state, value in enumerate(node.outputs[: op.states])]),
    ]


def _cuts(binder: Binder, tiles: Tiles, weights: Value, streams: int) -> tuple[int, int]:
    """Into how many pieces to cut the streams, and the columns."""
    threads, panels = binder.threads, weights.shape[1]
    stream_cuts = math.ceil(streams / _MAX_TASK_STREAMS)
    column_cuts = min(panels, threads * _TASKS_PER_THREAD, weights.size // _MIN_TASK_WEIGHTS)
    enough_streams = tiles.max_rows if weights.nbytes <= binder.target.l2_bytes // 2 else _MAX_TASK_STREAMS
    if threads == 1 or column_cuts < 2 or streams >= threads * enough_streams:
        return round_up(stream_cuts, threads), 1
    return max(stream_cuts, min(threads // column_cuts, streams // tiles.max_rows)), column_cuts


def _copy_kernel(k: Emitter) -> None:
    words, _, _ = kernel_inputs(k)
    streams, size, count, table = words.take(4)
    for state in k.range(0, count):
        source, source_stride, target, target_stride = (k.word(table, 4 * state + field) for field in range(4))
        for stream in k.range(0, streams):
            for column, mask in k.vectors(size):
                vector = k.load(source, stream * source_stride + column, mask)
                k.store(target, stream * target_stride + column, vector, mask)


def _scan_kernel(k: Emitter, op: PackedScan, splats: tuple[bool, ...], width: int) -> None:
    words, task_words, sums = kernel_inputs(k)
    arguments, task = words.record(_Arguments), task_words.record(_Task)
    tiles = Tiles.read(k, words, width)
    inputs = len(splats)
    splats += (False,) * (len(op.body.results) - op.states)
    sequences = [words.record(_Sequence) for _ in splats]
    last_column = task.first_column + task.columns

    def block_sums(block: Val | int, stream: Val) -> Val:
        return k.advance(sums, (task.streams * block + stream) * width)

    def panel(block: Val | int, column: Val) -> Val:
        return k.advance(arguments.weights, arguments.block_stride * block + column * arguments.depth)

    def rows(step: Val, stream: Val, column: Val) -> list[Val]:
        place = task.first_stream + stream
        return [
            k.advance(each.start, step * each.step_stride + place * each.stream_stride + (0 if splat else column))
            for each, splat in zip(sequences, splats, strict=True)
        ]

    queue = PrefetchQueue(k, width)

    def multiply(old: Val, step: Val, block: Val, column: Val) -> None:
        is_last_block = block.equals(op.blocks - 1)
        next_column = select(column + width < last_column, column + width, task.first_column)
        next_panel = select(is_last_block, panel(0, next_column), panel(block + 1, column))
        depth = select(step.equals(0), 0, arguments.depth) if op.from_zero else arguments.depth
        # A product of no depth still has to store its zeros.
        for done in k.range(0, maximum(depth, 1), arguments.block_depth):
            count = minimum(depth - done, arguments.block_depth)
            is_last = done + count >= depth
            b, fed = k.advance(panel(block, column), done * width), arguments.fed_columns + done * 4
            # It fetches what lies after the block that it is given.
            before_next = select(is_last, k.advance(next_panel, -count * width), b)
            prefetcher = Prefetcher(k, tiles, before_next, count, task.streams)
            for top, height in tiles.cover(k, task.streams):
                queue.begin(count)
                with k.when(is_last & is_last_block):
                    for stream in k.range(top, top + height):
                        prefetch(rows(step, stream, column))
                streams, tile_sums = arguments.streams + top * 4, block_sums(block, top)
                ahead = *prefetcher.next(), *queue.entries()
                tiles.run(k, height, TileCall(old, streams, fed, count, b, tile_sums, done, *ahead))

    def prefetch(addresses: list[Val]) -> None:
        for address, splat in zip(addresses, splats, strict=True):
            if not splat:
                queue.push(address, width * k.itemsize)

    def apply_body(old: Val, new: Val, step: Val, stream: Val, first_column: Val) -> None:
        first_place = stream * arguments.stream_stride + first_column
        places = [first_place + state * arguments.state_stride for state in range(op.states)]
        addresses = rows(step, stream, first_column)
        sources = [block_sums(block, stream) for block in range(op.blocks)] + [k.advance(old, each) for each in places]
        constants = [k.splat(k.scalar(arguments.constants, index)) for index in range(len(op.body.constants))]
        for column, mask in k.vectors(minimum(last_column - first_column, width)):
            # The sums and the states are padded to whole vectors.
            operands = [k.load(source, column) for source in sources]
            for address, splat in zip(addresses[:inputs], splats, strict=False):
                operands.append(k.splat(k.scalar(address)) if splat else k.load(address, column, mask))
            results = render(k, op.body, operands, constants)
            for place, result in zip(places, results, strict=False):
                k.store(new, place + column, result)
            for address, result in zip(addresses[inputs:], results[op.states :], strict=True):
                k.store(address, column, result, mask)

    first_step = k.parameters[3] * arguments.steps_per_round
    for step in k.range(first_step, first_step + arguments.steps_per_round):
        old, new = (k.advance(task.states, (each & 1) * arguments.copy_stride) for each in (step, step + 1))
        for column in k.range(task.first_column, last_column, width):
            for block in k.range(0, op.blocks):
                multiply(old, step, block, column)
            for stream in k.range(0, task.streams):
                apply_body(old, new, step, stream, column)
