"""Which user of this machine is at the other end of a loopback connection.

Invariant: a connection counts as this user's only if its other end is found open, and owned by this user. Whatever
cannot be found out is a no.
"""

import os
import socket
import struct
from contextlib import suppress
from functools import cache
from typing import Any

import psutil

from queue_async.threads import off_loop

Address = tuple[Any, ...]  # as `getsockname` gives it

OTHER_USER = (
    "Without a token, this server serves only the user who started it. Set QTAB_TOKEN to let others in."
)

# From Linux's sock_diag(7) and netlink(7).
_AF_NETLINK, _NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 16, 4, 20, 1
_ALL_STATES, _NO_COOKIE = 2**32 - 1, b"\xff" * 8
_HEADER = struct.Struct("=IHH8x")  # length, type, flags
_REQUEST = struct.Struct("=BB2xI4s16s16s4x8s")  # family, protocol, states, ports, two addresses, cookie
_REPLY = struct.Struct("=4x4s56xII")  # ports, user, inode


async def is_own_user(local: Address | None, peer: Address | None) -> bool:
    """Whether the connection with these two ends comes from the user who runs this process."""
    if not local or not peer:
        return False
    if has_socket_diagnostics():
        return _owner_of(peer, local) == os.geteuid()
    return await off_loop(_is_held_by_own_process, peer[:2], local[:2])


@cache
def has_socket_diagnostics() -> bool:
    """Whether the kernel tells who owns a socket. Linux does, though not in every sandbox."""
    with socket.create_server(("127.0.0.1", 0)) as listener, suppress(OSError):
        return _owner_of(listener.getsockname(), ("0.0.0.0", 0)) == os.geteuid()
    return False


def _owner_of(source: Address, destination: Address) -> int | None:
    """Ask Linux for the user of one TCP socket. It answers at once, however many there are."""
    family = socket.AF_INET6 if ":" in source[0] else socket.AF_INET
    ports = struct.pack(">HH", source[1], destination[1])
    hosts = [socket.inet_pton(family, address[0]) for address in (source, destination)]
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ALL_STATES, ports, *hosts, _NO_COOKIE)
    with socket.socket(_AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    found_ports, user, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # The kernel gives a listener for a socket that has gone. A closed one has no inode, and passes for root's.
    return user if found_ports == ports and inode else None


def _is_held_by_own_process(source: Address, destination: Address) -> bool:
    """Search this user's processes, which takes longer but needs no privilege on macOS. The newest go first."""
    for pid in reversed(psutil.pids()):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.uids().effective == os.geteuid() and any(
                (_plain(one.laddr), _plain(one.raddr)) == (source, destination)
                for one in process.net_connections("tcp")
                if one.raddr
            ):
                return True
    return False


def _plain(address: Address) -> Address:
    """An address without the prefix of IPv4 in IPv6. Java reaches IPv4 addresses through IPv6 sockets."""
    return address[0].removeprefix("::ffff:"), address[1]
