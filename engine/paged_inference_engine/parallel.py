"""The processes that share one model. The leader schedules and samples; the followers repeat its device work.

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
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from .api import SetupError

log = logging.getLogger("paged.engine")


@dataclass(frozen=True, slots=True)
class Group:
    """This process's place among the ranks."""

    device: torch.device
    rank: int = 0
    size: int = 1
    backend: str | None = None  # None: alone

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def capturable(self) -> bool:
        return self.device.type == "cuda" and self.backend != "gloo"

    def join(self, meeting: Path) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        else:
            torch.set_num_threads(max(1, torch.get_num_threads() // self.size))
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo" if sys.platform == "linux" else "lo0"
        dist.init_process_group(self.backend, store=dist.FileStore(str(meeting)), rank=self.rank, world_size=self.size)

    def share(self, count: int, first: int = 0) -> slice:
        """This rank's part of `count` items that start at `first`."""
        each = count // self.size
        return slice(first + self.rank * each, first + (self.rank + 1) * each)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.backend:
            tensor = tensor.contiguous()  # gloo sums a strided one wrongly, and says nothing
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        if self.backend:
            dist.broadcast(tensor, 0)
        return tensor

    def least(self, value: int) -> int:
        tensor = torch.tensor(value, device=self.device)
        if self.backend:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)


def place_ranks(device_type: str, size: int) -> list[Group]:
    if size == 1:
        return [Group(torch.device(device_type))]
    if device_type == "cuda":
        return [Group(torch.device("cuda", rank), rank, size, "nccl") for rank in range(size)]
    return [Group(torch.device("cpu"), rank, size, "gloo") for rank in range(size)]


class Followers:
    """The leader's handle on the other ranks. Each runs `follower.py`, and ends when its input does."""

    def __init__(self, groups: list[Group], setup: tuple[object, ...]) -> None:
        if dist.is_initialized():
            raise SetupError("this process already leads tensor-parallel ranks: close the other engine first")
        self._closing, self._threads = False, torch.get_num_threads()
        self._folder = tempfile.TemporaryDirectory(prefix="paged-ranks-")
        meeting = Path(self._folder.name, "meeting")
        command = [sys.executable, "-P", "-m", f"{__package__}.follower", str(meeting)]
        # In sessions of their own, so that Ctrl-C reaches only the leader.
        self._processes = [subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) for _ in groups[1:]]
        for group, process in zip(groups[1:], self._processes, strict=True):
            threading.Thread(target=self._watch, args=(group.rank, process), daemon=True).start()
            _send(process, (group, *setup))
        groups[0].join(meeting)

    def send(self, message: object) -> None:
        for process in self._processes:
            _send(process, message)

    def close(self) -> None:
        self._closing = True
        for process in self._processes:
            process.kill()
            process.communicate()
        dist.destroy_process_group()
        torch.set_num_threads(self._threads)
        self._folder.cleanup()

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if not self._closing:
            log.critical("Tensor-parallel rank %d ended with status %d, so this process ends too", rank, status)
            self._folder.cleanup()
            os._exit(1)


def _send(process: subprocess.Popen[bytes], message: object) -> None:
    assert process.stdin
    pickle.dump(message, process.stdin)  # a private pipe to our own child
    process.stdin.flush()
