"""This machine's addresses, and probing a TCP connection. They are apart because importing sockets takes time."""

import contextlib
import os
import socket
import struct
import sys
from ipaddress import IPv4Interface

_PROBES = 10
# Linux's limit on the time between probes.
_MAX_PROBE_SECONDS = 32767
# SIOCGIFADDR and SIOCGIFNETMASK.
_ADDRESS_AND_MASK = (0xC0206921, 0xC0206925) if sys.platform == "darwin" else (0x8915, 0x891B)


def interfaces() -> set[IPv4Interface]:
    """This machine's addresses, but for loopback."""
    found: set[IPv4Interface] = set()
    if sys.platform == "win32":
        found.update(map(IPv4Interface, socket.gethostbyname_ex(socket.gethostname())[2]))
    else:
        import fcntl

        # Here the machine's name would not do, as it often resolves to loopback.
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            for _, name in socket.if_nameindex():
                request = struct.pack("40s", os.fsencode(name))
                with contextlib.suppress(OSError):
                    replies = [fcntl.ioctl(probe, code, request) for code in _ADDRESS_AND_MASK]
                    found.add(IPv4Interface("/".join(socket.inet_ntoa(reply[20:24]) for reply in replies)))
    return {each for each in found if not each.is_loopback}


def keep_probing(link: socket.socket, timeout: int) -> None:
    """Make a read fail once the other machine has not answered for so many seconds."""
    interval = min(max(1, timeout // _PROBES), _MAX_PROBE_SECONDS)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    if sys.platform == "darwin":
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPALIVE, interval)
    else:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    if sys.platform == "linux":
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(timeout * 1000, 2**31 - 1))
    else:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
