"""Sums between GPUs with NCCL, on a stream of their own, beside the backward pass."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from caffec.backends.base import Peers
from caffec.backends.cuda.gpu import Gpu, import_nccl
from caffec.backends.cuda.tensor import Tensor
from caffec.diagnostics import Diagnostic
from caffec.ir.types import Array


class Exchange:
    """Use it inside `with gpu:`."""

    def __init__(self, gpu: Gpu, peers: Peers) -> None:
        self.started = 0
        self._gpu = gpu
        self._nccl = nccl = import_nccl()
        self._types = {"float32": nccl.NCCL_FLOAT32, "float64": nccl.NCCL_FLOAT64}
        self._stream = gpu.urgent_stream()
        self._ready = gpu.event()
        self._done: dict[int, Any] = defaultdict(gpu.event)
        with self._reporting():
            meeting = peers.broadcast(nccl.get_unique_id() if peers.rank == 0 else None)
            self._communicator = nccl.NcclCommunicator(peers.size, meeting, peers.rank)

    def start(self, bucket: int, x: Tensor, total: Tensor) -> None:
        self._ready.record(self._gpu.stream)
        self._stream.wait_event(self._ready)
        with self._reporting():
            self._communicator.allReduce(
                x.address, total.address, x.size, self._types[x.dtype], self._nccl.NCCL_SUM, self._stream.ptr
            )
        self._done[bucket].record(self._stream)
        self.started += 1

    def wait(self, bucket: int) -> None:
        """It is the GPU's stream that waits, not the host."""
        self._gpu.stream.wait_event(self._done[bucket])

    def finish(self, vectors: Iterable[Array]) -> None:
        self._stream.synchronize()
        for vector in vectors:
            buffer = self._gpu.allocate(vector.nbytes)
            self._gpu.upload(buffer.ptr, vector.ctypes.data, vector.nbytes)
            tensor = Tensor.packed(buffer.ptr, vector.shape, vector.dtype.name)
            self.start(0, tensor, tensor)
            self._stream.synchronize()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._nccl.NcclError as error:
            message = f"NCCL failed on GPU {self._gpu.number}: {error}"
            raise Diagnostic("nccl-failed", message, help="run with NCCL_DEBUG=WARN to see why") from error
