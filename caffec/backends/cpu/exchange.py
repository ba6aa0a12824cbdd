"""Sums between ranks on the CPU. MPI moves data only while it is being called, so a thread keeps calling it."""

import functools
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future

import numpy as np

from caffec.backends.base import Locator, Peers
from caffec.backends.cpu.memory import array_of
from caffec.ir.graph import Node
from caffec.ir.kernels import Engine, contiguous_vectors
from caffec.ir.opset import AwaitSum, StartSum
from caffec.ir.types import Array

mpi = Engine("mpi")


class Courier:
    """Takes sums one at a time, in the order that they were started."""

    def __init__(self, peers: Peers) -> None:
        self.started = 0
        self._peers = peers
        self._orders: queue.SimpleQueue[tuple[Array, Array, Future[None]]] = queue.SimpleQueue()
        self._pending: dict[int, Future[None]] = {}
        # Not an executor's thread, which Python would wait for at exit while it waits for a rank that has failed.
        threading.Thread(target=self._serve, name="caffec exchange", daemon=True).start()

    def start(self, bucket: int, numbers: Array, total: Array) -> None:
        self._pending[bucket] = Future()
        self._orders.put((numbers, total, self._pending[bucket]))
        self.started += 1

    def wait(self, bucket: int) -> None:
        self._pending.pop(bucket).result()

    def finish(self, vectors: Iterable[Array]) -> None:
        for bucket in list(self._pending):
            self.wait(bucket)
        for vector in vectors:
            self.start(0, vector, np.empty_like(vector))
            self.wait(0)

    def _serve(self) -> None:
        while True:
            numbers, total, done = self._orders.get()
            try:
                self._peers.add_up(numbers, total)
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)


@mpi.kernel(StartSum, needs=contiguous_vectors)
def start_sum(node: Node[StartSum], locate: Locator, courier: Courier) -> Callable[[], None]:
    arrays = [array_of(value, locate) for value in (*node.inputs, *node.outputs)]
    return functools.partial(courier.start, node.op.bucket, *arrays)


@mpi.kernel(AwaitSum, needs=contiguous_vectors)
def await_sum(node: Node[AwaitSum], locate: Locator, courier: Courier) -> Callable[[], None]:
    return functools.partial(courier.wait, node.op.bucket)
