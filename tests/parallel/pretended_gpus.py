"""The `caffec` command on a machine with two pretended GPUs, and a stand-in for NCCL that sums between processes.

Names and parameters are those of CuPy 14.2's `cupy.cuda.nccl`. Ranks that `caffec` starts import this module again.
"""

import os
import sys
from multiprocessing.connection import Client, Listener
from types import SimpleNamespace

from caffec.cli.main import main
from tests.cuda import host_gpu
from tests.cuda.host_gpu.machine import Work, array_at, machine

NCCL_SUM, NCCL_FLOAT32, NCCL_FLOAT64 = 0, 7, 8
_listeners = {}


class NcclError(RuntimeError):
    pass


def get_unique_id():
    """The name of a socket in the working folder."""
    name = f"nccl-{os.getpid()}"
    _listeners[name] = Listener(name, "AF_UNIX")
    return name.encode().ljust(128)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        assert type(commId) is bytes and len(commId) == 128
        name, self._rank = commId.decode().strip(), rank
        self._links = [Client(name, "AF_UNIX")] if rank else [_listeners[name].accept() for _ in range(ndev - 1)]

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        """As all work on a pretended stream, it happens as late as it can, which shows up a missing wait."""
        assert op == NCCL_SUM and {type(each) for each in (sendbuf, recvbuf, count, stream)} == {int}
        assert all(queue.captured is None for queue in machine.streams.values())
        dtype = {NCCL_FLOAT32: "float32", NCCL_FLOAT64: "float64"}[datatype]
        (sent, read), (total, written) = (array_at(address, (count,), (1,), dtype) for address in (sendbuf, recvbuf))

        def add_up():
            if self._rank:
                self._links[0].send(sent)
                total[...] = self._links[0].recv()
                return
            total[...] = sent + sum(link.recv() for link in self._links)
            for link in self._links:
                link.send(total)

        machine.streams[stream].submit(Work("all-reduce", add_up, (read, written)))


if __name__ in ("__main__", "__mp_main__"):
    machine.count = 2
    installation = host_gpu.installed()
    installation.__enter__()
    sys.modules["cupy.cuda.nccl"] = SimpleNamespace(available=True, **globals())
if __name__ == "__main__":
    sys.exit(main())
