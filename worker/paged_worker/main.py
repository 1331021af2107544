"""A worker's life: listen, load, warm up, serve, drain."""

import gc
import logging
import os
import secrets
import signal
from collections.abc import Callable
from pathlib import Path

import paged_inference_engine
from paged_common.link.endpoints import Endpoint
from paged_common.link.messages import Welcome
from paged_common.settings import WorkerSettings
from paged_common.sources import identity

from .adapters import AdapterLibrary
from .listener import listen
from .loading import ModelLoader
from .port import Port
from .preparing import Preparer
from .server import Server
from .watchdog import Watchdog

log = logging.getLogger("paged.worker")


def run_worker(settings: WorkerSettings, on_ready: Callable[[], object], listener_fd: int | None = None) -> None:
    """Serves until SIGTERM or SIGINT, and returns for the process to exit.

    `listener_fd` is a socket that a supervisor has already opened at `settings.bind`.
    """
    # This comes first, so that a busy port is reported before the long load.
    socket = listen(Endpoint.parse(settings.bind), settings.link_secret, listener_fd)
    config = settings.engine_config
    loader = ModelLoader(settings.model, variant=settings.variant, adapters=settings.adapters, config=config)
    log.info("Starting a worker for %s", loader.name)

    _import_engine()
    loader.fetch_weights()
    with identity.Fingerprinter(loader.folder, loader.adapter_folders, load_format=config.load_format) as fingerprinter:
        engine = loader.load()
        welcome = Welcome(
            boot=secrets.token_hex(8),
            pid=os.getpid(),
            model=loader.name,
            info=engine.info,
            stats=engine.stats(),
            traits=_traits(loader.folder, settings),
            weights=fingerprinter.model(engine.info),
            adapters=fingerprinter.adapters(),
        )
    gc.freeze()  # A full collection over the model's objects would stall a step.

    port = Port(socket, welcome, same_user_only=not settings.link_secret)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: port.drain(settings.shutdown_timeout))
    log.info("Worker is warm on %s, listening on %s", engine.info.device, settings.bind)
    on_ready()

    adapters = AdapterLibrary(engine.read_adapter, loader.name)
    server = Server(engine, port, Preparer(loader.folder, engine.info, adapters), adapters)
    server.run(Watchdog(settings.step_timeout))
    port.see_off()
    log.info("Worker has drained")
    engine.close()


def _import_engine() -> None:
    """Imports torch with the collector off, since that makes a million objects and next to no garbage."""
    gc.disable()
    paged_inference_engine.Engine  # noqa: B018
    gc.freeze()
    gc.enable()


def _traits(folder: Path, settings: WorkerSettings) -> dict[str, str]:
    """Returns what a frontend's copy of the model must have in common with this one."""
    traits = identity.traits(folder) | identity.conventions(folder)
    if settings.variant.generation_config:  # The folder has the operator's file, which says nothing of the version.
        del traits[identity.SAMPLING_DEFAULTS]
    return traits
