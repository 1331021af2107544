"""Opens the worker's socket. With a link secret, only a frontend that has the same secret gets through."""

import hmac
import logging
import threading
import time
from socket import AF_UNIX
from socket import socket as plain_socket

import zmq
from zmq.utils import z85

from paged_common.link import sockets
from paged_common.link.endpoints import Endpoint
from paged_common.link.wire import MAX_BYTES
from paged_inference_engine.api import SetupError

log = logging.getLogger("paged.link")

_warned_at: dict[str, float] = {}


def listen(endpoint: Endpoint, secret: str | None) -> zmq.Socket:
    try:
        address = endpoint.resolve()[0]
        if address.startswith("ipc://"):
            _check_unused(address.removeprefix("ipc://"))
        socket = sockets.new_socket(zmq.ROUTER, address)
        socket.router_mandatory = True  # a send to a frontend that has gone fails, instead of vanishing
        socket.maxmsgsize = MAX_BYTES
        if secret:
            _require_key(socket, secret)
        monitor = sockets.watch(socket, sockets.HANDSHAKE_FAILED)
        socket.bind(address)
    except (zmq.ZMQError, OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {endpoint} ({error}): choose another --bind") from error
    threading.Thread(target=_report_handshakes, args=(monitor,), name="handshakes", daemon=True).start()
    return socket


def warn_seldom(text: str) -> None:
    """A frontend that is refused tries again twice a second."""
    if time.monotonic() - _warned_at.get(text, -60) >= 60:
        _warned_at[text] = time.monotonic()
        log.warning("%s", text)


def _check_unused(path: str) -> None:
    """ZeroMQ would take the path away from whoever listens on it."""
    with plain_socket(AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise OSError("Address already in use")


def _require_key(socket: zmq.Socket, secret: str) -> None:
    """CURVE alone admits anyone who knows our public key. ZeroMQ asks the socket below (ZAP) about each client's."""
    socket.curve_server = True
    socket.curve_secretkey = sockets.key_pair(secret, "worker")[1]
    socket.zap_domain = b"paged"
    socket.zap_enforce_domain = True  # with no answer from ZAP, refuse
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
