"""One GPU, through CuPy: its memory, streams, modules and graphs. No other module touches CuPy."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

from caffec.backends.cache import cached
from caffec.backends.cuda.libraries.cublas import WORKSPACE_BYTES, Cublas
from caffec.backends.cuda.libraries.cudnn import Cudnn
from caffec.backends.cuda.libraries.loader import MEMORY_ADVICE, install_advice
from caffec.backends.cuda.libraries.nvrtc import FLAGS, Nvrtc
from caffec.backends.cuda.scratch import Scratch
from caffec.backends.cuda.source import Launch, module_text
from caffec.diagnostics import Diagnostic

# The runtime and the driver agree on these statuses.
_OUT_OF_MEMORY = 2
_NO_DEVICE = 100

_opening = threading.Lock()


def _cuda() -> Any:
    try:
        import cupy
    except ImportError as error:
        message = "the cuda backend needs CuPy, which " + ("is not installed" if error.name == "cupy" else "is broken")
        notes = [] if error.name == "cupy" else [str(error.__cause__ or error).strip()]
        raise Diagnostic("no-cupy", message, notes=notes, help=install_advice()) from error
    return cupy.cuda


def import_nccl() -> Any:
    """Importing CuPy does not load it."""
    nccl = importlib.import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise Diagnostic(
            "no-nccl", "training on several GPUs needs NCCL, which cannot be loaded", help=install_advice()
        )
    return nccl


def gpu_count() -> int:
    """One or more, or else an error that says what is missing."""
    runtime = _cuda().runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            advice = "check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES does not hide it"
            raise Diagnostic("no-gpu", "the NVIDIA driver finds no GPU", help=advice) from error
        message = "the NVIDIA driver is missing, or too old for the installed CuPy"
        advice = "install or update the driver; if nvidia-smi shows CUDA Version 12, install caffec[cuda12]"
        raise Diagnostic("no-driver", message, notes=[str(error)], help=advice) from error


def open_gpu(number: int) -> Gpu:
    """Nets share weights, so all nets on a GPU share one stream, which orders their work."""
    with _opening:
        return _shared_gpu(number)


@functools.cache
def _shared_gpu(number: int) -> Gpu:
    count = gpu_count()
    if not 0 <= number < count:
        advice = "the only one is 0" if count == 1 else f"choose one from 0 to {count - 1}"
        raise Diagnostic("bad-gpu", f"there is no GPU {number}", help=advice)
    return Gpu(number)


class Gpu:
    """Use it inside `with gpu:`. Work goes to `stream` unless another is named."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._cuda = _cuda()
        self._runtime = self._cuda.runtime
        self._lock = threading.RLock()
        self.is_capturing = False
        self._functions: dict[str, Any] = {}
        # For any kernel's own use; and for operands that are converted for a kernel, which may use the first too.
        self.workspace, self.conversions = Scratch(self.allocate), Scratch(self.allocate)
        # What CuPy raises.
        self.errors = (self._runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError)
        with self:
            self.properties: dict[str, Any] = self._runtime.getDeviceProperties(number)
            self._cuda_major: int = self._runtime.runtimeGetVersion() // 1000
            self.stream = self._cuda.Stream(non_blocking=True)
            self.upload_stream = self._cuda.Stream(non_blocking=True)
        self.name: str = self.properties["name"].decode()
        self.architecture = f"sm_{self.properties['major']}{self.properties['minor']}"

    def __enter__(self) -> None:
        """Makes it the current GPU, and keeps other threads off its stream, where a capture would take their work."""
        try:
            self._runtime.setDevice(self.number)
        except self._runtime.CUDARuntimeError as error:
            raise self._failure(error) from error
        self._lock.acquire()

    def __exit__(self, kind: object, error: Any, traceback: object) -> None:
        self._lock.release()
        if error and isinstance(error, self.errors):
            raise self._failure(error) from error

    def _failure(self, error: Any) -> Diagnostic:
        if error.status == _OUT_OF_MEMORY:
            return Diagnostic("out-of-gpu-memory", f"GPU {self.number} is out of memory", help=MEMORY_ADVICE)
        return Diagnostic("gpu-failed", f"GPU {self.number} failed: {error}", help="check its state with nvidia-smi")

    # Memory. A buffer has an address, `ptr`, and is freed with its last reference.

    def free_bytes(self) -> int:
        return int(self._runtime.memGetInfo()[0])

    def allocate(self, size: int) -> Any:
        try:
            return self._cuda.Memory(size)
        except self._runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            message = f"GPU {self.number} has {self.free_bytes() >> 20} MiB free, and the net needs {size >> 20} more"
            raise Diagnostic("out-of-gpu-memory", message, help=MEMORY_ADVICE) from error

    def allocate_pinned(self, size: int) -> Any:
        return self._cuda.PinnedMemory(size)

    def zero(self, address: int, size: int) -> None:
        self._runtime.memsetAsync(address, 0, size, self.stream.ptr)

    def upload(self, address: int, host: int, size: int, stream: Any = None) -> None:
        """Unless the host's bytes are pinned, they have been taken by the time this returns."""
        self._runtime.memcpyAsync(address, host, size, self._runtime.memcpyHostToDevice, (stream or self.stream).ptr)

    def copy(self, address: int, source: int, size: int) -> None:
        self._runtime.memcpyAsync(address, source, size, self._runtime.memcpyDeviceToDevice, self.stream.ptr)

    def download(self, host: int, address: int, size: int, wait: bool = True) -> None:
        self._runtime.memcpyAsync(host, address, size, self._runtime.memcpyDeviceToHost, self.stream.ptr)
        if wait:
            self.stream.synchronize()

    # Events, kernels and graphs.

    def urgent_stream(self) -> Any:
        """Its kernels go before those of `stream` that have not begun."""
        return self._cuda.Stream(non_blocking=True, priority=-1)

    def event(self, timed: bool = False) -> Any:
        return self._cuda.Event(disable_timing=not timed)

    def seconds_between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(self._cuda.get_elapsed_time(start, end)) / 1000

    def load_kernels(self, calls: Iterable[object]) -> None:
        """Compile the launches among them that are new, as one module."""
        texts = {
            call.name: call.text for call in calls if isinstance(call, Launch) and call.name not in self._functions
        }
        if texts:
            text = module_text(texts.values())
            identity = repr((self.nvrtc.version, self.architecture, FLAGS, text))
            module = self._cuda.Module()
            module.load(cached(identity, lambda: self.nvrtc.compile(text, self.architecture)))
            self._functions.update((name, module.get_function(name)) for name in texts)

    def enqueue(self, calls: Iterable[Launch | Callable[[], None]]) -> None:
        for call in calls:
            if isinstance(call, Launch):
                self._functions[call.name](call.grid, (call.block,), call.arguments, stream=self.stream)
            else:
                call()

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """A graph of the work that `enqueue` puts on the stream, none of which runs now."""
        # A collection could free some buffer, which waits for the GPU and so would ruin the capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            self.stream.begin_capture()
            self.is_capturing = True
            try:
                enqueue()
            except BaseException:
                # The stream is unusable until the capture ends, and the first error is the one to report.
                with contextlib.suppress(self._runtime.CUDARuntimeError):
                    self.stream.end_capture()
                raise
            return self.stream.end_capture()
        finally:
            self.is_capturing = False
            if collecting:
                gc.enable()

    # Libraries, each loaded when a net first needs it.

    @functools.cached_property
    def nvrtc(self) -> Nvrtc:
        return Nvrtc(self._cuda_major)

    @functools.cached_property
    def cublas(self) -> Cublas:
        self._cublas_workspace = self.allocate(WORKSPACE_BYTES)
        return Cublas(self.stream.ptr, self._cublas_workspace.ptr, self._cuda_major)

    @functools.cached_property
    def cudnn(self) -> Cudnn:
        # cuDNN opens these by name, which finds a wheel's copy only if it is already loaded.
        _ = self.cublas, self.nvrtc
        cudnn = Cudnn()
        cudnn.attach(self.stream.ptr)
        return cudnn
