"""Runs frontends and workers as child processes, and restarts any that end. It never loads torch.

Children find each other through ports that the supervisor holds, so a restart needs nothing from the temp folder.
"""

import secrets
import signal
import socket
import time
from typing import Any

from paged_common.link.endpoints import Endpoint
from paged_common.settings import FrontendSettings, ServeSettings

from .counters import SharedCounters
from .devices import share_devices
from .supervised import Child

POLL_SECONDS = 0.05
EXIT_SECONDS = 3  # A child gets this long to leave once its requests have ended.


def supervise(settings: ServeSettings | FrontendSettings, listener: socket.socket) -> None:
    """Runs until SIGTERM or SIGINT. Frontends stop first, so that open requests finish. A second signal ends all."""
    signals = _catch_signals()
    workers: list[Child] = []
    link: dict[str, Any] = {}
    if isinstance(settings, ServeSettings):
        workers, link = plan_workers(settings)
    counters = SharedCounters() if settings.api_server_count > 1 else None
    frontends = _plan_frontends(settings, listener, link, counters)

    def stop(children: list[Child], seconds: float, still_needed: list[Child]) -> None:
        deadline = time.monotonic() + seconds
        for child in children:
            child.signal(signal.SIGTERM)
        while any(child.running for child in children) and time.monotonic() < deadline and len(signals) == 1:
            _tend(still_needed)

    try:
        while not signals:
            _tend(workers + frontends)
        listener.close()
        stop(frontends, settings.shutdown_timeout + EXIT_SECONDS, still_needed=workers)
        stop(workers, EXIT_SECONDS, still_needed=[])  # With no frontend left, they have nothing to finish.
    finally:
        for child in frontends + workers:
            child.kill()
        if counters:
            counters.close()


def plan_workers(settings: ServeSettings) -> tuple[list[Child], dict[str, Any]]:
    """Returns the workers, which have not been started, and the settings with which a frontend reaches them."""
    shares = share_devices(settings)
    secret = secrets.token_hex()
    workers = []
    endpoints = []
    for index, variables in enumerate(shares):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setblocking(False)  # ZeroMQ expects this of a socket that it takes over.
        endpoint = str(Endpoint(*listener.getsockname()))
        orders = _orders(
            settings,
            bind=endpoint,
            link_secret=secret,
            cpu_kv_share=settings.cpu_kv_share / len(shares),
            # A service manager may signal all of our processes at once, and then both sides have the same time.
            shutdown_timeout=settings.shutdown_timeout,
        )
        worker = Child(
            role="worker",
            index=index,
            listener=listener,
            orders=orders,
            variables=variables,
            frozen_seconds=settings.step_timeout,
        )
        workers.append(worker)
        endpoints.append(endpoint)
    return workers, {"workers": ",".join(endpoints), "link_secret": secret}


def _plan_frontends(
    settings: ServeSettings | FrontendSettings,
    listener: socket.socket,
    link: dict[str, Any],
    counters: SharedCounters | None,
) -> list[Child]:
    frontends = []
    for index in range(settings.api_server_count):
        seed = None if settings.seed is None else settings.seed + index  # With one seed, all would draw alike.
        orders = _orders(settings, seed=seed, **link)
        frontends.append(Child(role="frontend", index=index, listener=listener, orders=orders, counters=counters))
    return frontends


def _orders(settings: ServeSettings | FrontendSettings, **changes: object) -> dict[str, Any]:
    given = settings.model_dump(exclude_unset=True)  # The engine tells a default from the same value given.
    return {"log_format": settings.log_format, "settings": given | changes}


def _catch_signals() -> list[int]:
    """Returns a list to which each signal that asks us to stop is added."""
    caught: list[int] = []
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it must stay ignored.
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda number, _: caught.append(number))
    return caught


def _tend(children: list[Child]) -> None:
    for child in children:
        child.tend()
    time.sleep(POLL_SECONDS)
