"""The worker's socket and its links to frontends.

The step loop does the traffic itself: a busy I/O thread could hold the GIL for longer than a step takes. A second
thread takes over only while a step runs long, so that a slow worker is not taken for a dead one.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import zmq
from msgspec import structs

from paged_common.link import sockets
from paged_common.link.messages import (
    BEAT_SECONDS,
    FRONTEND_SILENCE_SECONDS,
    Condition,
    Draining,
    Goodbye,
    Hello,
    LinkMessage,
    LinkUpdate,
    Order,
    Ping,
    Report,
    Switches,
    Welcome,
    gained_since,
)
from paged_common.link.same_user import OTHER_USER, is_from_same_user
from paged_common.link.wire import BadMessage, decode, encode
from paged_inference_engine.api import Stats

from .listener import warn_seldom

log = logging.getLogger("paged.worker")

READ_SECONDS = 0.05  # One call reads for no longer, so that a flood holds up neither the engine nor the heartbeat.
DRAINING_BEAT_SECONDS = 0.02  # Only a send shows that a frontend has hung up, and the exit waits for that.
GOODBYE_SECONDS = 1.0
RETURN_SECONDS = 1.0  # A frontend whose link was cut dials again within half of this.
DRAINED = Goodbye("its --shutdown-timeout has passed", draining=True)


@dataclass(eq=False, slots=True)
class Peer:
    """Stands for a frontend, for as long as one link to it lasts."""

    routing_id: bytes
    heard_at: float
    taken: int = 0  # The step loop has taken this many of its submits.
    counted: int = 0  # The published stats include this many of them.
    updates: list[LinkUpdate] = field(default_factory=list)  # These are from the present step, and not yet sent.
    logprobs: int = 0  # Those updates hold this many logprobs.
    files: dict[str, dict[bytes, bytes]] = field(default_factory=dict)  # These images are by group and digest.


@dataclass(frozen=True, slots=True, kw_only=True)
class StandbyNews:
    """Holds what a worker tells its frontends about standbys."""

    pid: Callable[[], int]  # This returns the pid of the standby behind it, or 0 while none is ready.
    takeovers: int  # This is 1 if it has itself taken over from another worker.


NO_STANDBY = StandbyNews(pid=lambda: 0, takeovers=0)


class Port:
    def __init__(
        self, socket: zmq.Socket, welcome: Welcome, *, same_user_only: bool, standby: StandbyNews = NO_STANDBY
    ) -> None:
        # None in place of a message means that the link has ended.
        self.inbox: deque[tuple[Peer, Order | None]] = deque()
        self._welcome = welcome
        self._same_user_only = same_user_only
        self._exit_at: float | None = None  # It is set once the worker drains.
        self._return_by = 0.0  # A drain lasts at least until then.
        self._lock = threading.Lock()  # It guards all that follows, and is free during a step.
        self._socket = socket
        self._peers: dict[bytes, Peer] = {}
        self._stats = welcome.stats
        self._told_stats = welcome.stats
        self._standby_pid = standby.pid
        self._untold_takeovers = standby.takeovers
        self._beat_at = 0.0
        self._drain_is_told = False
        threading.Thread(target=self._stand_in, name="heartbeat", daemon=True).start()

    def drain(self, seconds: float) -> None:
        """Gives the frontends this long to hang up. A later call can only shorten that.

        A signal handler calls this, so it must not touch the socket or the lock.
        """
        exit_at = time.monotonic() + seconds
        self._exit_at = min(exit_at, self._exit_at or exit_at)

    def expect_return(self) -> None:
        """Notes that a link has ended with requests open. If it was cut, they may have no other worker to go to."""
        self._return_by = time.monotonic() + RETURN_SECONDS

    @property
    def drained(self) -> bool:
        """Says whether the step loop should end."""
        if self._exit_at is None:
            return False
        now = time.monotonic()
        is_needed = self._peers or self.inbox or now < self._return_by
        return not is_needed or now >= self._exit_at

    @property
    def switches(self) -> Switches:
        return self._welcome.switches

    @property
    def peers(self) -> list[Peer]:
        with self._lock:
            return list(self._peers.values())

    def pump(self, wait_seconds: float) -> None:
        """Fills the inbox, answers whatever needs no engine, and sends a heartbeat if one is due."""
        with self._lock:
            if wait_seconds and not self.inbox:
                self._socket.poll(int(wait_seconds * 1000))
            now = time.monotonic()
            while sockets.readable(self._socket) and time.monotonic() - now < READ_SECONDS:
                self._receive()
            if self._exit_at is None:
                self._beat(now, every=BEAT_SECONDS)
            elif now < self._exit_at:
                self._tell_of_drain(seconds_left=self._exit_at - now)
                self._beat(now, every=DRAINING_BEAT_SECONDS)
            else:
                self._send_to_all(DRAINED)

    def publish(self, stats: Stats) -> None:
        """Ends a step, by sending each link its `updates`, if it has any, in one message."""
        with self._lock:
            self._stats = stats
            for peer in list(self._peers.values()):
                peer.counted = peer.taken
                self._send_updates(peer)

    def flush(self, peer: Peer) -> None:
        """Sends the `updates` that a link has so far, ahead of the rest of the step's."""
        with self._lock:
            self._send_updates(peer)

    def send(self, peer: Peer, message: LinkMessage) -> None:
        with self._lock:
            self._send(peer, message)

    def announce(self, switches: Switches) -> None:
        """Tells every frontend, and those that link later, which switches are now in force."""
        with self._lock:
            self._welcome = structs.replace(self._welcome, switches=switches)
            self._send_to_all(switches)

    def welcome_again(self, condition: Condition, fingerprint: str) -> None:
        with self._lock:
            self._welcome = structs.replace(self._welcome, condition=condition, weights=fingerprint)
            self._send_to_all(self._welcome)

    def see_off(self) -> None:
        """Waits for every frontend to hang up. If we went first, one could miss the goodbye and suspect a crash."""
        deadline = time.monotonic() + GOODBYE_SECONDS
        while self._peers and time.monotonic() < deadline:
            self.pump(0)
            time.sleep(0.01)

    def _stand_in(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS / 2)
            if self._exit_at is not None or time.monotonic() - self._beat_at >= BEAT_SECONDS:
                self.pump(0)

    def _beat(self, now: float, every: float) -> None:
        if now - self._beat_at < every:
            return
        self._beat_at = now
        for peer in list(self._peers.values()):
            if now - peer.heard_at > FRONTEND_SILENCE_SECONDS and not sockets.readable(self._socket):
                self._drop(peer.routing_id, Goodbye("it heard nothing from this frontend for too long"))
            else:
                self._report(peer, [])

    def _tell_of_drain(self, seconds_left: float) -> None:
        if not self._drain_is_told:
            self._drain_is_told = True
            if self._stats.running:
                log.info("Finishing what no other worker can, for up to %.0f s; Ctrl-C stops at once", seconds_left)
            self._send_to_all(Draining())

    def _receive(self) -> None:
        routing_id = self._socket.recv()
        frame, *extra_frames = self._socket.recv_multipart(copy=False)
        peer = self._peers.get(routing_id)
        try:
            if extra_frames:
                raise BadMessage("it sent a message in several frames")
            message = decode(frame.bytes)
            if isinstance(message, Hello) and not peer:
                self._greet(routing_id, frame, is_returning=message.is_returning)
            elif not isinstance(message, Order | Ping):
                raise BadMessage(f"it sent an unexpected {type(message).__name__}")
            elif peer:
                peer.heard_at = time.monotonic()
                if not isinstance(message, Ping):
                    self.inbox.append((peer, message))
            else:
                self._drop(routing_id, Goodbye("it no longer knows this link"))
        except BadMessage as error:
            warn_seldom(f"Dropped a frontend: {error}")
            self._drop(routing_id, Goodbye("it could not read our message"))

    def _greet(self, routing_id: bytes, hello: zmq.Frame, is_returning: bool) -> None:
        if self._same_user_only and not is_from_same_user(hello):
            # A frontend that gave up while we were loading fails the check too, but cannot be answered.
            if self._transmit(routing_id, Goodbye(OTHER_USER)):
                warn_seldom(f"Refused a connection: {OTHER_USER}")
        elif self._exit_at is not None and not is_returning:
            self._transmit(routing_id, Goodbye("it is draining", draining=True))
        else:
            peer = Peer(routing_id, heard_at=time.monotonic())
            self._peers[routing_id] = peer
            self._send(peer, structs.replace(self._welcome, stats=self._stats))
            if self._drain_is_told:
                self._send(peer, Draining())

    def _send_updates(self, peer: Peer) -> None:
        if peer.updates:
            self._report(peer, peer.updates)
            peer.updates = []
            peer.logprobs = 0

    def _report(self, peer: Peer, updates: list[LinkUpdate]) -> None:
        report = Report(
            updates,
            submits=peer.counted,
            stats=gained_since(self._told_stats, self._stats),
            standby_pid=self._standby_pid(),
            takeovers=self._untold_takeovers,
        )
        if self._send(peer, report):
            self._told_stats = self._stats
            self._untold_takeovers = 0

    def _send_to_all(self, message: LinkMessage) -> None:
        for peer in list(self._peers.values()):
            self._send(peer, message)

    def _send(self, peer: Peer, message: LinkMessage) -> bool:
        """Returns whether the link still stands. A send that fails ends it."""
        if self._peers.get(peer.routing_id) is not peer:
            return False
        is_sent = self._transmit(peer.routing_id, message)
        if not is_sent:
            self._drop(peer.routing_id, None)
        return is_sent

    def _transmit(self, routing_id: bytes, message: LinkMessage) -> bool:
        with suppress(zmq.ZMQError):
            self._socket.send(routing_id, zmq.SNDMORE | zmq.NOBLOCK)
            self._socket.send(encode(message), zmq.NOBLOCK)
            return True
        return False

    def _drop(self, routing_id: bytes, goodbye: Goodbye | None) -> None:
        if goodbye:
            self._transmit(routing_id, goodbye)
        if peer := self._peers.pop(routing_id, None):
            self.inbox.append((peer, None))
