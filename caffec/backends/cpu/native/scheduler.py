"""The generated code that runs a list of launches on several threads, with no Python in between.

Each thread takes tasks from its own share of a launch and then from the others', and waits only for tasks that
are already running. So a thread that is late, or never comes, holds nobody up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index
from caffec.backends.cpu.native.codegen.values import I32, I64, Val, select
from caffec.backends.cpu.native.launch import Word, Words
from caffec.ir.target import LINE_BYTES

_SPINS_BEFORE_YIELDING = 300
# A few milliseconds: enough to bridge the Python between two runs.
_POLLS_BEFORE_SLEEPING = _SPINS_BEFORE_YIELDING + 6000
_FLUSH_SUBNORMALS = 0x8040

# The words of a mailbox, through which a caller offers a job to the workers.
_JOB, _SERIAL, _HELPERS = 0, 1, 8
MAILBOX_WORDS = 16


class Call(NamedTuple):
    function: Word
    arguments: Word
    tasks: Word
    task_bytes: Word
    task_count: Word
    rounds: Word


class Job(NamedTuple):
    calls: Word
    call_count: Word
    threads: Word
    # For each call, a cache line that counts finished tasks, then one for each thread that counts those taken.
    # The counts run on from round to round.
    counters: Word
    # Points at the address of the scratch memory, and at each thread's share of it in bytes.
    scratch: Word


def lead(k: Emitter) -> None:
    """(mailbox, job, yield function): run a job, with whichever workers turn up. With no mailbox, alone."""
    mailbox, job, give_way = k.parameters
    with k.when(mailbox.differs(0)):
        _store(k, mailbox, _JOB, job)
        _add(k, mailbox, _SERIAL, 1)
    _work(k, job, k.integer(0), give_way)
    with k.when(mailbox.differs(0)):
        _store(k, mailbox, _JOB, 0)
        # The job's memory must outlive every worker that has seen it.
        _wait_while(k, lambda: _load(k, mailbox, _HELPERS).differs(0), give_way)


def serve(k: Emitter) -> None:
    """(mailbox, thread, yield function): help with jobs until none has come for a while."""
    mailbox, thread, give_way = k.parameters
    seen, polls = k.variable(0), k.variable(0)
    for _ in k.repeat(lambda: polls.value < _POLLS_BEFORE_SLEEPING):
        serial = _load(k, mailbox, _SERIAL)
        with k.when(serial.differs(seen.value)):
            _add(k, mailbox, _HELPERS, 1)
            job = _load(k, mailbox, _JOB)
            with k.when(job.differs(0)):
                _work(k, job, thread, give_way)
            _add(k, mailbox, _HELPERS, -1)
            seen.value, polls.value = serial, k.integer(0)
        _relax(k, polls.value, give_way)
        polls.value += 1


def _work(k: Emitter, address: Val, thread: Val, give_way: Val) -> None:
    job = Words(k, address).record(Job)
    scratch = k.word(job.scratch, 0) + thread * k.word(job.scratch, 1)
    with _flushing_subnormals(k):
        for index in k.range(0, job.call_count):
            call = Words(k, job.calls + index * (8 * len(Call._fields))).record(Call)
            done = job.counters + index * (job.threads + 1) * LINE_BYTES
            for number in k.range(0, call.rounds):
                _run_tasks(k, job, call, number, done, thread, scratch)
                _wait_for(k, done, (number + 1) * call.task_count, give_way)


def _run_tasks(k: Emitter, job: Job, call: Call, round_number: Val, done: Val, thread: Val, scratch: Val) -> None:
    finished = k.variable(0)
    # A lone task stays with the leader, whose cache holds what the last lone task wrote.
    for turn in k.range(0, select(call.task_count > 1, job.threads, 1)):
        owner = (thread + turn) % job.threads
        first, stop = ((call.task_count * each + job.threads - 1) // job.threads for each in (owner, owner + 1))
        taken, start = done + (owner + 1) * LINE_BYTES, first - round_number * (stop - first)
        seen = k.variable(_load(k, taken, 0))
        for _ in k.repeat(lambda: start + seen.value < stop):  # noqa: B023 (it is called at once)
            with k.when(_increment_from(k, taken, seen.value)):
                task = call.tasks + (start + seen.value) * call.task_bytes
                k.call(call.function, call.arguments, task, scratch, round_number)
                finished.value += 1
            seen.value = _load(k, taken, 0)
    with k.when(finished.value > 0):
        _add(k, done, 0, finished.value)


def _wait_for(k: Emitter, counter: Val, count: Val, give_way: Val) -> None:
    _wait_while(k, lambda: _load(k, counter, 0) < count, give_way)


def _wait_while(k: Emitter, condition: Callable[[], Val], give_way: Val) -> None:
    polls = k.variable(0)
    for _ in k.repeat(condition):
        _relax(k, polls.value, give_way)
        polls.value += 1


def _relax(k: Emitter, polls: Val, give_way: Val) -> None:
    """Spin briefly, then offer the core: the thread being waited for may need it."""
    if k.target.is_x86:
        k.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    with k.when(polls > _SPINS_BEFORE_YIELDING):
        k.call(give_way)


@contextmanager
def _flushing_subnormals(k: Emitter) -> Iterator[None]:
    """On x86 a product with a subnormal number is far slower, and weights and solver history can decay into them."""
    if not k.target.is_x86:
        yield
        return
    saved, changed = (k.wrap(k.pointer(k.stack(4), 0, I32)) for _ in range(2))
    k.intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), saved)
    k.builder.store((k.wrap(k.builder.load(saved.ir, typ=I32)) | _FLUSH_SUBNORMALS).ir, changed.ir)
    k.intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), changed)
    yield
    k.intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), saved)


def _load(k: Emitter, address: Val, index: int) -> Val:
    return k.wrap(k.builder.load_atomic(k.pointer(address, index, I64), "seq_cst", 8, typ=I64))


def _store(k: Emitter, address: Val, index: int, value: Index) -> None:
    k.builder.atomic_rmw("xchg", k.pointer(address, index, I64), k.integer(value).ir, "seq_cst")


def _add(k: Emitter, address: Val, index: int, amount: Index) -> Val:
    """Gives the value before the addition."""
    return k.wrap(k.builder.atomic_rmw("add", k.pointer(address, index, I64), k.integer(amount).ir, "seq_cst"))


def _increment_from(k: Emitter, counter: Val, expected: Val) -> Val:
    """Add one if the counter still holds `expected`, and tell whether it did."""
    outcome = k.builder.cmpxchg(k.pointer(counter, 0, I64), expected.ir, (expected + 1).ir, "seq_cst")
    return k.wrap(k.builder.extract_value(outcome, 1))
