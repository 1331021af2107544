"""Runs on every node but node 0. It joins that one, and hands its steps to this machine's ranks until it is lost."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import zmq
from zmq.utils.monitor import recv_monitor_message

from paged_common.link import sockets
from paged_common.link.endpoints import Endpoint
from paged_common.settings import WorkerSettings
from paged_common.sources.identity import Fingerprinter
from paged_inference_engine.api import SetupError, Traits

from ..loading import ModelLoader
from ..signals import drain_on_signals
from . import protocol
from .protocol import Join, Order, Ready, Refusal, Start, Steps

log = logging.getLogger("paged.nodes")

REDIAL_SECONDS = 0.25


def run_headless(settings: WorkerSettings, on_ready: Callable[[], object]) -> NoReturn:
    config = settings.engine_config
    loader = ModelLoader(
        settings.model, variant=settings.variant, adapters=settings.adapters, config=config, draft=settings.draft
    )
    log.info("Starting node %d of %d for %s", settings.node_rank, settings.nnodes, loader.name)
    loader.fetch_weights()
    with Fingerprinter(loader.folder, loader.adapter_folders, load_format=config.load_format) as fingerprinter:
        traits = protocol.traits_of_files(loader, fingerprinter)

    def become_ready() -> None:
        log.info("Node %d is warm", settings.node_rank)
        drain_on_signals(_exit_after, settings.shutdown_timeout)
        on_ready()

    loader.follow(LinkToFirst(settings, traits, become_ready))


def _exit_after(seconds: float) -> None:
    """All machines are often stopped at once. Node 0 then needs these ranks until it has finished its requests."""
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()


class LinkToFirst:
    """This is the engine's `FirstNode`."""

    def __init__(self, settings: WorkerSettings, traits: Traits, on_ready: Callable[[], object]) -> None:
        self.address = ""
        self.node_rank = settings.node_rank
        self._master = settings.master
        self._secret = protocol.secret_of(settings)
        self._traits = traits
        self._on_ready = on_ready

    def join(self, traits: Traits) -> int:
        """Tries without end, since node 0 may start later, or start again while it waits for a third."""
        log.info("Waiting for node 0 at %s", self._master)
        join = Join(self.node_rank, self._traits | traits)
        while True:
            with suppress(OSError):  # Its name may not resolve until it is up.
                if start := self._try_to_join(self._master.resolve()[0], join):
                    log.info("All nodes have joined")
                    return start.store_port
            time.sleep(REDIAL_SECONDS)

    def receive(self) -> bytes:
        while order := self._next_order():
            if isinstance(order, Steps):
                return order.data
            if isinstance(order, Ready):
                self._on_ready()
        raise SetupError("node 0 has ended, or cannot be reached")

    def _try_to_join(self, endpoint: str, join: Join) -> Start | None:
        self.address = Endpoint.parse(endpoint).host
        events = sockets.CONNECTION_ENDED | zmq.EVENT_HANDSHAKE_SUCCEEDED
        self._socket, self._monitor = sockets.dial(endpoint, self._secret, events, protocol.SOCKET_OPTIONS)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)

        event = recv_monitor_message(self._monitor)["event"]
        if event & sockets.HANDSHAKE_FAILED:
            raise SetupError(f"cannot join node 0 at {self._master}: {sockets.WRONG_SECRET}")
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            with suppress(zmq.Again):  # The connection has ended already, which the monitor will say.
                self._socket.send(protocol.encode(join), zmq.NOBLOCK)
            while order := self._next_order():
                if isinstance(order, Refusal):
                    raise SetupError(order.reason)
                if isinstance(order, Start):
                    return order
        sockets.hang_up(self._socket, self._monitor)
        return None

    def _next_order(self) -> Order | None:
        """Returns None once the connection has ended."""
        if self._socket in dict(self._poller.poll()):
            return protocol.decode_order(self._socket.recv())
        return None
