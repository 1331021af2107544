"""A worker's life: listen, load, warm up, serve, drain."""

import gc
import logging
import os
import secrets
import signal
from collections.abc import Callable

from paged_common.link.endpoints import Endpoint
from paged_common.link.messages import Welcome
from paged_common.settings import WorkerSettings
from paged_common.sources.adapters import check_bases, fetch_adapters
from paged_common.sources.identity import adapter_identity, traits, weights_identity
from paged_common.sources.model_files import fetch_model, model_name

from .grammar import Grammars
from .listener import listen
from .port import Port
from .server import Server
from .watchdog import Watchdog

log = logging.getLogger("paged.worker")


def run_worker(settings: WorkerSettings, on_ready: Callable[[], object]) -> None:
    """Returns after SIGTERM or SIGINT, for the process to exit. A busy port is reported before the long load."""
    socket = listen(Endpoint.parse(settings.bind), settings.link_secret)
    folder = fetch_model(settings.model, weights=False, variant=settings.variant)
    name = model_name(settings.model)
    adapters = fetch_adapters(settings.adapters, weights=False)
    check_bases(settings.adapters, adapters, name)
    log.info("Starting a worker for %s", name)

    gc.disable()  # torch's import makes a million objects and next to no garbage
    from paged_inference_engine import Engine

    gc.freeze()
    gc.enable()
    if settings.load_format != "dummy":
        Engine.check(folder, settings.engine_config, adapters)
        folder = fetch_model(settings.model, weights=True, variant=settings.variant)
    adapters = fetch_adapters(settings.adapters, weights=True)
    engine = Engine.load(folder, settings.engine_config, adapters)
    gc.freeze()  # or a full collection would stall a step

    info = engine.info
    welcome = Welcome(
        boot=secrets.token_hex(8),
        pid=os.getpid(),
        model=name,
        info=info,
        stats=engine.stats(),
        traits=traits(folder),
        weights=weights_identity(folder, settings.engine_config),
        adapters={name: adapter_identity(adapters[name]) for name in info.adapters},
    )
    port = Port(socket, welcome)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(port, "draining", True))
    log.info("Worker is warm on %s, listening on %s", info.device, settings.bind)
    on_ready()

    Server(engine, port, Grammars(folder, info.limits.vocab_size, info.eos_token_ids)).run(
        Watchdog(settings.step_timeout)
    )
    port.see_off()
    log.info("Worker has drained")
    engine.close()
