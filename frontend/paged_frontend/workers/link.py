"""One connection to one worker. Messages arrive in order and with no gap until it ends, and it never reconnects."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import zmq
from zmq.utils.monitor import recv_monitor_message

from paged_common.link import sockets
from paged_common.link.messages import BEAT_SECONDS, WORKER_SILENCE_SECONDS, Hello, LinkMessage, Ping
from paged_common.link.wire import BadMessage, decode, encode

# A turn reads all that has queued up, and only then do routes write: so a busy frontend sends fewer, larger events.
# The limit keeps a flood from starving them.
READ_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Loss:
    """How a link ended."""

    reason: str
    crashed: bool = True  # only a suspicion, which is lifted if the worker returns under the same boot id
    draining: bool = False


NO_ANSWER = Loss("not answering yet")
WRONG_SECRET = Loss(sockets.WRONG_SECRET)


class Link:
    """`on_message` may raise `BadMessage`, which ends the link. `on_end` is not called after `close`."""

    def __init__(
        self,
        address: str,
        secret: str | None,
        on_message: Callable[[LinkMessage], None],
        on_end: Callable[[Loss], None],
    ) -> None:
        self._on_message, self._on_end = on_message, on_end
        self._socket, self._monitor = sockets.dial(address, secret)
        self._loop = asyncio.get_running_loop()
        self._heard_at = self._pinged_at = time.monotonic()
        self._answered = self._read_due = False
        self._loop.add_reader(self._socket.FD, self._read_unless_due)
        self._loop.add_reader(self._monitor.FD, self._check_monitor)
        self._loop.call_soon(self._check_monitor)
        self.send(Hello())

    def send(self, message: LinkMessage) -> None:
        with suppress(zmq.Again):  # there is no queue limit, so the connection is gone, as the monitor will say
            self._socket.send(encode(message), zmq.NOBLOCK)
        self._read_soon()  # ZeroMQ's descriptor signals only changes, and a send may have swallowed one

    def tick(self, now: float) -> None:
        if sockets.readable(self._socket):  # a frontend that was itself held up must not blame the worker
            self._heard_at = now
            self._read_soon()
        if now - self._heard_at > WORKER_SILENCE_SECONDS:
            self._end(Loss(f"silent for {WORKER_SILENCE_SECONDS:g} s") if self._answered else NO_ANSWER)
        elif self._answered and now - self._pinged_at >= BEAT_SECONDS:
            self._pinged_at = now
            self.send(Ping())

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._socket.FD)
            self._loop.remove_reader(self._monitor.FD)
            sockets.hang_up(self._socket, self._monitor)

    def _read_soon(self) -> None:
        if not self._read_due:
            self._read_due = True
            self._loop.call_soon(self._read_as_due)

    def _read_as_due(self) -> None:
        self._read_due = False
        self._read()

    def _read_unless_due(self) -> None:
        """Each read that runs out of time asks for another, so under a flood two at once would become ever more."""
        if not self._read_due:
            self._read()

    def _read(self) -> None:
        deadline = time.monotonic() + READ_SECONDS
        while time.monotonic() < deadline:
            if self._socket.closed or not sockets.readable(self._socket):
                return
            self._heard_at, self._answered = time.monotonic(), True
            try:
                self._on_message(decode(self._socket.recv()))
            except BadMessage as error:
                self._end(Loss(str(error)))
        self._read_soon()

    def _check_monitor(self) -> None:
        if not self._socket.closed and sockets.readable(self._monitor):
            event = recv_monitor_message(self._monitor)["event"]
            self._read()  # whatever ZeroMQ has not yet thrown away
            if event & sockets.HANDSHAKE_FAILED:
                self._end(WRONG_SECRET)
            else:
                self._end(Loss("the connection was lost") if self._answered else NO_ANSWER)

    def _end(self, loss: Loss) -> None:
        if not self._socket.closed:
            self.close()
            self._on_end(loss)
