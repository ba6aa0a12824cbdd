"""A GPU as a device, and its memory."""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from caffec.backends.base import Device, Executable, Locator, Memory, Peers, Readback, Saved
from caffec.backends.cuda.binding import bind
from caffec.backends.cuda.context import Context
from caffec.backends.cuda.exchange import Exchange
from caffec.backends.cuda.executable import CudaExecutable
from caffec.backends.cuda.gpu import Gpu, open_gpu
from caffec.backends.cuda.kernels.images import transform
from caffec.backends.cuda.readback import CudaReadback
from caffec.backends.cuda.staging import Staging
from caffec.backends.cuda.tensor import Tensor
from caffec.backends.images import ByteImages
from caffec.diagnostics import Diagnostic, InternalError
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import KernelTable
from caffec.ir.options import Options
from caffec.ir.types import ITEMSIZES, Array

# The lines of Caffe's device_query, and the properties that they show.
_QUERY = {
    "Major revision number": "major",
    "Minor revision number": "minor",
    "Name": "name",
    "Total global memory": "totalGlobalMem",
    "Total shared memory per block": "sharedMemPerBlock",
    "Total registers per block": "regsPerBlock",
    "Warp size": "warpSize",
    "Maximum threads per block": "maxThreadsPerBlock",
    "Total constant memory": "totalConstMem",
    "Number of multiprocessors": "multiProcessorCount",
}


class CudaDevice(Device):
    stages_inputs = True

    def __init__(self, table: KernelTable, options: Options) -> None:
        self.gpu = open_gpu(options.gpu)
        if options.precision == "bf16" and self.gpu.properties["major"] < 8:
            message = f"bf16 needs compute capability 8.0, and GPU {options.gpu} is {self.gpu.architecture}"
            raise Diagnostic("unsupported-gpu", message, help="use --precision fp16 for inference, and exact to train")
        self.options = options
        self._table = table
        self._context = Context(self.gpu, options, self.gpu.workspace, self.gpu.conversions)
        with self.gpu:
            self._staging = Staging(self.gpu)

    def allocate(self, size: int) -> Memory:
        return CudaMemory(self.gpu, self._staging, size)

    def load(self, nodes: Sequence[Node], locate: Locator) -> Executable:
        memories: set[Memory] = set()

        def tensor(value: Value) -> Tensor:
            memory, offset = locate(value.storage)
            memories.add(memory)
            address = self._own(memory).address + offset + value.layout.offset * ITEMSIZES[value.dtype]
            return Tensor(address, value.shape, value.layout.strides, value.dtype)

        with self.gpu:
            calls = bind(self._context, self._table, nodes, tensor)
            return CudaExecutable(self.gpu, calls, memories)

    def readback(self, places: Sequence[tuple[Memory, int, int]]) -> Readback:
        spans = [(self._own(memory).address + offset, size) for memory, offset, size in places]
        with self.gpu:
            return CudaReadback(self.gpu, spans)

    def _own(self, memory: Memory) -> "CudaMemory":
        if not isinstance(memory, CudaMemory) or memory.gpu is not self.gpu:
            raise InternalError("a CUDA kernel was given another device's memory")
        return memory

    def stage(self, arrays: Sequence[Array | ByteImages]) -> None:
        with self.gpu:
            self._staging.stage([part for x in arrays for part in (x.parts if isinstance(x, ByteImages) else [x])])

    def connect(self, peers: Peers) -> None:
        with self.gpu:
            self._exchange = Exchange(self.gpu, peers)
        self._context = dataclasses.replace(self._context, exchange=self._exchange)

    @property
    def sums_started(self) -> int:
        return self._exchange.started

    def finish_sums(self, vectors: Iterable[Array]) -> None:
        with self.gpu:
            self._exchange.finish(vectors)

    def describe(self) -> dict[str, str]:
        properties = self.gpu.properties | {"name": self.gpu.name}
        return {"Device id": str(self.gpu.number)} | {label: str(properties[key]) for label, key in _QUERY.items()}


class CudaMemory(Memory):
    def __init__(self, gpu: Gpu, staging: Staging, size: int, buffer: Any = None) -> None:
        """A `buffer` that is given keeps its contents."""
        self.gpu = gpu
        self.size = size
        self._staging = staging
        # The buffers of saved copies that have been dropped. Freeing one would wait for the GPU.
        self._spares: list[Any] = []
        with gpu:
            self._buffer = gpu.allocate(size) if buffer is None else buffer
            self.address: int = self._buffer.ptr
            if size and buffer is None:
                gpu.zero(self.address, size)

    def write(self, offset: int, array: Array) -> None:
        if not array.size:
            return
        with self.gpu:
            if array.ndim and not any(array.strides) and not any(array.flat[0].tobytes()):
                # Gradients are cleared by writing one zero, broadcast.
                self.gpu.zero(self.address + offset, array.nbytes)
            else:
                self._staging.write(self.address + offset, np.ascontiguousarray(array))

    def write_images(self, offset: int, images: ByteImages) -> None:
        with self.gpu, self._staging.reading(images.parts) as parts:
            calls = [transform(images, parts, self.address + offset)]
            self.gpu.load_kernels(calls)
            self.gpu.enqueue(calls)

    def read(self, offset: int, out: Array) -> None:
        if out.size:
            with self.gpu:
                self.gpu.download(out.ctypes.data, self.address + offset, out.nbytes)

    def save(self) -> Saved:
        with self.gpu:
            if not self._spares:
                # pycaffe holds each step's copy until the next step has made its own.
                self._spares += [self.gpu.allocate(self.size) for _ in range(2)]
            buffer = self._spares.pop()
            copy = CudaMemory(self.gpu, self._staging, self.size, buffer)
            weakref.finalize(copy, self._spares.append, buffer).atexit = False
            if self.size:
                self.gpu.copy(copy.address, self.address, self.size)
        return copy

    def restore(self, saved: Saved) -> None:
        if not (isinstance(saved, CudaMemory) and saved.gpu is self.gpu and saved.size == self.size):
            super().restore(saved)
        elif self.size:
            with self.gpu:
                self.gpu.copy(self.address, saved.address, self.size)
