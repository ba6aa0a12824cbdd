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

from caffec.backends.cpu.cores import usable_cores
from caffec.backends.cpu.native import threads as pool
from caffec.diagnostics import Diagnostic
from tests.native.nets import convolution, make_net, results

SHAPE = (4, 16, 40, 40)
LAYERS = [convolution("num_output: 48 kernel_size: 3"), ("BatchNorm", ""), convolution("num_output: 8 kernel_size: 2")]


def run(threads):
    return np.concatenate([array.ravel() for array in results(make_net(LAYERS, SHAPE, threads=threads), SHAPE)])


def test_results_are_the_same_on_any_number_of_threads():
    expected = run(1)
    for threads in (2, 2, 3, 7):
        np.testing.assert_array_equal(run(threads), expected)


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
