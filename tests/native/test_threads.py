"""Worker threads: results do not depend on them, and they survive forks and other Python threads."""

import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from caffec.backends.cpu.cores import usable_cores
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
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(run, [2] * 12):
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


def test_idle_workers_go_to_sleep():
    run(2)
    workers = [thread.ident for thread in threading.enumerate() if thread.name == "caffec worker"]

    def all_waiting():
        return all(sys._current_frames()[worker].f_code.co_name == "wait" for worker in workers)

    for _ in range(600):
        if not all_waiting():
            time.sleep(0.1)
    assert workers and all_waiting()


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
