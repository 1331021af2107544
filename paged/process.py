"""Starts and ends each of the server's processes in the same way."""

import logging
import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from paged_common.link.endpoints import host_and_port
from paged_common.settings.logs import flush_logs
from paged_inference_engine.api import SetupError

log = logging.getLogger("paged")

WANTED_DESCRIPTORS = 2**16  # each stream takes one, and the usual soft limit is 1,024 or less


def prepare() -> None:
    """Raises the limit on descriptors, and lets a signal end the process, which so far has nothing to hand over."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: exit_now(0))
    _raise_descriptor_limit()


def catch_signals(*numbers: int) -> list[int]:
    """Returns a list to which each of these signals is added when it comes."""
    caught: list[int] = []
    for number in numbers:
        signal.signal(number, lambda number, _: caught.append(number))
    return caught


def open_port(host: str, port: int) -> socket.socket:
    """Opens the listening socket. Call it before anything slow, so that a busy port is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SetupError(
            f"cannot listen on {host_and_port(host, port)} ({cause}): choose another --port or --host"
        ) from error


def run_and_exit(run: Callable[[], None], on_setup_error: Callable[[str], object] | None = None) -> NoReturn:
    """Runs, then exits without Python's clean-up, which is slow with torch and can hang after a CUDA fault."""
    try:
        run()
        exit_now(0)
    except SetupError as error:
        report = on_setup_error or log.error
        report(str(error))
    except Exception:
        log.exception("Exiting after a fault")
    exit_now(1)


def exit_now(status: int) -> NoReturn:
    flush_logs()
    os._exit(status)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, WANTED_DESCRIPTORS)
    with suppress(ValueError):  # macOS may allow less than its hard limit says
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
