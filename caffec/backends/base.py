"""What the runtime asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from caffec.backends.images import ByteImages
from caffec.ir.graph import Node, Storage
from caffec.ir.kernels import KernelTable
from caffec.ir.options import Options
from caffec.ir.types import Array, Shape
from caffec.registry import Registry

T = TypeVar("T")


class Memory(ABC):
    """Bytes on a device, aligned as the memory planner assumes, and zero at first. Offsets count bytes."""

    size: int

    @abstractmethod
    def write(self, offset: int, array: Array) -> None:
        """Store an array in row-major order."""

    @abstractmethod
    def read(self, offset: int, out: Array) -> None:
        """Fill a contiguous array."""

    @abstractmethod
    def save(self) -> "Saved":
        """A copy of the contents, for `restore`."""

    def write_images(self, offset: int, images: ByteImages) -> None:
        """Store what they stand for."""
        self.write(offset, np.asarray(images))

    def restore(self, saved: "Saved") -> None:
        """They may come from another device, or from a smaller memory; the rest is then 0."""
        contents = np.zeros(self.size, np.uint8)
        if isinstance(saved, Memory):
            saved.read(0, contents[: saved.size])
        else:
            contents[: saved.size] = saved[: self.size]
        self.write(0, contents)

    def host_view(self, offset: int, shape: Shape, dtype: str) -> Array | None:
        """The bytes themselves as an array, if the host can reach them."""
        return None


# Bytes, wherever they are cheapest to keep.
Saved = Memory | Array
# The memory that holds a storage, and the storage's offset in it.
Locator = Callable[[Storage], tuple[Memory, int]]


class Executable(ABC):
    """Nodes of a specialised graph, bound to memory."""

    # What it holds of its own, such as tables of offsets.
    nbytes = 0

    def can_redirect(self, storage: Storage) -> bool:
        """Whether `redirect` takes it. That spares the copy of an input or an output."""
        return False

    def redirect(self, storage: Storage, array: Array) -> None:
        """Make runs use a contiguous array in place of the storage's own memory. The caller keeps it alive."""
        raise NotImplementedError

    @abstractmethod
    def run(self) -> None:
        """It may return before the work is done. `Memory.read` waits."""

    @abstractmethod
    def run_timed(self) -> dict[Node, float]:
        """Run once, and give the seconds that each kernel took."""


class Readback(Executable):
    """A last step of a run, which sends some small results to the host together."""

    @abstractmethod
    def read(self, place: int, out: Array) -> None:
        """Fill a contiguous array with the result of this number."""

    def run_timed(self) -> dict[Node, float]:
        self.run()
        return {}


class Peers(Protocol):
    """The ranks of a data-parallel run. All of them make each call."""

    rank: int
    size: int

    def broadcast(self, thing: T) -> T:
        """What rank 0 gave."""

    def add_up(self, numbers: Array, total: Array) -> None:
        """Fill `total` with the sum of all ranks' `numbers`, which are vectors in host memory."""


class Device(ABC):
    # Whether inputs have to travel, so that it pays to `stage` them, and to send images as bytes.
    stages_inputs = False
    # What it was opened with.
    options: Options

    @abstractmethod
    def allocate(self, size: int) -> Memory: ...

    def borrow(self, array: Array) -> Memory | None:
        """A contiguous array as memory that kernels may read, if they can where it is."""
        return None

    def joiner(self, memories: Sequence[Memory]) -> Callable[[], bytes] | None:
        """What gives their contents one after another, if that is quicker than a `save` of each."""
        return None

    @abstractmethod
    def load(self, nodes: Sequence[Node], locate: Locator) -> Executable: ...

    def readback(self, places: Sequence[tuple[Memory, int, int]]) -> Readback | None:
        """For results of these offsets and sizes, if a `Memory.read` of each would cost a wait."""
        return None

    def stage(self, arrays: Sequence[Array | ByteImages]) -> None:  # noqa: B027
        """Start moving arrays that a later `Memory.write` may store. They must not change until the next call."""

    def connect(self, peers: Peers) -> None:
        """Make ready to load graphs that sum between ranks."""
        raise NotImplementedError

    @property
    def sums_started(self) -> int:
        """How many, since `connect`."""
        raise NotImplementedError

    def finish_sums(self, vectors: Iterable[Array]) -> None:
        """After a graph has stopped midway: send these in place of the sums that it did not start, and wait for all."""
        raise NotImplementedError

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """What `device_query` prints."""


@dataclass(frozen=True)
class Backend:
    # Compiling uses only `kernels`, so it needs no device.
    kernels: Callable[[Options], KernelTable]
    open: Callable[[Options], Device]


backends: Registry[Backend] = Registry("backend")
