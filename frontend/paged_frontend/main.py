"""Runs a frontend process: uvicorn on a socket that is already open, with deadlines for clients and for shutdown."""

import asyncio
import gc
import json
import logging
import shlex
import socket
import ssl
import sys
from collections.abc import Callable, Collection
from functools import partial
from typing import cast

import uvicorn
from fastapi import FastAPI

from paged_common.link.endpoints import host_and_port
from paged_common.settings import FrontendSettings

from .app import create_app
from .http.acceptor import Acceptor
from .http.connection import Connection
from .http.gate import ARRIVALS_PER_TURN
from .http.tls import tls_context
from .routes.offer import GENERATOR, offer_of
from .serving.catalog import Catalog
from .serving.service import Service

log = logging.getLogger("paged.frontend")

KEEP_ALIVE_SECONDS = 620  # above a load balancer's idle timeout, or it reuses connections that we have just closed
SWITCH_SECONDS = 0.0005  # the event loop waits this long for the GIL, after each system call, while a thread is busy


def run_frontend(
    settings: FrontendSettings, listener: socket.socket, on_ready: Callable[[], object], announce: bool = True
) -> None:
    """Serves until SIGTERM or SIGINT. Of the processes that share a port, only one should `announce`."""
    tls = tls_context(settings)
    app = create_app(settings)
    sys.setswitchinterval(SWITCH_SECONDS)
    server = _Server(app, settings, listener=listener, tls=tls, on_ready=on_ready, announce=announce)
    server.run(sockets=[])  # the `Acceptor` listens in uvicorn's place


class _Server(uvicorn.Server):
    def __init__(
        self,
        app: FastAPI,
        settings: FrontendSettings,
        *,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        on_ready: Callable[[], object],
        announce: bool,
    ) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,  # each request gets one line of our own
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.shutdown_timeout) + 2,  # for a client that will not read its error
        )
        super().__init__(config)
        self._state = app.state
        self._catalog: Catalog = app.state.catalog
        self._settings = settings
        self._listener = listener
        self._tls = tls
        self._on_ready = on_ready
        self._announces = announce

    async def main_loop(self) -> None:
        """uvicorn calls this once the app has started, and shuts down when it returns."""
        acceptor = self._new_acceptor()
        acceptor.start()
        gc.freeze()
        self._on_ready()
        announcement = asyncio.create_task(_announce(self._catalog, self._url())) if self._announces else None

        await super().main_loop()

        acceptor.close()
        timeout = self._settings.shutdown_timeout
        if announcement:
            announcement.cancel()
            if self.server_state.tasks:
                log.info("Finishing open requests, for up to %g s; Ctrl-C stops at once", timeout)
        asyncio.get_running_loop().call_later(timeout, self._catalog.fail_all)

    def _new_acceptor(self) -> Acceptor:
        new_connection = partial(
            Connection,
            client_timeout=self._settings.client_timeout,
            refusals=self._state.refusals,
            config=self.config,
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )
        # Processes that share a port accept one at a time, or the first to wake would take a whole burst.
        shares_port = self._settings.api_server_count > 1
        return Acceptor(
            self._listener,
            new_connection=new_connection,
            connections=cast(Collection[Connection], self.server_state.connections),
            count_workers=lambda: sum(len(service.pool.workers()) for service in self._catalog.services),
            refusals=self._state.refusals,
            per_turn=1 if shares_port else ARRIVALS_PER_TURN,
            tls=self._tls,
            client_timeout=self._settings.client_timeout,
        )

    def _url(self) -> str:
        host, port, *_ = self._listener.getsockname()
        scheme = "https" if self._tls else "http"
        return f"{scheme}://{host_and_port(host, port)}"


async def _announce(catalog: Catalog, url: str) -> None:
    services = catalog.services
    if not all(service.pool.was_ready.is_set() for service in services):
        log.info("Listening on %s, and waiting for a worker", url)
    await asyncio.gather(*(_announce_model(service, url, is_alone=len(services) == 1) for service in services))


async def _announce_model(service: Service, url: str, is_alone: bool) -> None:
    """Logs what is served and how to try it, as soon as a worker is ready."""
    pool = service.pool
    offer = offer_of(service)
    if offer is GENERATOR and not service.prompter:
        subject = "This model" if is_alone else service.name
        log.warning("%s has no chat template, so it can only complete text: to chat, give --chat-template", subject)
    await pool.was_ready.wait()
    info = pool.info
    if service.recipe and service.limits:
        sizes = f"inputs of up to {service.limits.context:,} tokens"
    else:
        sizes = f"context {info.limits.context:,} tokens, KV cache {info.limits.pool_tokens:,} tokens"
    log.info("Ready at %s: %s on %s, %s, %s", url, service.name, info.device, info.dtype, sizes)
    needs_key = pool.settings.api_keys or pool.settings.tenants
    key_option = ' -H "Authorization: Bearer $PAGED_API_KEY"' if needs_key else ""
    body = json.loads(offer.example_body)
    if not is_alone:
        body["model"] = service.name
    data = shlex.quote(json.dumps(body, ensure_ascii=False))
    log.info("Try: curl %s%s%s -d %s", url, offer.example_path, key_option, data)
