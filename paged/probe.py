"""`paged probe`: say hello to a worker, as a frontend would."""

import zmq
from zmq.utils.monitor import recv_monitor_message

from paged_common.link import sockets
from paged_common.link.endpoints import Endpoint
from paged_common.link.messages import WORKER_SILENCE_SECONDS, Goodbye, Hello, Welcome
from paged_common.link.same_user import OTHER_USER, is_from_same_user
from paged_common.link.wire import BadMessage, decode, encode
from paged_inference_engine.api import SetupError


def ask(endpoint: str, secret: str | None) -> Welcome:
    """Returns the worker's welcome. It gives one only once it is warm, and exits if it stops stepping."""
    try:
        socket, monitor = sockets.dial(Endpoint.parse(endpoint).resolve()[0], secret)
        try:
            return _hello(socket, monitor, same_user_only=not secret)
        finally:
            sockets.hang_up(socket, monitor)
    except (ValueError, OSError, zmq.ZMQError, BadMessage) as error:
        raise SetupError(f"{endpoint} is not ready: {error}") from error


def _hello(socket: zmq.Socket, monitor: zmq.Socket, same_user_only: bool) -> Welcome:
    poller = zmq.Poller()
    poller.register(monitor, zmq.POLLIN)
    if socket.poll(0, zmq.POLLOUT):
        socket.send(encode(Hello()), zmq.NOBLOCK)
        poller.register(socket, zmq.POLLIN)
    ready = dict(poller.poll(int(WORKER_SILENCE_SECONDS * 1000)))
    if socket in ready:
        frame = socket.recv(copy=False)
        if same_user_only and not is_from_same_user(frame):
            raise PermissionError(OTHER_USER)
        answer = decode(frame.bytes)
        if isinstance(answer, Welcome):
            return answer
        if isinstance(answer, Goodbye):
            raise ConnectionError(answer.reason)
    if monitor not in ready:
        raise TimeoutError("it does not answer, so it is loading or frozen")
    failed = recv_monitor_message(monitor)["event"] & sockets.HANDSHAKE_FAILED
    raise ConnectionError(sockets.WRONG_SECRET if failed else "no worker is listening there")
