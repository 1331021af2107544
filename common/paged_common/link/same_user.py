"""Asks the kernel whether the other end of a local connection belongs to this process's user.

Any user of a machine can connect to a loopback port, or listen on a free one. So where a link has no secret, each side
checks the other. That needs no file, and works between containers that share a network or a socket.
"""

import os
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import zmq

OTHER_USER = "without --link-secret, a worker and its frontends must run as the same user"

Address = tuple[str, int]

# These come from macOS's <sys/un.h>, and Python has no names for them.
SOL_LOCAL = 0
LOCAL_PEERCRED = 1

TCP_ESTABLISHED = "01"  # A socket that its process has closed has another state, and is listed as root's.


def is_from_same_user(frame: zmq.Frame) -> bool:
    """Checks the connection on which a frame arrived. One that has closed since then does not pass."""
    try:
        connection = socket.socket(fileno=frame.get(zmq.SRCFD))
        try:
            return _has_our_peer(connection)
        finally:
            connection.detach()  # The descriptor is ZeroMQ's to close.
    except OSError:
        return False


def _has_our_peer(connection: socket.socket) -> bool:
    if connection.family == socket.AF_UNIX:
        return _unix_peer_uid(connection) == os.geteuid()
    # The peer's socket has our two addresses the other way round.
    local = connection.getpeername()[:2]
    remote = connection.getsockname()[:2]
    if sys.platform == "linux":
        return _listed_uid(connection.family, local, remote) == os.geteuid()
    return _is_open_in_our_processes(local, remote)


def _unix_peer_uid(connection: socket.socket) -> int:
    """Reads the kernel's record of the peer. On Linux and on macOS alike, its second word is the user's id."""
    if sys.platform == "linux":
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 128)
    else:
        credentials = connection.getsockopt(SOL_LOCAL, LOCAL_PEERCRED, 128)
    uid: int = struct.unpack_from("II", credentials)[1]
    return uid


def _listed_uid(family: int, local: Address, remote: Address) -> int | None:
    """Finds a socket's owner in Linux's table. psutil omits that column, and sees no process of another container."""
    wanted = [_as_listed(family, local), _as_listed(family, remote), TCP_ESTABLISHED]
    with Path("/proc/net", "tcp6" if family == socket.AF_INET6 else "tcp").open() as table:
        for line in table:
            columns = line.split()
            if columns[1:4] == wanted:
                return int(columns[7])
    return None


def _as_listed(family: int, address: Address) -> str:
    """Spells an address as that table does: in hexadecimal, by 32-bit words in the machine's byte order."""
    host, port = address
    words = memoryview(socket.inet_pton(family, host)).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"


def _is_open_in_our_processes(local: Address, remote: Address) -> bool:
    """Searches this user's processes for a socket, since macOS shows its table of them only to root."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().effective != os.geteuid():
                continue
            if any(each.laddr == local and each.raddr == remote for each in process.net_connections("tcp")):
                return True
    return False
