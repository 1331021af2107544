"""A frontend's life: uvicorn on an open socket, with deadlines for slow clients and for shutting down."""

import asyncio
import gc
import logging
import socket
import sys
from collections.abc import Callable

import uvicorn

from paged_common.link.endpoints import host_and_port
from paged_common.settings import FrontendSettings

from .app import create_app
from .http.connection import Connection, entrances
from .http.tls import tls_context
from .routes.offer import GENERATOR, Offer
from .serving.service import Service

log = logging.getLogger("paged.frontend")

KEEP_ALIVE_SECONDS = 620  # above a load balancer's idle timeout, or it reuses connections that we have just closed
SWITCH_SECONDS = 0.0005  # that the event loop waits for the GIL, after each system call, while a thread is busy


def run_frontend(
    settings: FrontendSettings, listener: socket.socket, on_ready: Callable[[], object], announce: bool = True
) -> None:
    """Returns after SIGTERM or SIGINT. Of the processes that share a port, only one should `announce`."""
    tls = tls_context(settings)
    app = create_app(settings)
    sys.setswitchinterval(SWITCH_SECONDS)

    class Protocol(Connection):
        seconds = settings.client_timeout

    class Server(uvicorn.Server):
        async def main_loop(self) -> None:
            gc.freeze()
            on_ready()
            summary = asyncio.create_task(_announce(app.state.service, app.state.offer, listener)) if announce else None
            await super().main_loop()
            if summary:
                summary.cancel()
            if announce and self.server_state.tasks:
                log.info("Finishing open requests, for up to %g s; Ctrl-C stops at once", settings.shutdown_timeout)
            asyncio.get_running_loop().call_later(settings.shutdown_timeout, app.state.pool.fail_all)

    config = uvicorn.Config(
        app,
        http=Protocol,
        ssl_context_factory=(lambda *_: tls) if tls else None,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,  # each request gets one line of our own
        proxy_headers=False,
        backlog=socket.SOMAXCONN,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(settings.shutdown_timeout) + 2,  # for a client that will not read its error
    )
    # Processes that share a port accept one at a time, or the first to wake would take a whole burst.
    Server(config).run(entrances(listener) if settings.api_server_count == 1 else [listener])


async def _announce(service: Service, offer: Offer, listener: socket.socket) -> None:
    pool, (host, port, *_) = service.pool, listener.getsockname()
    url = f"{'https' if pool.settings.ssl_certfile else 'http'}://{host_and_port(host, port)}"
    if offer is GENERATOR and not service.prompter:
        log.warning("This model has no chat template, so it can only complete text: to chat, give --chat-template")
    if not pool.was_ready.is_set():
        log.info("Listening on %s, and waiting for a worker", url)
    await pool.was_ready.wait()
    info = pool.info
    sizes = f"context {info.limits.context:,} tokens, KV cache {info.limits.pool_tokens:,} tokens"
    if service.recipe and service.limits:
        sizes = f"inputs of up to {service.limits.context:,} tokens"
    log.info("Ready at %s: %s on %s, %s, %s", url, service.name, info.device, info.dtype, sizes)
    key = ' -H "Authorization: Bearer $PAGED_API_KEY"' if pool.settings.api_key else ""
    path, body = offer.example
    log.info("Try: curl %s%s%s -d '%s'", url, path, key, body)
