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

from paged_common.settings import FrontendSettings, WorkerSettings
from paged_common.settings.logs import setup_logging

from . import process

READY = "\0"


def main(role: str, listener_fd: str, index: str) -> None:
    process.prepare()
    channel = socket.socket(fileno=0)
    first_line = channel.makefile("rb").readline()
    if not first_line:  # The supervisor has died already.
        os._exit(1)
    orders = json.loads(first_line)
    settings = orders["settings"] | {"_env_file": None}  # A restarted child must not see a later edit of .env.
    setup_logging(orders["log_format"])

    def tell(line: str) -> None:
        channel.sendall(line.encode(errors="backslashreplace"))

    def follow_supervisor() -> None:
        with suppress(OSError):
            channel.recv(1)
        if folder := orders.get("counters_folder"):
            shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    def run() -> None:
        if role == "worker":
            from paged_worker.main import run_worker

            run_worker(WorkerSettings(**settings), lambda: tell(READY), listener_fd=int(listener_fd))
        else:
            from paged_frontend.main import run_frontend

            listener = socket.socket(fileno=int(listener_fd))
            run_frontend(FrontendSettings(**settings), listener, lambda: tell(READY), announce=index == "0")

    threading.Thread(target=follow_supervisor, daemon=True).start()
    process.run_and_exit(run, tell)


if __name__ == "__main__":
    main(*sys.argv[1:])
