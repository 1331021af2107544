"""How each of the server's processes starts and ends."""

import logging
import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from paged_common.link.endpoints import host_and_port
from paged_inference_engine.api import SetupError

log = logging.getLogger("paged")


def prepare() -> None:
    """Until a process has requests to hand over, it has nothing to tidy, and a signal just ends it."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    with suppress(ValueError):  # each stream is a descriptor, and the usual soft limit is 1,024 or less
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16) if hard > 0 else 2**16), hard))


def open_port(host: str, port: int) -> socket.socket:
    """Done before anything slow, so that a busy port is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SetupError(
            f"cannot listen on {host_and_port(host, port)} ({cause}): choose another --port or --host"
        ) from error


def run_and_exit(run: Callable[[], None], on_setup_error: Callable[[str], object] | None = None) -> NoReturn:
    """Leaves without Python's own clean-up, which is slow with torch and can hang after a CUDA fault."""
    try:
        run()
        os._exit(0)
    except SetupError as error:
        (on_setup_error or log.error)(str(error))
    except Exception:
        log.exception("Exiting after a fault")
    os._exit(1)
