"""Opens the worker's socket. With a link secret, only a frontend that has the same secret gets through."""

import hmac
import logging
import threading
import time
from pathlib import Path
from socket import AF_INET6, AF_UNIX, create_server
from socket import socket as plain_socket

import zmq
from zmq.utils import z85

from paged_common.link import sockets
from paged_common.link.endpoints import Endpoint
from paged_common.link.wire import MAX_BYTES
from paged_inference_engine.api import SetupError

log = logging.getLogger("paged.link")

# A connection that has given up, as while a supervisor had no worker, fails with no detail and is worth no warning.
HANDSHAKE_REFUSED = sockets.HANDSHAKE_FAILED & ~zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL

_warned_at: dict[str, float] = {}


def listen(endpoint: Endpoint, secret: str | None, listener_fd: int | None = None) -> zmq.Socket:
    """Binds the endpoint, or takes over `listener_fd`, which a supervisor has bound to it."""
    try:
        address = endpoint.resolve()[0]
        if address.startswith("ipc://") and listener_fd is None:
            _check_unused(address.removeprefix("ipc://"))
        socket = sockets.new_socket(zmq.ROUTER, address)
        socket.router_mandatory = True  # A send to a frontend that has gone then fails, instead of vanishing.
        socket.maxmsgsize = MAX_BYTES
        if secret:
            require_key(socket, secret)
        monitor = sockets.watch(socket, HANDSHAKE_REFUSED)
        threading.Thread(target=_report_handshakes, args=(monitor,), name="handshakes", daemon=True).start()
        if listener_fd is not None:
            socket.use_fd = listener_fd
        socket.bind(address)
    except (zmq.ZMQError, OSError, UnicodeError) as error:
        raise _cannot_listen(endpoint, error) from error
    return socket


def open_listener(endpoint: Endpoint) -> plain_socket:
    """Binds the endpoint for a supervisor, whose workers take the socket over in turn."""
    try:
        host, port = Endpoint.parse(endpoint.resolve()[0])
        if port is None:
            _check_unused(host)
            Path(host).unlink(missing_ok=True)
            listener = create_server(host, family=AF_UNIX)
        elif ":" in host:  # Like ZeroMQ's own, this socket takes IPv4 too.
            listener = create_server((host, port), family=AF_INET6, dualstack_ipv6=True)
        else:
            listener = create_server((host, port))
    except (OSError, ValueError) as error:  # The second is for a bad name, or a system without IPv6.
        raise _cannot_listen(endpoint, error) from error
    listener.setblocking(False)  # ZeroMQ expects this of a socket that it takes over.
    return listener


def warn_seldom(text: str) -> None:
    """Logs each text at most once a minute, since a frontend that is refused tries again twice a second."""
    now = time.monotonic()
    if text not in _warned_at or now - _warned_at[text] >= 60:
        _warned_at[text] = now
        log.warning("%s", text)


def _cannot_listen(endpoint: Endpoint, error: Exception) -> SetupError:
    return SetupError(f"cannot listen on {endpoint} ({error}): choose another --bind")


def _check_unused(path: str) -> None:
    """Raises `OSError` if something listens on the path, since ZeroMQ would take it away."""
    with plain_socket(AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise OSError("Address already in use")


def require_key(socket: zmq.Socket, secret: str) -> None:
    """Admits only the frontends' key.

    CURVE alone admits anyone who knows our public key. ZeroMQ asks the socket below (ZAP) about each client's key.
    """
    socket.curve_server = True
    socket.curve_secretkey = sockets.key_pair(secret, "worker")[1]
    socket.zap_domain = b"paged"
    socket.zap_enforce_domain = True  # If ZAP does not answer, the client is refused.
    zap = socket.context.socket(zmq.REP)
    zap.bind("inproc://zeromq.zap.01")
    expected = z85.decode(sockets.key_pair(secret, "frontend")[0])

    def answer() -> None:
        while True:
            version, request, *_, key = zap.recv_multipart()
            status = b"200" if hmac.compare_digest(key, expected) else b"400"
            zap.send_multipart([version, request, status, b"", b"", b""])

    threading.Thread(target=answer, name="zap", daemon=True).start()


def _report_handshakes(monitor: zmq.Socket) -> None:
    while monitor.recv_multipart():
        warn_seldom(f"Refused a connection: {sockets.WRONG_SECRET}")
