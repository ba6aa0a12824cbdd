"""The part of CuPy 14 that the backend calls, with the same names and parameters, on the pretended GPU."""

import ctypes
import time
from types import SimpleNamespace

from tests.cuda.host_gpu.kernels import Program
from tests.cuda.host_gpu.machine import CAPTURE_INVALIDATED, INVALID_DEVICE, Block, CUDARuntimeError, Work, machine


class CUDADriverError(RuntimeError):
    pass


class Runtime:
    CUDARuntimeError = CUDARuntimeError
    memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = 1, 2, 3

    def getDeviceCount(self):
        if machine.failure:
            raise CUDARuntimeError(machine.failure)
        return machine.count

    def runtimeGetVersion(self):
        return 13000

    def setDevice(self, device):
        if not 0 <= device < machine.count:
            raise CUDARuntimeError(INVALID_DEVICE)

    def getDeviceProperties(self, device):
        sizes = {"sharedMemPerBlock": 49152, "regsPerBlock": 65536, "totalConstMem": 65536}
        threads = {"warpSize": 32, "maxThreadsPerBlock": 1024, "multiProcessorCount": 1}
        model = {"name": b"Host", "major": machine.major, "minor": 0}
        return {**model, "totalGlobalMem": machine.capacity, **sizes, **threads}

    def memGetInfo(self):
        return machine.free_bytes, machine.capacity

    def memsetAsync(self, ptr, value, size, stream):
        machine.streams[stream].submit(Work("memset", lambda: ctypes.memset(ptr, value, size), ((ptr, size),)))

    def memcpyAsync(self, dst, src, size, kind, stream):
        queue = machine.streams[stream]
        if kind == self.memcpyDeviceToDevice:
            queue.submit(Work("copy", lambda: ctypes.memmove(dst, src, size), ((dst, size), (src, size))))
            return
        queue.refuse_if_capturing()
        machine.transfers.append(("down" if kind == self.memcpyDeviceToHost else "up", size))
        if kind == self.memcpyDeviceToHost:
            # Freeing pinned memory waits for the copies into it.
            pinned = list(machine.pinned.values())
            queue.submit(Work("download", lambda: (ctypes.memmove(dst, src, size), pinned), ((src, size),)))
        elif src in machine.pinned:
            # Pinned bytes are read when the copy runs, and others at once.
            block = machine.pinned[src]
            assert size <= block.size
            queue.submit(Work("pinned upload", lambda: ctypes.memmove(dst, block.address, size), ((dst, size),)))
        else:
            taken = ctypes.string_at(src, size)
            queue.submit(Work("upload", lambda: ctypes.memmove(dst, taken, size), ((dst, size),)))


class Memory:
    def __init__(self, size):
        self._block = None
        self._block = machine.allocate(size) if size else None
        self.size, self.ptr = size, self._block.address if size else 0

    def __del__(self):
        if self._block:
            machine.free(self._block)


class PinnedMemory:
    def __init__(self, size, flags=0):
        block = Block(size)
        machine.allocations += 1
        self.size, self.ptr = size, block.address
        machine.pinned[self.ptr] = block

    def __del__(self):
        del machine.pinned[self.ptr]


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.timed = not disable_timing
        self.reached_at = None
        self.wait = lambda: None

    def record(self, stream=None):
        queue = stream.queue
        queue.refuse_if_capturing()
        self.reached_at = None
        queue.submit(Work("event", lambda: setattr(self, "reached_at", time.perf_counter())))
        count = queue.submitted
        self.wait = lambda: queue.finish(count)

    def synchronize(self):
        machine.waits += 1
        self.wait()


def get_elapsed_time(start_event, end_event):
    assert start_event.timed and end_event.timed
    return (end_event.reached_at - start_event.reached_at) * 1000


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr = machine.new_stream()
        self.queue = machine.streams[self.ptr]

    def synchronize(self):
        self.queue.refuse_if_capturing()
        machine.waits += 1
        self.queue.finish()

    def wait_event(self, event):
        self.queue.refuse_if_capturing()
        self.queue.submit(Work("wait", event.wait))

    def begin_capture(self, mode=None):
        self.queue.refuse_if_capturing()
        self.queue.captured, self.queue.invalidated = [], False

    def end_capture(self):
        captured, self.queue.captured = self.queue.captured, None
        if self.queue.invalidated:
            raise CUDARuntimeError(CAPTURE_INVALIDATED)
        return Graph(captured)


class Graph:
    """Like a real one, it holds addresses and values as they were, and keeps no memory alive."""

    def __init__(self, captured):
        self._captured = captured

    def launch(self, stream=None):
        def replay():
            for work in self._captured:
                work.run()

        stream.queue.submit(Work("graph", replay, tuple({span for work in self._captured for span in work.spans})))


class Function:
    def __init__(self, module, funcname):
        self.module, self._name = module, funcname

    def __call__(self, grid, block, args, shared_mem=0, stream=None, enable_cooperative_groups=False):
        assert type(grid) is type(block) is tuple
        stream.queue.submit(self.module.program.launch(self._name, grid, block, args))


class Module:
    def load(self, cubin):
        """The stand-in for NVRTC leaves the text as it is."""
        assert type(cubin) is bytes
        self.program = Program(cubin.decode())

    def get_function(self, name):
        assert name in self.program.kernels
        return Function(self, name)


cuda = SimpleNamespace(
    runtime=Runtime(),
    driver=SimpleNamespace(CUDADriverError=CUDADriverError),
    **{each.__name__: each for each in (Event, Memory, Module, PinnedMemory, Stream, get_elapsed_time)},
)
