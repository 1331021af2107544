"""How both ends of the link set up their ZeroMQ sockets, and the keys that come from the link secret."""

import hmac
import secrets
from typing import Literal

import zmq
from zmq.utils import z85

HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
WRONG_SECRET = "the handshake failed: check that both sides have the same --link-secret"


def key_pair(secret: str, role: Literal["frontend", "worker"]) -> tuple[bytes, bytes]:
    """The public and the secret CURVE key of one side."""
    key = z85.encode(hmac.digest(secret.encode(errors="surrogateescape"), f"paged {role}".encode(), "sha256"))
    return zmq.curve_public(key), key


def new_socket(kind: int, address: str) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.hwm = 0  # at its limit a ROUTER drops messages; admission and link expiry bound the queues instead
    socket.ipv6 = "[" in address
    return socket


def watch(socket: zmq.Socket, events: int) -> zmq.Socket:
    """Call `socket.disable_monitor()` before closing the result, or every socket of the context hangs."""
    return socket.get_monitor_socket(events, f"inproc://monitor-{secrets.token_hex(8)}")


def dial(address: str, secret: str | None) -> tuple[zmq.Socket, zmq.Socket]:
    """A socket for exactly one connection to a worker, and a monitor whose first event means that it has ended.

    ZeroMQ's own reconnection would silently lose some messages and deliver stale ones, so it is off.
    """
    socket = new_socket(zmq.DEALER, address)
    socket.reconnect_ivl = -1
    if secret:
        socket.curve_publickey, socket.curve_secretkey = key_pair(secret, "frontend")
        socket.curve_serverkey = key_pair(secret, "worker")[0]
    monitor = watch(socket, HANDSHAKE_FAILED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
    socket.connect(address)
    return socket, monitor


def hang_up(socket: zmq.Socket, monitor: zmq.Socket) -> None:
    socket.disable_monitor()
    monitor.close(0)
    socket.close()


def readable(socket: zmq.Socket) -> bool:
    return bool(socket.get(zmq.EVENTS) & 1)  # type: ignore[operator]  # zmq.POLLIN, without an enum's slow `&`
