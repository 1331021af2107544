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
from paged_common.link.same_user import OTHER_USER, is_from_same_user
from paged_common.link.wire import BadMessage, decode, encode

# One read takes all that has queued up, and only then do routes write, so a busy frontend sends fewer, larger events.
# This limit keeps a flood from starving them.
READ_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Loss:
    """Says how a link ended, or why a worker is not ready."""

    reason: str
    crashed: bool = True  # This is only a suspicion, which is lifted if the worker returns under the same boot id.
    draining: bool = False


NO_ANSWER = Loss("not answering yet")
LOADING = Loss("it is loading")
DRAINING = Loss("it is draining", crashed=False, draining=True)
WRONG_SECRET = Loss(sockets.WRONG_SECRET)
STRANGER = Loss(OTHER_USER)


class Link:
    """Dials a worker and says hello.

    `on_message` may raise `BadMessage`, which ends the link. `on_end` is not called after `close`.
    """

    def __init__(
        self,
        address: str,
        secret: str | None,
        on_message: Callable[[LinkMessage], None],
        on_end: Callable[[Loss], None],
        hello: Hello,
    ) -> None:
        self._on_message = on_message
        self._on_end = on_end
        self._same_user_only = not secret
        events = sockets.CONNECTION_ENDED | zmq.EVENT_HANDSHAKE_SUCCEEDED
        self._socket, self._monitor = sockets.dial(address, secret, events)
        self._loop = asyncio.get_running_loop()
        self._heard_at = time.monotonic()
        self._pinged_at = self._heard_at
        self._connected_at: float | None = None
        self._answered = False
        self._read_due = False
        self._loop.add_reader(self._socket.FD, self._read_unless_due)
        self._loop.add_reader(self._monitor.FD, self._check_monitor)
        self._loop.call_soon(self._check_monitor)
        self.send(hello)

    def send(self, message: LinkMessage) -> None:
        with suppress(zmq.Again):  # There is no queue limit, so the connection is gone, as the monitor will say.
            self._socket.send(encode(message), zmq.NOBLOCK)
        self._read_soon()  # ZeroMQ's descriptor signals only changes, and a send may have swallowed one.

    def finds_it_loading(self, now: float) -> bool:
        """Says whether the worker has taken the connection and left our hello unanswered. A warm one answers soon."""
        return not self._answered and self._connected_at is not None and now - self._connected_at > 2 * BEAT_SECONDS

    def tick(self, now: float) -> None:
        if sockets.readable(self._socket):  # A frontend that was itself held up must not blame the worker.
            self._heard_at = now
            self._read_soon()
        if now - self._heard_at > WORKER_SILENCE_SECONDS:
            if self._answered:
                self._end(Loss(f"silent for {WORKER_SILENCE_SECONDS:g} s"))
            else:
                self._end(NO_ANSWER if self._connected_at is None else LOADING)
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
        """Keeps to one chain of reads. Each that runs out of time asks for another, so two would become ever more."""
        if not self._read_due:
            self._read()

    def _read(self) -> None:
        deadline = time.monotonic() + READ_SECONDS
        while time.monotonic() < deadline:
            if self._socket.closed or not sockets.readable(self._socket):
                return
            self._heard_at = time.monotonic()
            frame = self._socket.recv(copy=False)
            if self._same_user_only and not self._answered and not is_from_same_user(frame):
                return self._end(STRANGER)  # It has had nothing from us but the hello.
            self._answered = True
            try:
                self._on_message(decode(frame.bytes))
            except BadMessage as error:
                self._end(Loss(str(error)))
        self._read_soon()

    def _check_monitor(self) -> None:
        while not self._socket.closed and sockets.readable(self._monitor):
            event = recv_monitor_message(self._monitor)["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connected_at = time.monotonic()
                continue
            self._read()  # This takes whatever ZeroMQ has not yet thrown away.
            if event & sockets.HANDSHAKE_FAILED:
                self._end(WRONG_SECRET)
            else:
                self._end(Loss("the connection was lost") if self._answered else NO_ANSWER)

    def _end(self, loss: Loss) -> None:
        if not self._socket.closed:
            self.close()
            self._on_end(loss)
