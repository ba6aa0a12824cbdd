"""Worker threads: results do not depend on them, and they survive forks and other Python threads."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from caffec.api.nets import open_net
from caffec.backends.cpu.cores import usable_cores
from caffec.backends.cpu.device import CpuDevice
from caffec.backends.cpu.native import threads as pool
from caffec.backends.cpu.native.dependences import last_dependence
from caffec.diagnostics import Diagnostic
from caffec.grammar import parse_text
from caffec.ir.net import NetState
from caffec.ir.options import Options
from caffec.ir.unit import Mode
from tests.compiler.nets import given, layer
from tests.native.nets import convolution, make_net, results
from tests.plans.nets import convolution as named

SHAPE = (4, 16, 40, 40)
LAYERS = [convolution("num_output: 48 kernel_size: 3"), ("BatchNorm", ""), convolution("num_output: 8 kernel_size: 2")]
SOLVER = parse_text("momentum: 0.9 weight_decay: 0.1", "SolverParameter").message
BRANCHES = (
    given("data", 2, 3, 12, 12)
    + named("a", "data", "num_output: 8 kernel_size: 3 pad: 1")
    + "".join(named(f"b{size}", "a", f"num_output: 8 kernel_size: {size} pad: {size // 2}") for size in (1, 3, 5))
    + named("c", "b3", "num_output: 8 kernel_size: 3 pad: 1")
    + layer("all", "Concat", "b1 c b5")
    + layer("norm", "BatchNorm", "all")
    + named("d", "norm", "num_output: 8 kernel_size: 3 pad: 1")
    + layer("loss", "EuclideanLoss", "d a")
)


def run(threads):
    return np.concatenate([array.ravel() for array in results(make_net(LAYERS, SHAPE, threads=threads), SHAPE)])


def test_results_are_the_same_on_any_number_of_threads():
    expected = run(1)
    for threads in (2, 2, 3, 7):
        np.testing.assert_array_equal(run(threads), expected)


@pytest.mark.parametrize("mode", [Mode.FORWARD, Mode.STEP])
def test_nodes_that_need_no_barrier_may_run_in_any_order(mode, monkeypatch):
    overtaken = []

    def latest_first(device, nodes, locate):
        ended, order = [False] * len(nodes), []
        while len(order) < len(nodes):
            ready = ended.index(False)
            chosen = max(i for i in range(len(nodes)) if not ended[i] and last_dependence(nodes, i) < ready)
            ended[chosen] = True
            order.append(link(device, [nodes[chosen]], locate))
            overtaken.append(chosen > ready)
        return lambda: [call() for call in order]

    def outcome():
        net = open_net(parse_text(BRANCHES, "NetParameter"), NetState("TRAIN"), Options(), solver=SOLVER, seed=0)
        feed = {"data": np.random.default_rng(0).standard_normal((2, 3, 12, 12))}
        losses = [(net.step(0.01, 0, feed) if mode is Mode.STEP else net.forward(feed)).loss for _ in range(2)]
        return np.concatenate([losses, *(net.weights.data(param).read().ravel() for param in net.info.params)])

    expected, link = outcome(), CpuDevice._link
    monkeypatch.setattr(CpuDevice, "_link", latest_first)
    np.testing.assert_array_equal(outcome(), expected)
    assert sum(overtaken) > 5


def test_several_python_threads_at_once():
    expected = run(2)
    with ThreadPoolExecutor(4) as executor:
        for result in executor.map(run, [2] * 12):
            np.testing.assert_array_equal(result, expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_net_runs_after_fork():
    net, feed = make_net(LAYERS, SHAPE, "TEST", threads=2), {"x": np.ones(SHAPE)}
    expected = net.forward(feed).blobs["y"]
    context = multiprocessing.get_context("fork")
    queue = context.Queue()

    def child():
        y = net.forward(feed).blobs["y"]
        queue.put((y, sum(thread.name == "caffec worker" for thread in threading.enumerate())))

    process = context.Process(target=child)
    process.start()
    y, workers = queue.get(timeout=60)
    process.join()
    np.testing.assert_array_equal(y, expected)
    assert workers == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' states from /proc")
def test_idle_workers_go_to_sleep_and_wake_again():
    before = set(threading.enumerate())
    # No other test takes this number. Its later workers are woken by the earlier ones.
    net, feed = make_net(LAYERS, SHAPE, "TEST", threads=6), {"x": np.ones(SHAPE)}
    net.forward(feed)
    workers = set(threading.enumerate()) - before

    def all_asleep():
        return all(") S " in Path(f"/proc/self/task/{worker.native_id}/stat").read_text() for worker in workers)

    def cpu_times():
        return np.array([time.clock_gettime_ns(time.pthread_getcpuclockid(worker.ident)) for worker in workers])

    assert len(workers) == 5 and eventually(all_asleep)
    asleep = cpu_times()
    assert eventually(lambda: net.forward(feed) and (cpu_times() > asleep).all())
    assert eventually(all_asleep)


def eventually(condition):
    return any(condition() or time.sleep(0.01) for _ in range(6000))


def test_an_interrupt_at_any_bytecode_leaves_the_pool_working():
    net, feed = make_net(LAYERS, SHAPE, "TEST", threads=4), {"x": np.ones(SHAPE)}
    expected = net.forward(feed).blobs["y"].copy()

    def interrupt_after(count):
        def trace(frame, event, _):
            nonlocal count
            if frame.f_code is not pool.run_job.__code__:
                return None
            frame.f_trace_opcodes, count = True, count - 1
            if count < 0:
                raise KeyboardInterrupt
            return trace

        return trace

    for count in itertools.count():
        sys.settrace(interrupt_after(count))
        try:
            net.forward(feed)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        np.testing.assert_array_equal(net.forward(feed).blobs["y"], expected)
    assert count > 5


BUSY = """
import os, threading
import numpy as np
from tests.native.nets import convolution, make_net

SHAPE = (1, 16, 128, 128)
nets = [make_net([convolution("num_output: 32 kernel_size: 3")], SHAPE, "TEST", threads=2) for _ in range(4)]
feed, ready = {"x": np.ones(SHAPE)}, threading.Barrier(4)
expected = nets[0].forward(feed).blobs["y"].copy()

def infer(net):
    net.forward(feed)
    ready.wait()
    while True:
        net.forward(feed)

for net in nets[1:]:
    threading.Thread(target=infer, args=(net,), daemon=True).start()
ready.wait()
for _ in range(5):
    if not os.fork():
        os._exit(not np.array_equal(nets[0].forward(feed).blobs["y"], expected))
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_and_exit_while_other_threads_infer():
    subprocess.run([sys.executable, "-c", BUSY], check=True, timeout=60)


@pytest.mark.parametrize(
    ("setting", "given", "threads"), [("3", None, 3), (" 1,4", None, 1), ("3", 2, 2), ("0", None, 0), ("x", None, 0)]
)
def test_threads_follow_openmps_setting(setting, given, threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert CpuDevice(Options(threads=given)).threads == (threads or usable_cores())


def test_zero_threads_is_an_error():
    with pytest.raises(Diagnostic, match="0 threads"):
        run(0)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 8),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "250000 100000\n"}, 3),
        (
            {
                "proc/self/cgroup": "4:memory:/x\n3:cpu,cpuacct:/not/mounted\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            1,
        ),
    ],
)
def test_cores_follow_the_affinity_mask_and_the_quota(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
