"""How both ends of the link set up their ZeroMQ sockets, and the keys that come from the link secret."""

import hmac
import secrets
from collections.abc import Mapping
from typing import Literal

import zmq
from zmq.utils import z85

HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
CONNECTION_ENDED = HANDSHAKE_FAILED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
WRONG_SECRET = "the handshake failed: check that both sides have the same --link-secret"


def key_pair(secret: str, role: Literal["frontend", "worker"]) -> tuple[bytes, bytes]:
    """Returns the public and the secret CURVE key of one side."""
    key = z85.encode(hmac.digest(secret.encode(errors="surrogateescape"), f"paged {role}".encode(), "sha256"))
    return zmq.curve_public(key), key


def new_socket(kind: int, address: str) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.hwm = 0  # At its limit a ROUTER drops messages. Admission and link expiry bound the queues instead.
    socket.ipv6 = "[" in address
    return socket


def watch(socket: zmq.Socket, events: int) -> zmq.Socket:
    """Returns a monitor. Call `socket.disable_monitor()` before closing it, or every socket of the context hangs."""
    return socket.get_monitor_socket(events, f"inproc://monitor-{secrets.token_hex(8)}")


def dial(
    address: str, secret: str | None, events: int = CONNECTION_ENDED, options: Mapping[int, int] | None = None
) -> tuple[zmq.Socket, zmq.Socket]:
    """Returns a socket for exactly one connection to a worker, and a monitor of these events on it.

    ZeroMQ's own reconnection would silently lose some messages and deliver stale ones, so it is off.
    """
    socket = new_socket(zmq.DEALER, address)
    socket.reconnect_ivl = -1
    for option, value in (options or {}).items():
        socket.set(option, value)
    if secret:
        socket.curve_publickey, socket.curve_secretkey = key_pair(secret, "frontend")
        socket.curve_serverkey = key_pair(secret, "worker")[0]
    monitor = watch(socket, events)
    socket.connect(address)
    return socket, monitor


def hang_up(socket: zmq.Socket, monitor: zmq.Socket) -> None:
    socket.disable_monitor()
    monitor.close(0)
    socket.close()


def readable(socket: zmq.Socket) -> bool:
    # The 1 is zmq.POLLIN, whose own `&` is slow because it is an enum.
    return bool(socket.get(zmq.EVENTS) & 1)  # type: ignore[operator]
