"""Runs frontends and workers as child processes, and restarts any that end. It never loads torch.

Children find each other through ports that the supervisor holds, so a restart needs nothing from the temp folder.
"""

import secrets
import signal
import socket
import time
from itertools import islice
from typing import Any

from paged_common.link.endpoints import Endpoint
from paged_common.settings import FrontendSettings, ServerSettings, ServeSettings, WorkerSettings
from paged_common.settings.roles import DEFAULT_LORA_RANK
from paged_frontend.tenants.file import TenantsFile
from paged_inference_engine.api import SetupError
from paged_worker.listener import open_listener
from paged_worker.signals import DRAIN_SIGNAL

from . import process
from .counters import SharedCounters
from .defaults import has_standby, host_kv_bytes
from .devices import share_devices
from .segments import make_segments
from .supervised import Child
from .watching import FreezeWatch

POLL_SECONDS = 0.05
EXIT_SECONDS = 3  # A child gets this long to leave once its requests have ended.


def supervise(settings: ServeSettings | FrontendSettings, listener: socket.socket) -> None:
    """Runs until SIGTERM or SIGINT. Frontends stop first, so that open requests finish. A second signal ends all."""
    signals = _catch_signals()
    workers: list[Child] = []
    given = settings.model_dump(exclude_unset=True)
    if isinstance(settings, ServeSettings):
        workers, given = plan_workers(settings)
    counters = SharedCounters() if settings.api_server_count > 1 else None
    frontends = _plan_frontends(settings, listener, given, counters)

    def stop(children: list[Child], seconds: float, still_needed: list[Child]) -> None:
        deadline = time.monotonic() + seconds
        for child in children:
            child.signal(signal.SIGTERM)
        while any(child.running for child in children) and time.monotonic() < deadline and len(signals) == 1:
            _tend(still_needed)

    try:
        while not signals:
            _tend(workers + frontends)
            _check_any_can_start(workers)
        listener.close()
        stop(frontends, settings.shutdown_timeout + EXIT_SECONDS, still_needed=workers)
        stop(workers, EXIT_SECONDS, still_needed=[])  # With no frontend left, they have nothing to finish.
    finally:
        for child in frontends + workers:
            child.kill()
        if counters:
            counters.close()


def supervise_worker(settings: WorkerSettings, *, segment_bytes: int, with_standby: bool) -> None:
    worker = Child(
        role="keeper" if with_standby else "worker",
        index=0,
        listener=open_listener(Endpoint.parse(settings.bind)),
        orders=_orders(settings, settings.model_dump(exclude_unset=True)),
        freeze_watch=FreezeWatch(settings.step_timeout),
        segments=make_segments([segment_bytes]),
    )
    _supervise_alone(worker, settings)


def supervise_headless(settings: ServeSettings | WorkerSettings) -> None:
    """Runs this machine's ranks of a model that node 0 serves."""
    given = settings.model_dump(exclude_unset=True)
    if isinstance(settings, ServeSettings):  # The same line must mean the same here as on node 0.
        given |= _for_admins(settings)
    node = Child(
        role="node",
        index=settings.node_rank,
        listener=None,
        orders=_orders(settings, given),
        freeze_watch=FreezeWatch(settings.step_timeout),
    )
    _supervise_alone(node, settings)


def _supervise_alone(worker: Child, settings: ServerSettings) -> None:
    """Runs one child until SIGTERM or SIGINT, and then lets it drain. A second signal ends it at once."""
    signals = _catch_signals()
    try:
        while not signals:
            _tend([worker])
        deadline = time.monotonic() + settings.shutdown_timeout + EXIT_SECONDS
        worker.signal(DRAIN_SIGNAL)
        while worker.running and time.monotonic() < deadline and len(signals) == 1:
            time.sleep(POLL_SECONDS)
    finally:
        worker.kill()


def plan_workers(settings: ServeSettings, all_must_start: bool = False) -> tuple[list[Child], dict[str, Any]]:
    """Returns the workers, which have not been started, and the settings of a frontend that reaches them.

    A worker that cannot start ends the server if it has one model. With several, it is tried again while the others
    serve, unless `all_must_start`.
    """
    models = settings.each_model()
    secret = settings.link_secret if settings.nnodes > 1 else secrets.token_hex()  # Other nodes must know it.
    workers = []
    endpoints = []
    as_started = [model.model_copy(update=_for_admins(model)) for model in models]
    segment_sizes = iter(host_kv_bytes([model for model in as_started for _ in range(model.data_parallel_size)]))
    for model, shares in zip(models, share_devices(settings), strict=True):
        given = model.model_dump(exclude_unset=True)  # The engine tells a default from the same value given.
        # A service manager may signal all of our processes at once, and then both sides have the same time.
        given |= {"link_secret": secret, "shutdown_timeout": settings.shutdown_timeout}
        given |= _for_admins(model)
        segments = make_segments(list(islice(segment_sizes, len(shares))))
        own_endpoints = []
        for index, share in enumerate(shares):
            listener = socket.create_server(("127.0.0.1", 0))
            listener.setblocking(False)  # ZeroMQ expects this of a socket that it takes over.
            endpoint = str(Endpoint(*listener.getsockname()))
            worker = Child(
                role="keeper" if has_standby(model, shares_card=share.shares_card) else "worker",
                index=index,
                model=model.model_names[0] if len(models) > 1 else None,
                must_start=all_must_start or len(models) == 1,
                listener=listener,
                orders=_orders(settings, given | share.settings | {"bind": endpoint}),
                variables=share.variables,
                freeze_watch=FreezeWatch(model.step_timeout),
                segments=segments[index:] + segments[:index],
            )
            workers.append(worker)
            own_endpoints.append(endpoint)
        endpoints.append(",".join(own_endpoints))
    return workers, settings.for_frontend(endpoints) | {"link_secret": secret}


def _for_admins(settings: ServeSettings) -> dict[str, Any]:
    """Returns the settings for what only an admin can order. The room for adapters takes memory from the KV cache."""
    has_admin = settings.admin_key or (
        settings.tenants and any(tenant.admin for tenant in TenantsFile(settings.tenants).tenants)
    )
    if has_admin:
        can_sleep = settings.enable_sleep_mode is not False
        return {"max_lora_rank": settings.max_lora_rank or DEFAULT_LORA_RANK, "enable_sleep_mode": can_sleep}
    # A file of tenants may yet gain an admin.
    return {"max_lora_rank": settings.engine_config.max_lora_rank if settings.tenants else None}


def _plan_frontends(
    settings: ServeSettings | FrontendSettings,
    listener: socket.socket,
    given: dict[str, Any],
    counters: SharedCounters | None,
) -> list[Child]:
    frontends = []
    for index in range(settings.api_server_count):
        own = _with_seed_of(index, given)
        own["models"] = [_with_seed_of(index, entry) for entry in given.get("models", [])]
        orders = _orders(settings, own)
        frontends.append(Child(role="frontend", index=index, listener=listener, orders=orders, counters=counters))
    return frontends


def _with_seed_of(index: int, given: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy with a seed for one frontend process. With the same seed, all would draw alike."""
    if given.get("seed") is None:
        return dict(given)
    return given | {"seed": int(given["seed"]) + index}


def _orders(settings: ServerSettings, given: dict[str, Any]) -> dict[str, Any]:
    return {"log_format": settings.log_format, "settings": given}


def _check_any_can_start(workers: list[Child]) -> None:
    if workers and all(worker.failure_to_start for worker in workers):
        raise SetupError(workers[0].failure_to_start)


def _catch_signals() -> list[int]:
    """Returns a list to which each signal that asks us to stop is added."""
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it must stay ignored.
        numbers.append(signal.SIGHUP)
    return process.catch_signals(*numbers)


def _tend(children: list[Child]) -> None:
    for child in children:
        child.tend()
    time.sleep(POLL_SECONDS)
