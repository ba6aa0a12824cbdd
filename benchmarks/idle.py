"""How long threads would wait on a machine with more cores: `python -m benchmarks.idle --corpus DIR`.

Each net's real schedule is cut for so many threads, and each launch is timed on one thread, in the order of a pass. The
rest is simulated: a launch's tasks take equal times, threads take them as they come free, and a barrier is paid to wait
for another thread. Shared bandwidth, and data that moves between the cores' caches, are left out.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import cpu_files, machine, peer
from benchmarks.cpu_nets import CLASSICS, DEPLOYED, Case
from caffec.api.nets import open_net
from caffec.backends import Memory
from caffec.backends.cpu.memory import HostMemory
from caffec.backends.cpu.native.codegen.jit import Code
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.host import host_target
from caffec.backends.cpu.native.loader import Linked, Scratch, make_schedule
from caffec.backends.cpu.native.schedule import Launch, Schedule, address
from caffec.backends.cpu.native.threads import useful_threads
from caffec.ir.graph import Node, Storage
from caffec.ir.net import TEST, NetState
from caffec.ir.options import Options
from caffec.ir.types import ITEMSIZES, shape_text
from caffec.ir.unit import Mode
from caffec.runtime.loading import load_weights
from caffec.runtime.opening import read_net


class Timed(NamedTuple):
    """A launch, and its time on one thread."""

    kernel: str
    place: str
    tasks: int
    rounds: int
    seconds: float
    prerequisites: int


def simulated_ends(launches: Sequence[Timed], threads: int, barrier: float) -> list[float]:
    """When each launch, and all before it, have ended. Threads come to the launches in order, as the scheduler's do."""
    free, ends, is_shared = [0.0] * threads, [0.0], [False]
    for index, launch in enumerate(launches):
        shares = threads > 1 and (launch.tasks > 1 or launch.prerequisites < index)
        # The leader need not be told of what it has done itself.
        ready = ends[launch.prerequisites] + barrier * (shares or is_shared[launch.prerequisites])
        for _ in range(launch.rounds):
            free, end = [max(each, ready) for each in free], ready
            for _ in range(launch.tasks):
                thread = free.index(min(free)) if shares else 0
                free[thread] += launch.seconds / launch.tasks / launch.rounds
                end = max(end, free[thread])
            ready = end + barrier * shares
        ends.append(max(end, ends[-1]))
        is_shared.append(shares)
    return ends[1:]


class Loss(NamedTuple):
    net: str
    launch: Timed
    # Beyond an even split of its work, as a share of the net's simulated time.
    share: float


def time_launches(case: Case, threads: int, passes: int) -> tuple[list[Timed], int]:
    """The launches as they are cut for `threads`, and how many of those threads the pass would use."""
    net = open_net(read_net(case.folder / peer.NET), NetState(TEST), Options(threads=threads))
    load_weights(net, case.folder / peer.WEIGHTS)
    inputs = dict(np.load(case.folder / "inputs.npz"))
    # This packs the weights.
    net.forward(inputs)
    (unit,) = net.declared_units(Mode.FORWARD)
    entry, target, scratch = net.executor.link(unit), host_target(), Scratch(1, HostMemory)
    if entry.preparation and entry.preparation.is_stale():
        raise SystemExit(f"{case.folder.name} ran another program than the one that it declares")
    if others := {node.engine for node in entry.graph.nodes} - {native.name, ""}:
        raise SystemExit(f"{case.folder.name} also needs the engine {min(others)}")
    nodes = [node for node in entry.graph.nodes if node.engine]

    def locate(storage: Storage) -> tuple[Memory, int]:
        return (entry.variables[storage.variable].memory, 0) if storage.variable else (entry.main.arena, storage.offset)

    def feed() -> None:
        """A pass overwrites its inputs, and kernels that skip zeros take a time that depends on the data."""
        for port, value in entry.graph.inputs.items():
            if not port.is_variable and port.name in inputs:
                memory, offset = locate(value.storage)
                memory.write(offset + value.layout.offset * ITEMSIZES[value.dtype], inputs[port.name])

    schedules = {node: make_schedule([node], target, threads) for node in nodes}
    launches = [(node, schedule, launch) for node, schedule in schedules.items() for launch in schedule.launches]
    calls = [
        Linked(schedule._replace(launches=[launch], prerequisites=[0]), locate, scratch)
        for _, schedule, launch in launches
    ]
    _, schedule, launch = launches[0]
    empty = Linked(schedule._replace(launches=[launch._replace(rounds=0)], prerequisites=[0]), locate, scratch)
    overhead = _least_seconds([empty], lambda: None, 1000)
    seconds = np.maximum(_least_seconds(calls, feed, passes) - overhead, 0)
    whole = make_schedule(nodes, target, threads)
    found = zip(launches, seconds.tolist(), whole.prerequisites, strict=True)
    return [_describe(*each, cost, after) for each, cost, after in found], useful_threads(whole, threads)


def _least_seconds(calls: Sequence[Callable[[], None]], begin: Callable[[], None], passes: int) -> np.ndarray:
    times = np.empty((passes, len(calls)))
    for row in times:
        begin()
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            row[index] = time.perf_counter() - start
    return times.min(axis=0)


def _describe(node: Node, schedule: Schedule, launch: Launch, seconds: float, prerequisites: int) -> Timed:
    code: Code = next(each for number, each in enumerate(schedule.buffers) if address(number) == launch.function)
    kernel = f"{code.generator.__module__.rpartition('.')[2]}.{code.generator.__name__.strip('_')}"
    place = f"{node.role.layer.name if node.role.layer else '-'} {shape_text(node.outputs[0].shape)}"
    return Timed(f"{node.pattern}: {kernel}", place, len(launch.tasks), launch.rounds, seconds, prerequisites)


def simulate(args: argparse.Namespace, cases: dict[str, Case], threads: int) -> list[Loss]:
    barrier, losses = args.barrier * 1e-6, []
    print(f"\n## {threads} threads, simulated\n")
    _print_header(
        "Net", "Launches", "One thread, ms", "Simulated ms", "Idle", "From too few or uneven tasks", "From barriers"
    )
    for name, case in cases.items():
        launches, used = time_launches(case, threads, args.passes)
        work = sum(launch.seconds for launch in launches)
        elapsed = np.diff([0, *simulated_ends(launches, used, barrier)]).tolist()
        total, unhindered = sum(elapsed), simulated_ends(launches, used, 0)[-1]
        shares = [(total - work / threads) / total, (unhindered - work / threads) / total, 1 - unhindered / total]
        _print_row(name, len(launches), f"{1e3 * work:.3f}", f"{1e3 * total:.3f}", *(f"{each:.0%}" for each in shares))
        for launch, seconds in zip(launches, elapsed, strict=True):
            losses.append(Loss(name, launch, (seconds - launch.seconds / threads) / total))
    return losses


def print_worst(losses: list[Loss], threads: int, count: int) -> None:
    nets, kinds = len({loss.net for loss in losses}), defaultdict(list)
    for loss in losses:
        tasks = loss.launch.tasks
        amount = "1" if tasks == 1 else f"under {threads}" if tasks < threads else f"{threads} or more"
        kinds[loss.launch.kernel, amount].append(loss)
    idle = sum(loss.share for loss in losses) / nets
    print(f"\nThe mean simulated idle share is {idle:.1%}. The kinds of launch that lose most:\n")
    _print_header("Op: kernel", "Tasks", "Launches", "Share of a net's simulated time, mean")
    for kind, each in sorted(kinds.items(), key=lambda item: -sum(loss.share for loss in item[1]))[:count]:
        _print_row(*kind, len(each), f"{sum(loss.share for loss in each) / nets:.1%}")
    print("\nThe launches that lose most:\n")
    _print_header(
        "Net", "Layer", "Op: kernel", "Tasks", "Rounds", "One thread, µs", "Share of the net's simulated time"
    )
    for net, launch, share in sorted(losses, key=lambda loss: -loss.share)[:count]:
        _print_row(
            net, launch.place, launch.kernel, launch.tasks, launch.rounds, f"{1e6 * launch.seconds:.0f}", f"{share:.1%}"
        )


def _print_header(*names: str) -> None:
    _print_row(*names)
    print("|---" * len(names) + "|")


def _print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cpu_files.add_arguments(parser)
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 16])
    parser.add_argument("--barrier", type=float, default=1, help="the microseconds that a barrier is assumed to take")
    parser.add_argument("--passes", type=int, default=5, help="a launch's time is its least in so many")
    parser.add_argument("--worst", type=int, default=15, help="how many launches, and kinds of launch, to list")
    args = parser.parse_args()
    print(f"Simulated from one thread's times on {machine.cpu_name()}, with {args.barrier:g} µs for a barrier.")
    with tempfile.TemporaryDirectory() as scratch:
        names = args.nets or [*DEPLOYED, *CLASSICS]
        cases = {name: cpu_files.prepare(args.corpus, args.files or Path(scratch), name) for name in names}
        for threads in args.threads:
            print_worst(simulate(args, cases, threads), threads, args.worst)


if __name__ == "__main__":
    main()
