"""Runs on node 0. It admits the other nodes, sends them the engine's steps, and ends the process if one is lost."""

import logging
import os
import threading
import time
from typing import TYPE_CHECKING

import msgspec
import zmq

from paged_common.link import sockets
from paged_common.link.endpoints import Endpoint
from paged_common.settings import WorkerSettings
from paged_common.settings.logs import flush_logs
from paged_common.sources.identity import Fingerprinter
from paged_inference_engine.api import SetupError, Traits

from ..listener import require_key
from ..loading import ModelLoader
from . import protocol
from .protocol import Join, Order, Ping, Ready, Refusal, Start, Steps

if TYPE_CHECKING:
    from paged_inference_engine.engine import Engine

log = logging.getLogger("paged.nodes")

TEND_SECONDS = 0.2
MAX_JOIN_BYTES = 2**20


def load_on_nodes(settings: WorkerSettings, loader: ModelLoader, fingerprinter: Fingerprinter) -> "Engine":
    socket, endpoint = _listen(settings)  # This comes first, so that a busy port is reported before the long hash.
    nodes = LinkToOthers(socket, endpoint, settings.nnodes, protocol.traits_of_files(loader, fingerprinter))
    engine = loader.load(nodes)
    nodes.tell_all(Ready())
    return engine


class LinkToOthers:
    """This is the engine's `OtherNodes`."""

    def __init__(self, socket: zmq.Socket, endpoint: Endpoint, count: int, traits: Traits) -> None:
        self.address = endpoint.host
        self._endpoint = endpoint
        self._socket = socket
        self._lock = threading.Lock()  # The steps and the watching thread take turns at the socket.
        self._node_ranks = range(1, count)
        self._traits = traits
        self._members: dict[int, bytes] = {}  # Each node that has joined has the id of its connection here.

    def gather(self, traits: Traits, store_port: int) -> None:
        self._traits |= traits
        announced = None
        while missing := [str(rank) for rank in self._node_ranks if rank not in self._members]:
            if missing != announced:
                log.info("Waiting at %s for node %s", self._endpoint, ", ".join(missing))
                announced = missing
            self._socket.poll(int(1000 * TEND_SECONDS))
            for rank in self._send_to_members(Ping()):  # Nothing has started, so another may still take its place.
                del self._members[rank]
            self._answer_joins()
        log.info("All nodes have joined")
        self.tell_all(Start(store_port))
        threading.Thread(target=self._watch, name="nodes", daemon=True).start()

    def send(self, data: bytes) -> None:
        for start in range(0, len(data), protocol.PIECE_BYTES):
            self.tell_all(Steps(data[start : start + protocol.PIECE_BYTES]))

    def tell_all(self, order: Order) -> None:
        with self._lock:
            lost = self._send_to_members(order)
        if lost:  # The main thread may be inside a collective that will never end, so an exception would not do.
            log.critical("Node %d is lost, so this process ends too", lost[0])
            flush_logs()
            os._exit(1)

    def _watch(self) -> None:
        while True:
            time.sleep(TEND_SECONDS)
            self.tell_all(Ping())
            with self._lock:
                self._answer_joins()

    def _answer_joins(self) -> None:
        while sockets.readable(self._socket):
            connection, *_, body = self._socket.recv_multipart()
            try:
                join = protocol.decode_join(body)
            except msgspec.DecodeError as error:
                log.warning("Ignoring a message at --master-port that is not a node's: %s", error)
                continue
            if problems := self._problems_with(join):
                reason = f"node {join.node_rank} was refused: {'; '.join(problems)}"
                log.error("%s", reason)
                self._send(connection, protocol.encode(Refusal(reason)))
            else:
                self._members[join.node_rank] = connection

    def _problems_with(self, join: Join) -> list[str]:
        if differences := protocol.differences(self._traits, join.traits, join.node_rank):
            return differences
        if join.node_rank in self._members or join.node_rank not in self._node_ranks:
            return [f"another machine has --node-rank {join.node_rank}"]
        return []

    def _send_to_members(self, order: Order) -> list[int]:
        """Returns the nodes whose connection has ended."""
        body = protocol.encode(order)
        return [rank for rank, connection in self._members.items() if not self._send(connection, body)]

    def _send(self, connection: bytes, body: bytes) -> bool:
        try:
            self._socket.send_multipart([connection, body], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True


def _listen(settings: WorkerSettings) -> tuple[zmq.Socket, Endpoint]:
    """Returns the socket, and its endpoint with any name resolved."""
    socket = zmq.Context().socket(zmq.ROUTER)  # A context has one check of keys, and the worker's is the frontends'.
    socket.linger = 0
    socket.hwm = 0  # The collectives keep the leader from getting more than a few steps ahead.
    socket.router_mandatory = True
    socket.maxmsgsize = MAX_JOIN_BYTES
    for option, value in protocol.SOCKET_OPTIONS.items():
        socket.set(option, value)
    require_key(socket, protocol.secret_of(settings))
    try:
        endpoint = settings.master.resolve()[0]
        socket.ipv6 = "[" in endpoint
        socket.bind(endpoint)
    except (zmq.ZMQError, OSError, UnicodeError) as error:
        remedy = "--master-addr must be an address of this machine, and --master-port must be free"
        raise SetupError(f"cannot listen on {settings.master} ({error}): {remedy}") from error
    return socket, Endpoint.parse(endpoint)
