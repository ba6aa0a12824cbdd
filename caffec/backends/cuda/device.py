"""A GPU as a device: its memory, and programs that run as CUDA graphs."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from caffec.backends.base import Device, Executable, Locator, Memory, Peers, Saved
from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.exchange import Exchange
from caffec.backends.cuda.gpu import Gpu, open_gpu
from caffec.backends.cuda.kernels.engines import nccl
from caffec.backends.cuda.source import Launch
from caffec.backends.cuda.staging import Staging
from caffec.backends.cuda.tensor import Tensor
from caffec.diagnostics import InternalError
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import KernelTable, needs_kernel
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
        self.options = options
        self._table = table
        self._context = Context(self.gpu, options)
        with self.gpu:
            self._staging = Staging(self.gpu)

    def allocate(self, size: int) -> Memory:
        return CudaMemory(self.gpu, self._staging, size)

    def load(self, nodes: Sequence[Node], locate: Locator) -> Executable:
        memories: set[Memory] = set()

        def tensor(value: Value) -> Tensor:
            memory, offset = locate(value.storage)
            if not isinstance(memory, CudaMemory) or memory.gpu is not self.gpu:
                raise InternalError("a CUDA kernel was given another device's memory")
            memories.add(memory)
            address = memory.address + offset + value.layout.offset * ITEMSIZES[value.dtype]
            return Tensor(address, value.shape, value.layout.strides, value.dtype)

        def bind(node: Node) -> list[Call]:
            tensors = [tensor(value) for value in (*node.inputs, *node.outputs)]
            return list(self._table.kernel_of(node).bind(self._context, node.op, *tensors))

        with self.gpu:
            calls = {node: bind(node) for node in nodes if needs_kernel(node) and node.outputs[0].size}
            self.gpu.load_kernels(call for call in itertools.chain(*calls.values()) if isinstance(call, Launch))
        return _CudaExecutable(self.gpu, calls, memories)

    def stage(self, arrays: Sequence[Array]) -> None:
        with self.gpu:
            self._staging.stage(arrays)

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
    def __init__(self, gpu: Gpu, staging: Staging, size: int) -> None:
        self.gpu = gpu
        self.size = size
        self._staging = staging
        with gpu:
            self._buffer = gpu.allocate(size)
            self.address: int = self._buffer.ptr
            if size:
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

    def read(self, offset: int, out: Array) -> None:
        if out.size:
            with self.gpu:
                self.gpu.download(out.ctypes.data, self.address + offset, out.nbytes)

    def save(self) -> Saved:
        copy = CudaMemory(self.gpu, self._staging, self.size)
        if self.size:
            with self.gpu:
                self.gpu.copy(copy.address, self.address, self.size)
        return copy

    def restore(self, saved: Saved) -> None:
        if not (isinstance(saved, CudaMemory) and saved.gpu is self.gpu and saved.size == self.size):
            super().restore(saved)
        elif self.size:
            with self.gpu:
                self.gpu.copy(self.address, saved.address, self.size)


class _CudaExecutable(Executable):
    """The first run launches its calls one by one, and every later run launches one graph.

    That way the libraries have done their lazy setting up before the capture, and a shape that comes only
    once costs no graph. NCCL's calls stay between graphs: all ranks would have to capture them in the same run,
    which ranks with inputs of different shapes do not.
    """

    def __init__(self, gpu: Gpu, calls: dict[Node, list[Call]], memories: set[Memory]) -> None:
        self._gpu = gpu
        self._calls = calls
        # The calls hold only addresses.
        self._memories = memories
        self._has_run = False
        self._replays: list[Call] = []

    def run(self) -> None:
        with self._gpu:
            if self._has_run and not self._replays:
                self._replays = list(self._capture())
            self._enqueue(self._replays or itertools.chain(*self._calls.values()))
            self._has_run = True

    def run_timed(self) -> dict[Node, float]:
        gpu = self._gpu
        with gpu:
            events = [gpu.event(timed=True) for _ in range(len(self._calls) + 1)]
            events[0].record(gpu.stream)
            for calls, end in zip(self._calls.values(), events[1:], strict=True):
                self._enqueue(calls)
                end.record(gpu.stream)
            spans = zip(self._calls, itertools.pairwise(events), strict=True)
            return {node: gpu.seconds_between(start, end) for node, (start, end) in spans}

    def _capture(self) -> Iterator[Call]:
        for exchanges, nodes in itertools.groupby(self._calls, key=lambda node: node.engine == nccl.name):
            calls = [call for node in nodes for call in self._calls[node]]
            if exchanges:
                yield from calls
            else:
                graph = self._gpu.capture(functools.partial(self._enqueue, calls))
                yield functools.partial(graph.launch, self._gpu.stream)

    def _enqueue(self, calls: Iterable[Call]) -> None:
        for call in calls:
            if isinstance(call, Launch):
                self._gpu.launch(call)
            else:
                call()
