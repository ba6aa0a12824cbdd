"""A program's calls, run as CUDA graphs."""

import functools
import itertools
from collections.abc import Iterator

from caffec.backends.base import Executable, Memory
from caffec.backends.cuda.batching import Batcher
from caffec.backends.cuda.context import Call
from caffec.backends.cuda.gpu import Gpu
from caffec.backends.cuda.kernels.engines import nccl
from caffec.backends.cuda.source import Launch, Source
from caffec.diagnostics import Diagnostic
from caffec.ir.graph import Node
from caffec.log import logger

# A timed run holds the GPU back for about 10 ms, in which Python queues this many nodes with time to spare.
_DELAY_CYCLES, _NODES_PER_DELAY = 20_000_000, 32


class CudaExecutable(Executable):
    """The first run launches its calls one by one, and every later run launches one graph.

    That way the libraries have done their lazy setting up before the capture, and a shape that comes only
    once costs no graph. NCCL's calls stay between graphs: all ranks would have to capture them in the same run,
    which ranks with inputs of different shapes do not.
    """

    def __init__(self, gpu: Gpu, calls: dict[Node, list[Call]], memories: set[Memory]) -> None:
        self._gpu = gpu
        self._by_node = calls
        # The calls hold only addresses: of these memories, and of the batcher's tables.
        self._memories, self._batcher = memories, Batcher(gpu)
        self._stretches = [
            (exchanges, self._batcher.merge([call for node in nodes for call in calls[node]]))
            for exchanges, nodes in itertools.groupby(calls, key=lambda node: node.engine == nccl.name)
        ]
        self.calls = [call for _, stretch in self._stretches for call in stretch]
        gpu.load_kernels(self.calls)
        self._has_run = False
        self._replays: list[Call] = []

    def run(self) -> None:
        with self._gpu:
            if self._has_run and not self._replays:
                self._replays = list(self._capture())
            self._gpu.enqueue(self._replays or self.calls)
            self._has_run = True

    def run_timed(self) -> dict[Node, float]:
        """Unless the work is queued before the GPU reaches it, a small kernel's time is mostly Python's."""
        gpu, delay, spans = self._gpu, _delay(), {}
        with gpu:
            gpu.load_kernels([delay, *itertools.chain(*self._by_node.values())])
            for number, (node, calls) in enumerate(self._by_node.items()):
                if number % _NODES_PER_DELAY == 0:
                    gpu.enqueue([delay])
                    start = gpu.event(timed=True)
                    start.record(gpu.stream)
                end = gpu.event(timed=True)
                gpu.enqueue(calls)
                end.record(gpu.stream)
                spans[node], start = (start, end), end
            return {node: gpu.seconds_between(*span) for node, span in spans.items()}

    def _capture(self) -> Iterator[Call]:
        gpu = self._gpu
        for exchanges, calls in self._stretches:
            if exchanges:
                yield from calls
                continue
            try:
                graph = gpu.capture(functools.partial(gpu.enqueue, calls))
            except (Diagnostic, *gpu.errors) as error:
                reason = error.message if isinstance(error, Diagnostic) else error
                logger.warning("Cannot capture a CUDA graph, so kernels are launched one by one: %s", reason)
                yield from calls
            else:
                yield functools.partial(graph.launch, gpu.stream)


def _delay() -> Launch:
    source = Source("delay", "float32")
    cycles = source.integer("cycles", _DELAY_CYCLES)
    source.emit(f"for (const long long start = clock64(); clock64() - start < {cycles};);")
    return source.launch((1,), 1)
