"""Notices a rank that has died or is out of reach, by idle TCP connections between rank 0 and each of the others.

It is the kernels that probe these and answer. So a rank is alive however long it computes, even if it holds Python's
lock or has been suspended, which no heartbeat from a thread could promise.
"""

import contextlib
import secrets
import selectors
import socket
import struct
import threading
from collections.abc import Callable
from ipaddress import IPv4Interface

from caffec import system
from caffec.diagnostics import Diagnostic, warn
from caffec.runtime.ranks.group import Group
from caffec.system.network import interfaces, keep_probing

_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 5
# A connection begins with the run's secret and the rank, and carries one more byte when either side ends on purpose.
_GREETING = struct.Struct("!16sI")
_FINISHED, _ABORTED = b"F", b"A"


class Keepalive:
    """All ranks make one together. Its thread calls `on_loss` with a rank and the reason, or else `on_abort`."""

    def __init__(
        self, group: Group, timeout: int, on_loss: Callable[[int, str], None], on_abort: Callable[[], None]
    ) -> None:
        self._timeout, self._on_loss, self._on_abort = timeout, on_loss, on_abort
        self._has_left = False
        self._peers = _connect(group)
        for link in self._peers:
            link.settimeout(None)
            if link.getpeername()[0] != _LOOPBACK:
                keep_probing(link, timeout)
        # A data layer's workers would keep the connections of a dead rank open.
        system.at_fork(after_in_child=self._close)
        threading.Thread(target=self._watch, name="caffec keepalive", daemon=True).start()

    def leave(self, aborting: bool) -> None:
        self._has_left = True
        for link in self._peers:
            with contextlib.suppress(OSError):
                link.send(_ABORTED if aborting else _FINISHED)

    def _close(self) -> None:
        for link in self._peers:
            link.close()

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            for link in self._peers:
                selector.register(link, selectors.EVENT_READ, link)
            while selector.get_map():
                link = selector.select()[0][0].data
                selector.unregister(link)
                word, reason = b"", "its process has ended"
                try:
                    word = link.recv(1)
                except ConnectionResetError:
                    pass
                except OSError:
                    reason = f"its machine has not answered for {self._timeout} s"
                if self._has_left:
                    return
                if word == _ABORTED:
                    self._on_abort()
                elif word != _FINISHED:
                    self._on_loss(self._peers[link], reason)


def _connect(group: Group) -> dict[socket.socket, int]:
    """Connections, each with the rank at its other end. Rank 0 listens only until they are made."""
    everyones = group.gather(interfaces())
    if not group.leads:
        port, secret = group.broadcast((0, b""))
        links = []
        for address in _routes(everyones[group.rank], everyones[0]):
            with contextlib.suppress(OSError):
                link = socket.create_connection((address, port), _CONNECT_SECONDS)
                link.sendall(_GREETING.pack(secret, group.rank))
                links.append(link)
        group.gather(len(links))
        return dict.fromkeys(links, 0)
    is_local = all(each == everyones[0] for each in everyones)
    with socket.create_server((_LOOPBACK if is_local else "", 0), backlog=socket.SOMAXCONN) as server:
        _, secret = group.broadcast((server.getsockname()[1], secrets.token_bytes(16)))
        peers = _accept(server, secret, sum(group.gather(0)))
    if missing := sorted(set(range(1, group.size)) - set(peers.values())):
        message = f"rank {missing[0]} cannot connect to rank 0, so a cut link between them may go unnoticed"
        warn(Diagnostic("no-keepalive", message, help="allow TCP over IPv4 between the machines"))
    return peers


def _accept(server: socket.socket, secret: bytes, count: int) -> dict[socket.socket, int]:
    peers: dict[socket.socket, int] = {}
    server.settimeout(_CONNECT_SECONDS)
    with contextlib.suppress(TimeoutError):
        while len(peers) < count:
            link, greeting = server.accept()[0], b""
            link.settimeout(_CONNECT_SECONDS)
            with contextlib.suppress(OSError):
                greeting = link.recv(_GREETING.size)
            if len(greeting) == _GREETING.size and secrets.compare_digest(greeting[: len(secret)], secret):
                peers[link] = _GREETING.unpack(greeting)[1]
            else:
                link.close()
    return peers


def _routes(ours: set[IPv4Interface], theirs: set[IPv4Interface]) -> list[str]:
    """Their address on each network that we share, since MPI may use any. If there is none, all their addresses."""
    if ours == theirs:
        return [_LOOPBACK]
    # An address that both machines have, as Docker's bridge does, leads back here.
    others = sorted({each.ip for each in theirs} - {each.ip for each in ours})
    near = [address for address in others if any(address in each.network for each in ours)]
    return [str(address) for address in near or others]
