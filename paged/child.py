"""A process that the supervisor starts: `python -m paged.child ROLE LISTENER_FD INDEX`.

Its stdin is a socket to the supervisor. Settings come down it, which keeps secrets off the command line. What goes up
is `READY`, or why it could not start. The end of that input means that the supervisor is dead.
"""

import json
import os
import shutil
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

from paged_common.settings import FrontendSettings, WorkerSettings
from paged_common.settings.logs import setup_logging

from . import process
from .segments import paths_of

READY = "\0"


class Supervisor:
    """Stands for the process at the other end of the channel."""

    def __init__(self, channel: socket.socket, orders: dict[str, Any]) -> None:
        self._channel = channel
        self._orders = orders

    def follow(self) -> None:
        """Sets up logging as it was ordered, and ends this process's group when the supervisor is dead."""
        setup_logging(self._orders["log_format"])
        threading.Thread(target=self._end_with_it, daemon=True).start()

    def say_ready(self) -> None:
        self._channel.sendall(READY.encode())

    def complain(self, reason: str) -> None:
        self._channel.sendall(reason.encode(errors="backslashreplace"))

    def _end_with_it(self) -> None:
        with suppress(OSError):
            self._channel.recv(1)
        if folder := self._orders.get("counters_folder"):
            shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def main(role: str, listener_fd: str, index: str) -> None:
    process.prepare()
    channel = socket.socket(fileno=0)
    first_line = channel.makefile("rb").readline()
    if not first_line:  # The supervisor has died already.
        os._exit(1)
    orders = json.loads(first_line)
    settings = orders["settings"] | {"_env_file": None}  # A restarted child must not see a later edit of .env.
    supervisor = Supervisor(channel, orders)
    supervisor.follow()

    def run() -> None:
        if role == "keeper":
            from .keeper import Keeper

            segments = orders["segments"]
            Keeper(WorkerSettings(**settings), supervisor, listener_fd=int(listener_fd), segments=segments).run()
        elif role == "worker":
            from paged_worker.main import run_worker

            paths = paths_of(orders["segments"])
            run_worker(WorkerSettings(**settings), supervisor.say_ready, listener_fd=int(listener_fd), segments=paths)
        elif role == "node":
            from paged_worker.nodes.headless import run_headless

            run_headless(WorkerSettings(**settings), supervisor.say_ready)
        else:
            from paged_frontend.main import run_frontend

            listener = socket.socket(fileno=int(listener_fd))
            run_frontend(FrontendSettings(**settings), listener, supervisor.say_ready, announce=index == "0")

    process.run_and_exit(run, supervisor.complain)


if __name__ == "__main__":
    main(*sys.argv[1:])
