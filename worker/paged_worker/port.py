"""The worker's socket and its links to frontends.

The step loop does the traffic itself: a busy I/O thread could hold the GIL for longer than a step takes. A second
thread takes over only while a step runs long, so that a slow worker is not taken for a dead one.
"""

import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace

import zmq

from paged_common.link import sockets
from paged_common.link.messages import (
    BEAT_SECONDS,
    COUNTERS,
    FRONTEND_SILENCE_SECONDS,
    Abort,
    Goodbye,
    Hello,
    LinkMessage,
    Ping,
    Proceed,
    Report,
    Row,
    Submit,
    Welcome,
)
from paged_common.link.wire import BadMessage, decode, encode
from paged_inference_engine.api import Stats

from .listener import warn_seldom

READ_SECONDS = 0.05  # in one turn, so that a flood holds up neither the engine nor the heartbeat
GOODBYE_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class Peer:
    """A frontend, for as long as one link to it lasts."""

    routing_id: bytes
    heard_at: float
    taken: int = 0  # submits that the step loop has taken
    counted: int = 0  # how many of them the published stats include
    rows: list[Row] = field(default_factory=list)  # of the present step
    logprobs: int = 0  # in those rows


class Port:
    def __init__(self, socket: zmq.Socket, welcome: Welcome) -> None:
        self.inbox: deque[tuple[Peer, Submit | Abort | Proceed | None]] = deque()  # None: the link has ended
        self.draining = False  # set by a signal handler, which must not touch the socket
        self._socket, self._welcome = socket, welcome
        self._lock = threading.Lock()  # guards the socket and all below; free during a step
        self._peers: dict[bytes, Peer] = {}
        self._stats = self._told = welcome.stats
        self._beat_at = 0.0
        threading.Thread(target=self._stand_in, name="heartbeat", daemon=True).start()

    def pump(self, wait_seconds: float) -> None:
        """Fill the inbox, answer whatever needs no engine, and send a heartbeat if one is due."""
        with self._lock:
            if wait_seconds and not self.inbox:
                self._socket.poll(int(wait_seconds * 1000))
            now = time.monotonic()
            while sockets.readable(self._socket) and time.monotonic() - now < READ_SECONDS:
                self._receive(*self._socket.recv_multipart())
            if self.draining:
                for peer in list(self._peers.values()):
                    self._send(peer, Goodbye("it is draining", draining=True))
            elif now - self._beat_at >= BEAT_SECONDS:
                self._beat_at = now
                for peer in list(self._peers.values()):
                    if now - peer.heard_at > FRONTEND_SILENCE_SECONDS and not sockets.readable(self._socket):
                        self._drop(peer.routing_id, Goodbye("it heard nothing from this frontend for too long"))
                    else:
                        self._report(peer, [])

    def publish(self, stats: Stats) -> None:
        """After a step: send each link its `rows`, if it has any, in one message."""
        with self._lock:
            self._stats = stats
            for peer in list(self._peers.values()):
                peer.counted = peer.taken
                self._send_rows(peer)

    def flush(self, peer: Peer) -> None:
        """Send its `rows` ahead of the rest of the step's."""
        with self._lock:
            self._send_rows(peer)

    def send(self, peer: Peer, message: LinkMessage) -> None:
        with self._lock:
            self._send(peer, message)

    def see_off(self) -> None:
        """Wait for every frontend to hang up. If we went first, it could miss the goodbye and suspect a crash."""
        deadline = time.monotonic() + GOODBYE_SECONDS
        while self._peers and time.monotonic() < deadline:
            self.pump(0)
            time.sleep(0.01)

    def _stand_in(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS / 2)
            if self.draining or time.monotonic() - self._beat_at >= BEAT_SECONDS:
                self.pump(0)

    def _receive(self, routing_id: bytes, frame: bytes = b"", *more: bytes) -> None:
        peer = self._peers.get(routing_id)
        try:
            message = decode(b"" if more else frame)
            if isinstance(message, Hello) and not peer:
                if not self.draining:
                    peer = self._peers[routing_id] = Peer(routing_id, time.monotonic())
                    self._send(peer, replace(self._welcome, stats=self._stats))
            elif not isinstance(message, Submit | Abort | Proceed | Ping):
                raise BadMessage(f"it sent a {type(message).__name__} out of turn")
            elif peer:
                peer.heard_at = time.monotonic()
                if not isinstance(message, Ping):
                    self.inbox.append((peer, message))
            else:
                self._drop(routing_id, Goodbye("it no longer knows this link"))
        except BadMessage as error:
            warn_seldom(f"Dropped a frontend: {error}")
            self._drop(routing_id, Goodbye("it could not read our message"))

    def _send_rows(self, peer: Peer) -> None:
        if peer.rows:
            self._report(peer, peer.rows)
            peer.rows, peer.logprobs = [], 0

    def _report(self, peer: Peer, rows: list[Row]) -> None:
        gained = {name: getattr(self._stats, name) - getattr(self._told, name) for name in COUNTERS}
        if self._send(peer, Report(rows, peer.counted, self._stats._replace(**gained))):
            self._told = self._stats

    def _send(self, peer: Peer, message: LinkMessage) -> bool:
        if self._peers.get(peer.routing_id) is not peer:
            return False
        try:
            self._socket.send(peer.routing_id, zmq.SNDMORE | zmq.NOBLOCK)
            self._socket.send(encode(message), zmq.NOBLOCK)
        except zmq.ZMQError:
            self._drop(peer.routing_id, None)
            return False
        return True

    def _drop(self, routing_id: bytes, goodbye: Goodbye | None) -> None:
        if goodbye:
            with suppress(zmq.ZMQError):
                self._socket.send_multipart((routing_id, encode(goodbye)), zmq.NOBLOCK)
        if peer := self._peers.pop(routing_id, None):
            self.inbox.append((peer, None))
