"""The generated code that runs a list of launches on several threads, with no Python in between.

Each thread takes tasks from its own share of a launch and then from the others', and waits only for tasks that
are already running, and only for those that the next launch depends on. So a thread that is late, or never comes,
holds nobody up.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index
from caffec.backends.cpu.native.codegen.values import I32, I64, Val, minimum, select
from caffec.backends.cpu.native.launch import Word, Words
from caffec.backends.cpu.native.schedule import Own, Schedule, address
from caffec.ir.target import LINE_BYTES
from caffec.ir.types import Array

_SPINS_BEFORE_YIELDING = 300
# A few tenths of a millisecond: enough to bridge a little Python between two runs.
_POLLS_BEFORE_SLEEPING = _SPINS_BEFORE_YIELDING + 500
_FLUSH_SUBNORMALS = 0x8040

# The words of a mailbox, through which a caller offers a job to the workers. Each thread's own words follow them.
_JOB, _SERIAL, _THREADS, _WAIT, _POST, _DISMISSED, _HELPERS, _IN_USE, _FIRST_THREAD = 0, 1, 2, 3, 4, 5, 8, 16, 24
_SEMAPHORE, _ASLEEP, _THREAD_WORDS = 0, 1, 2
# Each thread wakes so many others, since waking one takes a system call.
_FAN_OUT = 2


def mailbox_words(wait: int, post: int, semaphores: Sequence[int]) -> list[int]:
    """A new mailbox. Each thread has a semaphore that starts at 0, for the C functions `wait(it, 1)` and `post(it)`."""
    words = [0] * (_FIRST_THREAD + _THREAD_WORDS * len(semaphores))
    words[_THREADS], words[_WAIT], words[_POST] = len(semaphores), wait, post
    words[_FIRST_THREAD + _SEMAPHORE :: _THREAD_WORDS] = semaphores
    return words


class Call(NamedTuple):
    function: Word
    arguments: Word
    tasks: Word
    task_bytes: Word
    task_count: Word
    rounds: Word
    # So many calls must have ended first.
    prerequisites: Word


class Job(NamedTuple):
    calls: Word
    call_count: Word
    threads: Word
    # For each call, a cache line that counts finished tasks, then one for each thread that counts those taken.
    # The counts run on from round to round.
    counters: Word
    # Points at the address of the scratch memory, and at each thread's share of it in bytes.
    scratch: Word


def job_words(schedule: Schedule) -> tuple[Array, int]:
    """All that the buffer `Own.WORDS` holds, not yet relocated, and the byte at which its calls begin."""
    base, launches = address(schedule.buffers.index(Own.WORDS)), schedule.launches
    words, calls = list(schedule.words), list[int]()
    first_call = len(words) + sum(len(each.arguments) for each in launches)
    first_task = first_call + len(Call._fields) * len(launches)
    for (function, arguments, tasks, _, rounds), after in zip(launches, schedule.prerequisites, strict=True):
        count, width = tasks.shape
        calls += Call(function, base + 8 * len(words), base + 8 * first_task, 8 * width, count, rounds, after)
        words += arguments
        first_task += tasks.size
    parts = [np.array(words + calls, np.int64), *(each.tasks.ravel() for each in launches)]
    return np.concatenate(parts), 8 * first_call


def counter_bytes(calls: Word, threads: Word) -> Word:
    return calls * (threads + 1) * LINE_BYTES


def lead(k: Emitter) -> None:
    """(mailbox, job, yield function): run a job, with whichever workers turn up."""
    mailbox, job, give_way = k.parameters
    _clear_counters(k, Words(k, job).record(Job))
    # If another caller has the workers, running alone gives the same result.
    has_workers = exchange(k, mailbox, _IN_USE, 1).equals(0)
    with k.when(has_workers):
        exchange(k, mailbox, _JOB, job)
        _add(k, mailbox, _SERIAL, 1)
        _wake_others(k, mailbox, k.integer(0))
    _work(k, job, k.integer(0), give_way)
    with k.when(has_workers):
        exchange(k, mailbox, _JOB, 0)
        # They may still be running the last tasks, and the job's memory must outlive them.
        _wait_while(k, lambda: _load(k, mailbox, _HELPERS).differs(0), give_way)
        exchange(k, mailbox, _IN_USE, 0)


def _clear_counters(k: Emitter, job: Job) -> None:
    for offset in k.range(0, counter_bytes(job.call_count, job.threads), LINE_BYTES):
        k.set_word(job.counters + offset, 0, 0)


def serve(k: Emitter) -> None:
    """(mailbox, thread, yield function): help with jobs until dismissed, and sleep when none has come for a while."""
    mailbox, thread, give_way = k.parameters
    seen, polls = k.variable(0), k.variable(0)
    for _ in k.repeat(lambda: _load(k, mailbox, _DISMISSED).equals(0)):
        serial = _load(k, mailbox, _SERIAL)
        with k.when(serial.differs(seen.value)):
            _wake_others(k, mailbox, thread)
            _add(k, mailbox, _HELPERS, 1)
            job = _load(k, mailbox, _JOB)
            with k.when(job.differs(0)):
                _work(k, job, thread, give_way)
            _add(k, mailbox, _HELPERS, -1)
            seen.value, polls.value = serial, k.integer(0)
        _relax(k, polls.value, give_way)
        polls.value += 1
        with k.when(polls.value > _POLLS_BEFORE_SLEEPING):
            _sleep(k, mailbox, thread, seen.value)
            polls.value = k.integer(0)


def limit_threads(k: Emitter, mailbox: Val, threads: Val) -> None:
    """Before any worker has started: use only so many of the mailbox's threads."""
    k.set_word(mailbox, _THREADS, threads)


def dismiss(k: Emitter, mailbox: Val) -> None:
    """Make every worker return from `serve`. No job may be running."""
    exchange(k, mailbox, _DISMISSED, 1)
    _add(k, mailbox, _SERIAL, 1)
    # A worker may leave before it has woken others.
    _wake(k, mailbox, k.integer(1), k.word(mailbox, _THREADS))


def _thread_words(mailbox: Val, thread: Val) -> Val:
    return mailbox + (thread * _THREAD_WORDS + _FIRST_THREAD) * 8


def _sleep(k: Emitter, mailbox: Val, thread: Val, seen: Val) -> None:
    """Whoever clears a thread's flag owes it one post, unless it is that thread."""
    own, must_wait = _thread_words(mailbox, thread), k.variable(1)
    exchange(k, own, _ASLEEP, 1)
    # A job that came before the flag was set may have woken nobody.
    with k.when(_load(k, mailbox, _SERIAL).differs(seen)):
        must_wait.value = 1 - exchange(k, own, _ASLEEP, 0)
    with k.when(must_wait.value.differs(0)):
        k.call(k.word(mailbox, _WAIT), k.word(own, _SEMAPHORE), 1)


def _wake_others(k: Emitter, mailbox: Val, thread: Val) -> None:
    first = thread * _FAN_OUT + 1
    _wake(k, mailbox, first, minimum(first + _FAN_OUT, k.word(mailbox, _THREADS)))


def _wake(k: Emitter, mailbox: Val, first: Val, stop: Val) -> None:
    for other in k.range(first, stop):
        words = _thread_words(mailbox, other)
        with k.when(exchange(k, words, _ASLEEP, 0).differs(0)):
            k.call(k.word(mailbox, _POST), k.word(words, _SEMAPHORE))


def _work(k: Emitter, record: Val, thread: Val, give_way: Val) -> None:
    job = Words(k, record).record(Job)
    scratch = k.word(job.scratch, 0) + thread * k.word(job.scratch, 1)
    ended = k.variable(0)

    def call_at(index: Val) -> tuple[Call, Val]:
        call = Words(k, job.calls + index * (8 * len(Call._fields))).record(Call)
        return call, job.counters + counter_bytes(index, job.threads)

    with _flushing_subnormals(k):
        for index in k.range(0, job.call_count):
            call, done = call_at(index)
            # Its counter for the next call may lie in another core's cache.
            k.prefetch(done + counter_bytes(1, job.threads) + (thread + 1) * LINE_BYTES, level=1, writes=True)
            for position in k.range(ended.value, call.prerequisites):
                earlier, its_done = call_at(position)
                _wait_for(k, its_done, earlier.rounds * earlier.task_count, give_way)
                ended.value = position + 1
            # A lone task that follows on from the last stays with the leader, whose cache holds what that wrote.
            is_shared = (call.task_count > 1) | (call.prerequisites < index)
            for number in k.range(0, call.rounds):
                with k.when(number > 0):
                    _wait_for(k, done, number * call.task_count, give_way)
                _run_tasks(k, job, call, is_shared, number, done, thread, scratch)


def _run_tasks(
    k: Emitter, job: Job, call: Call, is_shared: Val, round_number: Val, done: Val, thread: Val, scratch: Val
) -> None:
    turn = k.variable(0)
    for _ in k.repeat(lambda: turn.value < select(is_shared, job.threads, 1)):
        owner, finished = (thread + turn.value) % job.threads, k.variable(0)
        first, stop = ((call.task_count * each + job.threads - 1) // job.threads for each in (owner, owner + 1))
        taken, start = done + (owner + 1) * LINE_BYTES, first - round_number * (stop - first)
        seen = k.variable(_load(k, taken, 0))
        for _ in k.repeat(lambda: start + seen.value < stop):  # noqa: B023 (it is called at once)
            with k.when(_increment_from(k, taken, seen.value)):
                task = call.tasks + (start + seen.value) * call.task_bytes
                k.call(call.function, call.arguments, task, scratch, round_number)
                finished.value += 1
            seen.value = _load(k, taken, 0)
        turn.value += 1
        with k.when(finished.value > 0):
            # Whoever ends a round need not look into the others' shares.
            has_ended = (_add(k, done, 0, finished.value) + finished.value).equals((round_number + 1) * call.task_count)
            turn.value = select(has_ended, job.threads, turn.value)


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


def _load(k: Emitter, words: Val, index: int) -> Val:
    return k.wrap(k.builder.load_atomic(k.pointer(words, index, I64), "seq_cst", 8, typ=I64))


def exchange(k: Emitter, words: Val, index: int, value: Index) -> Val:
    """Gives the value that was there."""
    return k.wrap(k.builder.atomic_rmw("xchg", k.pointer(words, index, I64), k.integer(value).ir, "seq_cst"))


def _add(k: Emitter, words: Val, index: int, amount: Index) -> Val:
    """Gives the value before the addition."""
    return k.wrap(k.builder.atomic_rmw("add", k.pointer(words, index, I64), k.integer(amount).ir, "seq_cst"))


def _increment_from(k: Emitter, counter: Val, expected: Val) -> Val:
    """Add one if the counter still holds `expected`, and tell whether it did."""
    outcome = k.builder.cmpxchg(k.pointer(counter, 0, I64), expected.ir, (expected + 1).ir, "seq_cst")
    return k.wrap(k.builder.extract_value(outcome, 1))
