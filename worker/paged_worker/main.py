"""A worker's life: listen, load, warm up, serve, drain."""

import gc
import logging
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import zmq
from msgspec import structs

import paged_inference_engine
from paged_common.link.endpoints import Endpoint
from paged_common.link.messages import Condition, Switches, Welcome
from paged_common.settings import WorkerSettings
from paged_common.sources import identity
from paged_inference_engine.api import HostMemory, SetupError

from .adapters import AdapterLibrary
from .keeping import Keeping, NoKeeper
from .listener import listen
from .loading import ModelLoader
from .nodes.first import load_on_nodes
from .port import NO_STANDBY, Port, StandbyNews
from .preparing import Preparer
from .server import Server
from .signals import drain_on_signals
from .upkeep import Upkeep
from .versions import Holding, Version, Versions
from .watchdog import Watchdog
from .weight_files import WeightFiles

if TYPE_CHECKING:
    from paged_inference_engine.engine import Engine

log = logging.getLogger("paged.worker")


class WarmModel(NamedTuple):
    engine: "Engine"
    folder: Path
    welcome: Welcome  # The process that serves it puts in its own boot id and pid, and what `holding` says.
    holding: Holding


def run_worker(
    settings: WorkerSettings,
    on_ready: Callable[[], object],
    listener_fd: int | None = None,
    segments: Sequence[Path] = (),
) -> None:
    """Serves until SIGTERM or SIGINT, and returns for the process to exit.

    `listener_fd` is a socket that a supervisor has already opened at `settings.bind`.
    """
    # This comes first, so that a busy port is reported before the long load.
    socket = listen(Endpoint.parse(settings.bind), settings.link_secret, listener_fd)
    serve_model(load_model(settings), settings, socket, on_ready, segments=segments)


def load_model(settings: WorkerSettings, *, standby: bool | None = False) -> WarmModel:
    """See `Engine.load` for `standby`."""
    config = settings.engine_config
    loader = ModelLoader(
        settings.model, variant=settings.variant, adapters=settings.adapters, config=config, draft=settings.draft
    )
    log.info("Starting a worker for %s", loader.name)

    import_engine()
    loader.fetch_weights()
    files = WeightFiles.at(loader.folder)
    with identity.Fingerprinter(loader.folder, loader.adapter_folders, load_format=config.load_format) as fingerprinter:
        engine = load_on_nodes(settings, loader, fingerprinter) if config.nnodes > 1 else loader.load(standby=standby)
        welcome = Welcome(
            boot="",
            pid=0,
            model=loader.name,
            info=engine.info,
            stats=engine.stats(),
            traits=_traits(loader.folder, settings),
            weights=fingerprinter.model(engine.info),
            adapters=fingerprinter.adapters(),
        )
        first = Version(digest=fingerprinter.weights(), files=files)
    gc.freeze()  # A full collection over the model's objects would stall a step.
    return WarmModel(engine, loader.folder, welcome, Holding(first=first, present=first))


def serve_model(
    model: WarmModel,
    settings: WorkerSettings,
    socket: zmq.Socket,
    on_ready: Callable[[], object],
    *,
    segments: Sequence[Path],
    standby: StandbyNews = NO_STANDBY,
    keeping: Keeping | None = None,
) -> None:
    """`segments` are the host memory for KV: this worker's own first, and then its siblings'."""
    engine = model.engine
    if segments:
        try:
            engine.use_host_memory(_host_memory(segments, model.welcome))
        except SetupError as error:  # It is only a cache.
            log.warning("Serving without KV in host memory: %s", error)
    digest = model.holding.present.digest
    welcome = structs.replace(
        model.welcome,
        boot=secrets.token_hex(8),
        pid=os.getpid(),
        stats=engine.stats(),
        weights=identity.fingerprint(digest, engine.info),
        switches=Switches(weights=model.holding.order),
        condition=Condition(digest=digest),
    )
    port = Port(socket, welcome, same_user_only=not settings.link_secret, standby=standby)
    drain_on_signals(port.drain, settings.shutdown_timeout)
    log.info("Worker is warm on %s, listening on %s", engine.info.device, settings.bind)
    on_ready()

    adapters = AdapterLibrary(engine.read_adapter, welcome.model)
    watchdog = Watchdog(settings.step_timeout)
    upkeep = Upkeep(engine, port, Versions(engine, model.holding, settings.variant), keeping or NoKeeper(), watchdog)
    Server(engine, port, Preparer(model.folder, engine.info, adapters), adapters, upkeep).run(watchdog)
    port.see_off()
    log.info("Worker has drained")
    engine.close()


def prepare_host_memory(model: WarmModel, segments: Sequence[Path]) -> None:
    """Does ahead what `serve_model` would, while another worker still writes to the memory."""
    if segments:
        with suppress(SetupError):  # `serve_model` tries again, and says why it cannot.
            model.engine.prepare_host_memory(_host_memory(segments, model.welcome))


def _host_memory(segments: Sequence[Path], welcome: Welcome) -> HostMemory:
    """A replacement may run a newer release than its supervisor, so that is part of what its pages belong to."""
    weights = repr([welcome.weights, sorted(welcome.adapters.items()), version("paged-serving")])
    return HostMemory(own=segments[0], siblings=tuple(segments[1:]), weights=weights)


def import_engine() -> None:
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
