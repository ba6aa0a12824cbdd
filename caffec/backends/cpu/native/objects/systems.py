"""What an object's code asks of the operating system: memory, threads and semaphores."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index
from caffec.backends.cpu.native.codegen.values import I32, I64, Val, select
from caffec.ir.target import Target

# Room for the system's own record of a semaphore.
SEMAPHORE_BYTES = 64


def as_int(word: Val) -> Val:
    """A C int that came in a register, whose upper half may hold anything."""
    return word.resized(I32).resized(I64)


@dataclass(frozen=True)
class System(ABC):
    """A method that can fail gives whether it succeeded. `thread` is the address of a word for the thread's handle."""

    @abstractmethod
    def allocate(self, k: Emitter, size: Val) -> Val:
        """Whole pages of zeros, or 0."""

    @abstractmethod
    def free(self, k: Emitter, address: Val, size: Val) -> None: ...

    @abstractmethod
    def cores(self, k: Emitter) -> Val:
        """Those that the process may run on, or 0 if that is not known."""

    @abstractmethod
    def start_thread(self, k: Emitter, thread: Val, function: Val, argument: Val) -> Val: ...

    @abstractmethod
    def join_thread(self, k: Emitter, thread: Val) -> None: ...

    @abstractmethod
    def give_way(self, k: Emitter) -> None: ...

    @abstractmethod
    def open_semaphore(self, k: Emitter, semaphore: Val) -> Val: ...

    @abstractmethod
    def close_semaphore(self, k: Emitter, semaphore: Val) -> None: ...

    @abstractmethod
    def wait(self, k: Emitter, semaphore: Val) -> None: ...

    @abstractmethod
    def post(self, k: Emitter, semaphore: Val) -> None: ...


def system_of(target: Target) -> System:
    return _Windows() if target.is_windows else _Linux()


def _int(k: Emitter, function: str, *args: Index) -> Val:
    return as_int(k.call_c(function, *args))


def _bit_count(k: Emitter, word: Val) -> Val:
    return k.intrinsic("llvm.ctpop.i64", I64, word)


@dataclass(frozen=True)
class _Linux(System):
    _READ_WRITE, _PRIVATE_ANONYMOUS, _HUGE_PAGES = 0x3, 0x22, 14
    _CPU_SET_WORDS = 16

    def allocate(self, k: Emitter, size: Val) -> Val:
        address = k.call_c("mmap", 0, size, self._READ_WRITE, self._PRIVATE_ANONYMOUS, -1, 0)
        with k.when(address.differs(-1)):
            k.call_c("madvise", address, size, self._HUGE_PAGES)
        return select(address.equals(-1), 0, address)

    def free(self, k: Emitter, address: Val, size: Val) -> None:
        k.call_c("munmap", address, size)

    def cores(self, k: Emitter) -> Val:
        mask, count = k.stack(8 * self._CPU_SET_WORDS), k.variable(0)
        with k.when(_int(k, "sched_getaffinity", 0, 8 * self._CPU_SET_WORDS, mask).equals(0)):
            for index in k.range(0, self._CPU_SET_WORDS):
                count.value += _bit_count(k, k.word(mask, index))
        return count.value

    def start_thread(self, k: Emitter, thread: Val, function: Val, argument: Val) -> Val:
        return _int(k, "pthread_create", thread, 0, function, argument).equals(0)

    def join_thread(self, k: Emitter, thread: Val) -> None:
        k.call_c("pthread_join", k.word(thread), 0)

    def give_way(self, k: Emitter) -> None:
        k.call_c("sched_yield")

    def open_semaphore(self, k: Emitter, semaphore: Val) -> Val:
        return _int(k, "sem_init", semaphore, 0, 0).equals(0)

    def close_semaphore(self, k: Emitter, semaphore: Val) -> None:
        k.call_c("sem_destroy", semaphore)

    def wait(self, k: Emitter, semaphore: Val) -> None:
        # It fails when a signal handler has interrupted it.
        for _ in k.repeat(lambda: _int(k, "sem_wait", semaphore).differs(0)):
            pass

    def post(self, k: Emitter, semaphore: Val) -> None:
        k.call_c("sem_post", semaphore)


@dataclass(frozen=True)
class _Windows(System):
    _RESERVE_AND_COMMIT, _READ_WRITE, _RELEASE = 0x3000, 0x4, 0x8000
    _FOR_EVER, _THIS_PROCESS = -1, -1

    def allocate(self, k: Emitter, size: Val) -> Val:
        return k.call_c("VirtualAlloc", 0, size, self._RESERVE_AND_COMMIT, self._READ_WRITE)

    def free(self, k: Emitter, address: Val, size: Val) -> None:
        k.call_c("VirtualFree", address, 0, self._RELEASE)

    def cores(self, k: Emitter) -> Val:
        masks = k.stack(16)
        is_known = _int(k, "GetProcessAffinityMask", self._THIS_PROCESS, masks, masks + 8).differs(0)
        return select(is_known, _bit_count(k, k.word(masks)), 0)

    def start_thread(self, k: Emitter, thread: Val, function: Val, argument: Val) -> Val:
        k.set_word(thread, 0, k.call_c("CreateThread", 0, 0, function, argument, 0, 0))
        return k.word(thread).differs(0)

    def join_thread(self, k: Emitter, thread: Val) -> None:
        self.wait(k, thread)
        k.call_c("CloseHandle", k.word(thread))

    def give_way(self, k: Emitter) -> None:
        k.call_c("SwitchToThread")

    def open_semaphore(self, k: Emitter, semaphore: Val) -> Val:
        k.set_word(semaphore, 0, k.call_c("CreateSemaphoreW", 0, 0, 1, 0))
        return k.word(semaphore).differs(0)

    def close_semaphore(self, k: Emitter, semaphore: Val) -> None:
        k.call_c("CloseHandle", k.word(semaphore))

    def wait(self, k: Emitter, semaphore: Val) -> None:
        k.call_c("WaitForSingleObject", k.word(semaphore), self._FOR_EVER)

    def post(self, k: Emitter, semaphore: Val) -> None:
        k.call_c("ReleaseSemaphore", k.word(semaphore), 1, 0)
