"""Starts the processes that share one model. The leader schedules and samples, and followers repeat its device work.

Steps reach the followers through pipes, and tensors through torch.distributed. On another machine, `nodes.py` feeds the
same pipes with the same bytes. If any process dies, all do: the others could only hang in their next collective.
"""

import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from ..api import OtherNodes, SetupError
from ..machine.group import Group
from ..machine.meeting import FileMeeting, Meeting, NetworkMeeting, host_store
from ..machine.spinning import brief_spinning
from ..model.loader import Setup
from .node_traits import traits_of
from .rank import Step
from .step_stream import encode_step

log = logging.getLogger("paged.engine")

SHARED_MEMORY = "/dev/shm"  # It is out of reach of a full disk, and of whatever cleans the temp folder. macOS lacks it.


class Followers:
    """This is the leader's handle on all other ranks. `groups` has those of this machine, with the leader first."""

    def __init__(self, groups: list[Group], setup: Setup, nodes: OtherNodes | None = None) -> None:
        if dist.is_initialized():
            raise SetupError("this process already leads tensor-parallel ranks: close the other engine first")
        self._group = groups[0]
        self._nodes = nodes
        self._threads = torch.get_num_threads()
        meeting: Meeting
        if nodes:
            self._store = host_store(nodes.address)  # It serves for as long as it is held.
            meeting = NetworkMeeting(nodes.address, self._store.port)
            nodes.gather(traits_of(setup), meeting.port)
        else:
            parent = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else None
            self._folder = tempfile.TemporaryDirectory(prefix="paged-ranks-", dir=parent, ignore_cleanup_errors=True)
            meeting = FileMeeting(Path(self._folder.name, "meeting"))
        self._processes = FollowerProcesses(groups[1:], setup, meeting)
        self._group.join(meeting, setup.config.nnodes)

    def send(self, step: Step) -> None:
        data = encode_step(step)
        if self._nodes:  # They go first, since their bytes have further to go.
            self._nodes.send(data)
        self._processes.write(data)

    def close(self) -> None:
        self._processes.kill()
        self._group.leave()
        torch.set_num_threads(self._threads)
        if not self._nodes:
            self._folder.cleanup()


class FollowerProcesses:
    """These are the followers on this machine. Each runs `follower.py`, and ends when its input does."""

    def __init__(self, groups: list[Group], setup: Setup, meeting: Meeting) -> None:
        self._meeting = meeting
        self._closing = False
        command = [sys.executable, "-P", "-m", f"{__package__}.follower"]
        if isinstance(meeting, FileMeeting):  # They remove its folder if the leader dies.
            command.append(str(meeting.path))
        with brief_spinning():  # They get sessions of their own, so that Ctrl-C reaches only the leader.
            self._processes = [subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) for _ in groups]
        for group, process in zip(groups, self._processes, strict=True):
            threading.Thread(target=self._watch, args=(group.rank, process), daemon=True).start()
            # This process made these itself, and the pipe to its child is private. Nothing else is ever pickled.
            _write(process, pickle.dumps((group, setup, meeting)))

    def write(self, data: bytes) -> None:
        for process in self._processes:
            _write(process, data)

    def kill(self) -> None:
        self._closing = True
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.communicate()

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if not self._closing:
            log.critical("Tensor-parallel rank %d ended with status %d, so this process ends too", rank, status)
            if isinstance(self._meeting, FileMeeting):
                shutil.rmtree(self._meeting.path.parent, ignore_errors=True)
            logging.shutdown()  # A thread may still have to write that line.
            os._exit(1)


def _write(process: subprocess.Popen[bytes], data: bytes) -> None:
    assert process.stdin
    process.stdin.write(data)
    process.stdin.flush()
