"""The folder through which the processes of `--api-server-count` add up their metrics."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

SHARED_MEMORY = "/dev/shm"


class SharedCounters:
    """Keeps the files in shared memory, out of reach of a full disk and of whatever cleans the temp folder.

    macOS has no such place, so there they are in the temp folder.
    """

    def __init__(self) -> None:
        self._folder = ""

    def folder(self) -> str:
        """Returns the folder for a process that is about to start, and makes one if it is missing."""
        with suppress(OSError):
            Path(self._folder).mkdir(mode=0o700)  # Under its old name, the other processes go on reading it.
        if not self._is_ours():
            parent = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else None
            self._folder = tempfile.mkdtemp(prefix="paged-", dir=parent)
        return self._folder

    def forget_gauges_of(self, pid: int) -> None:
        """Drops what a dead process said of its queue, which went with it. Its counters stay in the totals."""
        mark_process_dead(pid, self._folder)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _is_ours(self) -> bool:
        """Says whether the folder is still ours. Once it has been deleted, another user could take its name."""
        with suppress(FileNotFoundError):
            return os.lstat(self._folder).st_uid == os.geteuid()
        return False
