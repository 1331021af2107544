"""Starts the processes that share one model. The leader schedules and samples, and followers repeat its device work.

Steps reach the followers through pipes, and tensors through torch.distributed, which meets in a private folder and
listens on loopback. If any process dies, all do: the others could only hang in their next collective.
"""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from ..api import SetupError
from ..machine.group import Group
from ..machine.spinning import brief_spinning
from ..model.loader import Setup
from .rank import Step

log = logging.getLogger("paged.engine")

SHARED_MEMORY = "/dev/shm"  # It is out of reach of a full disk, and of whatever cleans the temp folder. macOS lacks it.


class Followers:
    """This is the leader's handle on the other ranks. Each runs `follower.py`, and ends when its input does."""

    def __init__(self, groups: list[Group], setup: Setup) -> None:
        if dist.is_initialized():
            raise SetupError("this process already leads tensor-parallel ranks: close the other engine first")
        self._group = groups[0]
        self._closing = False
        self._threads = torch.get_num_threads()
        parent = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else None
        self._folder = tempfile.TemporaryDirectory(prefix="paged-ranks-", dir=parent, ignore_cleanup_errors=True)
        meeting = Path(self._folder.name, "meeting")
        command = [sys.executable, "-P", "-m", f"{__package__}.follower", str(meeting)]
        with brief_spinning():  # They get sessions of their own, so that Ctrl-C reaches only the leader.
            self._processes = [
                subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) for _ in groups[1:]
            ]
        for group, process in zip(groups[1:], self._processes, strict=True):
            threading.Thread(target=self._watch, args=(group.rank, process), daemon=True).start()
            _send(process, (group, setup))
        self._group.join(meeting)

    def send(self, step: Step) -> None:
        if step.image_tiles:  # The followers get features by a broadcast, and have no use for pixels.
            step = replace(step, image_tiles=[])
        for process in self._processes:
            _send(process, step)

    def close(self) -> None:
        self._closing = True
        for process in self._processes:
            process.kill()
            process.communicate()
        self._group.leave()
        torch.set_num_threads(self._threads)
        self._folder.cleanup()

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if not self._closing:
            log.critical("Tensor-parallel rank %d ended with status %d, so this process ends too", rank, status)
            self._folder.cleanup()
            logging.shutdown()  # A thread may still have to write that line.
            os._exit(1)


def _send(process: subprocess.Popen[bytes], message: object) -> None:
    assert process.stdin
    pickle.dump(message, process.stdin)  # This is a private pipe to our own child.
    process.stdin.flush()
