"""`paged probe`: say hello to a worker, as a frontend would."""

import zmq
from zmq.utils.monitor import recv_monitor_message

from paged_common.link import sockets
from paged_common.link.endpoints import Endpoint
from paged_common.link.messages import WORKER_SILENCE_SECONDS, Hello, Welcome
from paged_common.link.wire import BadMessage, decode, encode
from paged_inference_engine.api import SetupError


def ask(endpoint: str, secret: str | None) -> Welcome:
    """A worker answers only once it is warm, and its watchdog ends it if it stops stepping."""
    try:
        socket, monitor = sockets.dial(Endpoint.parse(endpoint).resolve()[0], secret)
        try:
            return _hello(socket, monitor)
        finally:
            sockets.hang_up(socket, monitor)
    except (ValueError, OSError, zmq.ZMQError, BadMessage) as error:
        raise SetupError(f"{endpoint} is not ready: {error}") from error


def _hello(socket: zmq.Socket, monitor: zmq.Socket) -> Welcome:
    poller = zmq.Poller()
    poller.register(monitor, zmq.POLLIN)
    if socket.poll(0, zmq.POLLOUT):
        socket.send(encode(Hello()), zmq.NOBLOCK)
        poller.register(socket, zmq.POLLIN)
    ready = dict(poller.poll(int(WORKER_SILENCE_SECONDS * 1000)))
    if socket in ready:
        answer = decode(socket.recv())
        if isinstance(answer, Welcome):
            return answer
    if monitor not in ready:
        raise TimeoutError("it does not answer, so it is loading, draining or frozen")
    failed = recv_monitor_message(monitor)["event"] & sockets.HANDSHAKE_FAILED
    raise ConnectionError(sockets.WRONG_SECRET if failed else "no worker is listening there")
