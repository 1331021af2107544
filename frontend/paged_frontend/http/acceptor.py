"""Accepts clients' connections, but never so many that the links to workers would find no descriptor.

The event loop's own server cannot stop at a limit. uvloop's also takes only one connection in each turn, so a burst of
clients would wait for seconds while long turns go to the open streams.
"""

import asyncio
import resource
import socket
import ssl
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from .connection import Connection
from .refusals import Refusals

# A frontend holds about 25 descriptors of its own. The rest are for DNS, files, and workers that it has yet to find.
RESERVED_DESCRIPTORS = 96
DESCRIPTORS_PER_WORKER = 4
IDLE_SECONDS = 1.0  # a connection that was opened or used more lately than this probably has a request on its way
RETRY_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class _Idle:
    since: float
    close: Callable[[], object]


class Acceptor:
    """When it is full, a new client takes the place of an idle one, or else waits in the socket's backlog."""

    def __init__(
        self,
        listener: socket.socket,
        *,
        new_connection: Callable[[], asyncio.Protocol],
        connections: Collection[Connection],
        count_workers: Callable[[], int],
        refusals: Refusals,
        per_turn: int,
        tls: ssl.SSLContext | None,
        client_timeout: float,
    ) -> None:
        """`connections` is uvicorn's set of those that are open."""
        self._listener = listener
        self._new_connection = new_connection
        self._connections = connections
        self._count_workers = count_workers
        self._refusals = refusals
        self._per_turn = per_turn
        self._tls = tls
        self._tls_timeout = client_timeout if tls else None
        self._loop = asyncio.get_running_loop()
        self._opening: dict[asyncio.Task[None], float] = {}  # those in their TLS handshake, and since when
        self._retry: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener.fileno(), self._accept_waiting)

    def close(self) -> None:
        """Stops listening. Connections that are open stay so."""
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for task in self._opening:
            task.cancel()

    def _accept_waiting(self) -> None:
        room = self._capacity() - len(self._connections) - len(self._opening)
        if room <= 0:
            self._make_room()
        for _ in range(min(room, self._per_turn)):
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # the machine as a whole is short of descriptors or memory
                self._make_room()
                return
            task = self._loop.create_task(self._open(client))
            self._opening[task] = time.monotonic()
            task.add_done_callback(self._opening.pop)

    async def _open(self, client: socket.socket) -> None:
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                self._new_connection,
                client,
                ssl=self._tls,
                ssl_handshake_timeout=self._tls_timeout,
                ssl_shutdown_timeout=self._tls_timeout,
            )
        except (ssl.SSLError, ConnectionAbortedError):  # the second means that the time ran out
            self._refusals.report_dropped("tls_handshake")
        except OSError:  # the client left, as a balancer's TCP check does
            client.close()

    def _capacity(self) -> int:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        reserved = RESERVED_DESCRIPTORS + DESCRIPTORS_PER_WORKER * self._count_workers()
        return max(limit - reserved, limit // 4)  # even a tiny limit leaves clients something

    def _make_room(self) -> None:
        """Closes the older half of the idle connections, so that the search is seldom repeated, and pauses briefly."""
        idle = [_Idle(since, task.cancel) for task, since in self._opening.items()]
        for connection in self._connections:
            if (since := connection.idle_since) is not None:
                idle.append(_Idle(since, connection.transport.abort))
        latest = time.monotonic() - IDLE_SECONDS
        oldest_first = sorted((each for each in idle if each.since < latest), key=lambda each: each.since)
        for each in oldest_first[: len(oldest_first) // 2 + 1]:
            self._refusals.report_dropped("too_many_connections")
            each.close()
        self._loop.remove_reader(self._listener.fileno())
        self._retry = self._loop.call_later(RETRY_SECONDS, self.start)
