"""Ranks on two machines: two network namespaces of the test's own, joined by a veth pair and to nothing else."""

import contextlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from caffec.formats.state import read_state
from tests.parallel.launching import (
    ENDLESS,
    SEEDED,
    Run,
    assert_like_one_process,
    classifier,
    finished,
    mpiexec,
    python_layer,
    ranks,
    snapshots,
)
from tests.training import samples

DEVICE = "link0"
# Set aside for documentation, so no real machine has them.
ADDRESSES = ("192.0.2.1", "192.0.2.2")
OVER_THE_LINK = {"FI_TCP_IFACE": DEVICE}
TIMEOUT = 2
PLAIN = "train -solver solver.prototxt -O0"
HALVE = python_layer("Halve", "second", "middle")


def ip(line):
    return subprocess.run(["ip", *line.split()], capture_output=True, text=True, check=True, timeout=20).stdout


class Link:
    def __init__(self):
        self.namespaces = [f"caffec-test-{os.urandom(4).hex()}" for _ in ADDRESSES]

    def build(self, cleanup):
        for name in self.namespaces:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        near, far = self.namespaces
        ip(f"-n {near} link add {DEVICE} type veth peer name {DEVICE} netns {far}")
        for name, address in zip(self.namespaces, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev {DEVICE}")
            # MPI could pick an IPv6 address, which cannot be bound during its first seconds.
            ip(f"-n {name} link set {DEVICE} addrgenmode none")
            ip(f"-n {name} link set lo up")
            ip(f"-n {name} link set {DEVICE} up")
        deadline = time.monotonic() + 20
        while not all("state UP" in ip(f"-n {name} link show {DEVICE}") for name in self.namespaces):
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def command(self):
        """A rank in each namespace. mpiexec runs in the first, and takes a script for its ssh to the second."""
        near, far = self.namespaces
        shell = Path("remote_shell").absolute()
        shell.write_text(
            f'#!/bin/sh\nuntil [ "$1" = {ADDRESSES[1]} ]; do shift; done\nshift\nexec ip netns exec {far} sh -c "$*"\n'
        )
        shell.chmod(0o700)
        launcher = [mpiexec()[0], "-launcher", "ssh", "-launcher-exec", str(shell), "-iface", DEVICE]
        job = ["-hosts", ",".join(ADDRESSES), "-n", "2", *samples.CAFFEC, *PLAIN.split(), f"-rank_timeout={TIMEOUT}"]
        return ["ip", "netns", "exec", near, *launcher, *job, "-log_dir=."]

    def bytes_each_way(self):
        [device] = json.loads(ip(f"-n {self.namespaces[0]} -json -statistics link show {DEVICE}"))
        return [device["stats64"][way]["bytes"] for way in ("rx", "tx")]

    def cut(self):
        ip(f"-n {self.namespaces[1]} link set {DEVICE} down")


@pytest.fixture
def link():
    mpiexec()
    if not shutil.which("ip"):
        pytest.skip("a link between network namespaces needs iproute2")
    with contextlib.ExitStack() as cleanup:
        link = Link()
        try:
            link.build(cleanup)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot join two network namespaces here: {error.stderr.strip()}")
        yield link


def test_ranks_across_a_link_match_one_process_though_one_stalls_for_twice_the_timeout(link):
    fields, iterations = f"{SEEDED} max_iter: 6", 6
    samples.write_solver(fields, classifier(8, 600, HALVE))
    finished(link.command(), OVER_THE_LINK | {"CAFFEC_TEST_MISHAP": "stall 0 2"})
    # Each way go half of the gradients and then half of their sums. One layer alone has 600 by 600.
    assert min(link.bytes_each_way()) > iterations * 600 * 600 * 4
    assert_like_one_process(fields, classifier(16, 600, HALVE), iterations)


def test_a_cut_link_ends_all_ranks_and_rank_0_saves(link):
    samples.write_solver(ENDLESS, classifier(8))
    with Run(link.command(), OVER_THE_LINK) as run:
        run.wait_for("Iteration 5 ")
        link.cut()
        # The bound of docs/parallel.md.
        run.wait_until(lambda: not run.processes("PMI_RANK="), seconds=2 * TIMEOUT + 5)
        run.wait_until(lambda: run.process.poll() is not None)
        assert run.process.returncode != 0
    assert run.log.count("error[") == 1
    logs = "".join(path.read_text() for path in Path().glob("*.log.INFO.*"))
    for rank, log in enumerate([run.log, logs]):
        assert f"error[rank-lost]: rank {rank} of 2 has lost contact with rank {1 - rank}" in log

    [state] = snapshots()
    last = read_state(state).iteration + 2
    finished(ranks(2, f"{PLAIN} -snapshot {state} -iterations {last}"))
    assert_like_one_process(f"{SEEDED} max_iter: {last}", classifier(16), last)
