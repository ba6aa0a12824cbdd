"""The four functions that an object file exports. A net, as a C program holds it, is the address of an instance."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from caffec.backends.cpu.native import scheduler
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import I8, I64, Val, maximum, minimum, select
from caffec.backends.cpu.native.launch import Word, Words
from caffec.backends.cpu.native.objects import cpu_check
from caffec.backends.cpu.native.objects.image import DATA, FIRST_FUNCTION, INSTANCE, Copy, Image
from caffec.backends.cpu.native.objects.placement import Cut, Interface
from caffec.backends.cpu.native.objects.systems import SEMAPHORE_BYTES, System, as_int, system_of
from caffec.backends.cpu.native.schedule import OFFSET_BITS, address

DATA_SYMBOL = "data"
_FLOAT_BYTES = 4


class Status(IntEnum):
    """What a run returns."""

    OK = 0
    NULL_ARGUMENT = 1
    INDEX_OUT_OF_RANGE = 2
    BUSY = 3


class _Worker(NamedTuple):
    serve: Word
    mailbox: Word
    thread: Word
    give_way: Word


# After those words come the thread's handle and its semaphore.
_HANDLE = 8 * len(_Worker._fields)
_SEMAPHORE = _HANDLE + 8
_WORKER_BYTES = _SEMAPHORE + SEMAPHORE_BYTES


class _State(NamedTuple):
    """The numbers of an instance's own words."""

    threads: int = 0
    # The first that has not been started.
    next_worker: int = 1
    # The address of its `Cut`.
    cut: int = 2
    is_running: int = 3
    runs: int = 4
    first_count: int = 5


_STATE = _State()


def _work(k: Emitter) -> None:
    worker = Words(k, k.parameters[0]).record(_Worker)
    k.call(worker.serve, worker.mailbox, worker.thread, worker.give_way)


def _wait(k: Emitter, system: System) -> None:
    system.wait(k, k.parameters[0])


def _post(k: Emitter, system: System) -> None:
    system.post(k, k.parameters[0])


def _give_way(k: Emitter, system: System) -> None:
    system.give_way(k)


class EntryPoints:
    """Making it completes the image, to which it adds the thread pool."""

    def __init__(self, prefix: str, image: Image, interface: Interface) -> None:
        self._prefix, self._image, self._interface = prefix, image, interface
        system = self._system = system_of(image.target)
        self._lead, self._work = image.function(scheduler.lead), image.function(_work, arity=1)
        self._give_way = image.function(_give_way, system, arity=0)
        self._state = image.reserve(8 * (_STATE.first_count + len(interface.outputs)))
        self._cuts = {threads: image.words(cut) for threads, cut in interface.cuts.items()}
        threads = range(max(self._cuts))
        self._workers = image.reserve(_WORKER_BYTES * len(threads))
        workers = [self._workers + _WORKER_BYTES * thread for thread in threads]
        wait, post = (image.function(each, system, arity=1) for each in (_wait, _post))
        self._mailbox = image.words(scheduler.mailbox_words(wait, post, [each + _SEMAPHORE for each in workers]))
        records = [_Worker(image.function(scheduler.serve), self._mailbox, each, self._give_way) for each in threads]
        image.set_words(self._workers, [[*each, *[0] * (_WORKER_BYTES // 8 - len(each))] for each in records])
        image.set_words(image.scratch_record, [INSTANCE + image.instance_bytes, image.scratch_bytes])

    def emit(self) -> list[Emitter]:
        bodies: dict[str, tuple[Callable[[Emitter], None], int]] = {
            "create": (self._create, 1),
            "run": (self._run, 3),
            "output_count": (self._output_count, 2),
            "destroy": (self._destroy, 1),
        }
        emitters = []
        for name, (body, arity) in bodies.items():
            k = Emitter(f"{self._prefix}_{name}", arity, self._image.target, "float32", returns=True)
            if k.target.is_x86:
                # They run before the CPU has been checked, or after it has been refused.
                k.set_attribute("target-features", "+sse2,+xsave")
            body(k)
            emitters.append(k)
        return emitters

    def _create(self, k: Emitter) -> None:
        image, system, asked = self._image, self._system, as_int(k.parameters[0])
        cpu_check.return_if_lesser(k, image.target)
        threads = minimum(maximum(select(asked > 0, asked, system.cores(k)), 1), max(self._cuts))
        net = system.allocate(k, self._size(threads))
        with k.when(net.equals(0)):
            k.give_back(0)
        self._relocate(k, net)
        for copy in image.copies:
            self._copy(k, net, copy)
        state = self._at(k, net, self._state)
        k.set_word(state, _STATE.threads, threads)
        for most, cut in reversed(self._cuts.items()):
            with k.when(threads <= most):
                k.set_word(state, _STATE.cut, self._at(k, net, cut))
        scheduler.limit_threads(k, self._at(k, net, self._mailbox), threads)
        for thread in k.range(1, threads):
            k.set_word(state, _STATE.next_worker, thread)
            with k.when(self._start_worker(k, net, thread).equals(0)):
                k.call_c(f"{self._prefix}_destroy", net)
                k.give_back(0)
        k.set_word(state, _STATE.next_worker, threads)
        if self._interface.setup:
            self._run_job(k, net, self._at(k, net, self._interface.setup))
        k.give_back(net)

    def _run(self, k: Emitter) -> None:
        (net, inputs, outputs), interface = k.parameters, self._interface

        def require(pointer: Val) -> None:
            with k.when(pointer.equals(0)):
                k.give_back(Status.NULL_ARGUMENT)

        def end(status: Status) -> None:
            scheduler.exchange(k, state, _STATE.is_running, 0)
            k.give_back(status)

        require(net)
        require(outputs)
        for number in range(interface.input_count):
            require(inputs)
            require(k.word(inputs, number))
        state = self._at(k, net, self._state)
        with k.when(scheduler.exchange(k, state, _STATE.is_running, 1).differs(0)):
            k.give_back(Status.BUSY)
        cut = Words(k, k.word(state, _STATE.cut)).record(Cut)
        for row in k.range(0, cut.reference_count):
            word, which, offset = Words(k, cut.references + row * 24).take(3)
            k.set_word(word, 0, k.word(inputs, which) + offset)
        for destination, number, nbytes in interface.copied_inputs:
            k.call_c("memcpy", self._at(k, net, destination), k.word(inputs, number), nbytes)
        for copy in interface.constants:
            self._copy(k, net, copy)
        if interface.random_key:
            # The seed is 0, as a Model's is.
            k.set_word(self._at(k, net, interface.random_key), 0, k.word(state, _STATE.runs) << 32)
            k.set_word(state, _STATE.runs, k.word(state, _STATE.runs) + 1)
        self._run_job(k, net, cut.job)
        k.call_c("memset", state + 8 * _STATE.first_count, 0, 8 * len(interface.outputs))
        for check in interface.checks:
            with k.when(k.scalar(self._at(k, net, check)) > -math.inf):
                end(Status.INDEX_OUT_OF_RANGE)
        for number, blob in enumerate(interface.outputs):
            count = k.integer(blob.size)
            if blob.rows:
                count = k.scalar(self._at(k, net, blob.rows)).cast("fptosi", I64) * blob.row_size
            with k.when(k.word(outputs, number).differs(0)):
                k.call_c("memcpy", k.word(outputs, number), self._at(k, net, blob.address), count * _FLOAT_BYTES)
                k.set_word(state, _STATE.first_count + number, count)
        end(Status.OK)

    def _output_count(self, k: Emitter) -> None:
        net, number = k.parameters[0], as_int(k.parameters[1])
        with k.when(net.equals(0) | (number < 0) | (number >= len(self._interface.outputs))):
            k.give_back(0)
        k.give_back(k.word(self._at(k, net, self._state), number + _STATE.first_count))

    def _destroy(self, k: Emitter) -> None:
        net, system = k.parameters[0], self._system
        with k.when(net.differs(0)):
            state = self._at(k, net, self._state)
            scheduler.dismiss(k, self._at(k, net, self._mailbox))
            # One worker may still be waking another, so no semaphore is closed until all have ended.
            for thread in k.range(1, k.word(state, _STATE.next_worker)):
                system.join_thread(k, self._worker(k, net, thread) + _HANDLE)
            for thread in k.range(1, k.word(state, _STATE.next_worker)):
                system.close_semaphore(k, self._worker(k, net, thread) + _SEMAPHORE)
            system.free(k, net, self._size(k.word(state, _STATE.threads)))
        k.give_back(0)

    def _size(self, threads: Val) -> Val:
        return threads * self._image.scratch_bytes + self._image.instance_bytes

    def _worker(self, k: Emitter, net: Val, thread: Val) -> Val:
        return self._at(k, net, self._workers) + thread * _WORKER_BYTES

    def _start_worker(self, k: Emitter, net: Val, thread: Val) -> Val:
        system, worker, started = self._system, self._worker(k, net, thread), k.variable(0)
        with k.when(system.open_semaphore(k, worker + _SEMAPHORE)):
            has_thread = system.start_thread(k, worker + _HANDLE, self._at(k, net, self._work), worker)
            started.value = has_thread.cast("zext", I64)
            with k.when(started.value.equals(0)):
                system.close_semaphore(k, worker + _SEMAPHORE)
        return started.value

    def _run_job(self, k: Emitter, net: Val, record: Val) -> None:
        with k.when(record.differs(0)):
            threads = k.word(self._at(k, net, self._state), _STATE.threads)
            k.set_word(record, scheduler.Job._fields.index("threads"), threads)
            mailbox, give_way = self._at(k, net, self._mailbox), self._at(k, net, self._give_way)
            k.call(self._at(k, net, self._lead), mailbox, record, give_way)

    def _relocate(self, k: Emitter, net: Val) -> None:
        """As `schedule.relocate` does."""
        starts = [address(number) for number in range(FIRST_FUNCTION + len(self._image.functions))]
        shifts = k.stack(8 * (len(starts) + 1))
        k.set_word(shifts, 0, 0)
        for number, start in enumerate(starts):
            k.set_word(shifts, number + 1, self._at(k, net, start) - start)
        for destination, distinct, places, place_bytes, length in self._image.relocations:
            for index in k.range(0, length):
                place = k.scalar(self._at(k, net, places), index, ir.IntType(8 * place_bytes)).cast("zext", I64)
                word = k.word(self._at(k, net, distinct), place)
                k.set_word(self._at(k, net, destination), index, word + k.word(shifts, maximum(word, 0) >> OFFSET_BITS))

    def _copy(self, k: Emitter, net: Val, copy: Copy) -> None:
        k.call_c("memcpy", self._at(k, net, copy.destination), self._at(k, net, copy.source), copy.nbytes)

    def _at(self, k: Emitter, net: Val, place: int) -> Val:
        """The pointer for an address of the image."""
        if place < DATA:
            return net + (place - INSTANCE)
        if place < address(FIRST_FUNCTION):
            symbol = k.module.globals.get(DATA_SYMBOL) or ir.GlobalVariable(k.module, I8, DATA_SYMBOL)
            return k.wrap(k.builder.ptrtoint(symbol, I64)) + (place - DATA)
        name = list(self._image.functions)[(place - address(FIRST_FUNCTION)) >> OFFSET_BITS].symbol
        symbol = k.module.globals.get(name) or ir.Function(k.module, ir.FunctionType(ir.VoidType(), []), name)
        return k.wrap(k.builder.ptrtoint(symbol, I64))
