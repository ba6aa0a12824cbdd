"""Launches whose tasks each run a sequence of other launches' tasks, on one thread and with no barrier."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.launch import Binder, Word, Words, kernel_inputs, task_table
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.types import Array


class _Call(NamedTuple):
    function: Word
    arguments: Word
    task: Word


def calls_of(binder: Binder, launch: Launch) -> Array:
    """A row for each of its tasks."""
    count, words = launch.tasks.shape
    tasks = binder.words(launch.tasks) + np.arange(count) * (8 * words)
    return task_table(_Call(launch.function, binder.words(launch.arguments), tasks))


def launch_sequences(binder: Binder, calls: Array, bounds: Array, parts: Sequence[Launch], reserved: int = 0) -> Launch:
    """A task runs the calls from one of the `bounds` to the next. So many bytes are `reserved` before their scratch."""
    starts = binder.words(calls) + bounds * (8 * len(_Call._fields))
    scratch = reserved + max(part.scratch_bytes for part in parts)
    return Launch(binder.function(_sequence_kernel), [reserved], task_table([starts[:-1], starts[1:]]), scratch)


def load_function(binder: Binder) -> None:
    binder.function(_sequence_kernel)


def _sequence_kernel(k: Emitter) -> None:
    arguments, task, scratch = kernel_inputs(k)
    start, stop = task.take(2)
    scratch += arguments.next()
    for address in k.range(start, stop, 8 * len(_Call._fields)):
        k.call(*Words(k, address).record(_Call), scratch)
