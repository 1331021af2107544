"""Finds the processes and the memory of a server that has a standby or host memory."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

needs_linux = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


def with_standbys(server, count=1):
    """Waits until so many workers are ready and have a standby, all of them alive. Returns their summaries."""

    def all_there():
        workers = [each for each in server.ready_workers() if each["standby_pid"]]
        pids = [each[key] for each in workers for key in ("pid", "standby_pid")]
        return len(workers) == count and all(map(is_alive, pids)) and workers

    return server.wait_for(all_there)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def segments_of(supervisor):
    descriptors = Path(f"/proc/{supervisor.process.pid}/fd").iterdir()
    return [path for path in descriptors if path.exists() and "paged-kv" in str(path.readlink())]
