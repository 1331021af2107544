"""Holds the collectives of tensor parallelism, in which several processes, the *ranks*, share one model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from .meeting import PATIENCE, Meeting
from .settled import Settled

_is_alone = ContextVar("is_alone", default=False)


@contextmanager
def working_alone() -> Iterator[None]:
    """Makes collectives leave out the other ranks. Ranks time their kernels in turn, so they cannot meet meanwhile."""
    before = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(before)


@dataclass(frozen=True, slots=True)
class Group:
    """Holds this process's place among the ranks."""

    device: torch.device
    rank: int = 0
    size: int = 1
    backend: str | None = None  # A process that works alone has none.

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def capturable(self) -> bool:
        """Tells whether a CUDA graph can hold this group's collectives."""
        return self.device.type == "cuda" and self.backend != "gloo"

    def join(self, meeting: Meeting, nodes: int) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        else:
            ranks_on_this_machine = self.size // nodes
            torch.set_num_threads(max(1, torch.get_num_threads() // ranks_on_this_machine))
        dist.init_process_group(
            self.backend,
            store=meeting.enter(),
            rank=self.rank,
            world_size=self.size,
            timeout=PATIENCE,
            device_id=self.device if self.backend == "nccl" else None,  # NCCL then connects at once, on this GPU.
        )

    def leave(self) -> None:
        """Aborts the group. Destroying it is a collective call in NCCL, which may hang once another rank has ended."""
        dist.distributed_c10d._abort_process_group()

    def connect(self) -> None:
        """Makes NCCL take its buffers before memory is measured. It does so in the first collective of each size."""
        if self.backend:
            for values in 1, 2**22:
                self.gather(self.broadcast(self.sum(torch.zeros(values, device=self.device))))

    def share(self, count: int, first: int = 0, *, shares: int | None = None) -> slice:
        """Returns this rank's part of `count` items that start at `first`.

        With fewer `shares` than ranks, neighbouring ranks get the same part.
        """
        shares = shares or self.size
        each = count // shares
        start = first + self.rank * shares // self.size * each
        return slice(start, start + each)

    def sum(self, tensor: Tensor) -> Tensor:
        """Returns the sum over all ranks. This is the model's one all-reduce."""
        if self.backend and not _is_alone.get():
            tensor = tensor.contiguous()  # Gloo sums a strided one wrongly, and says nothing.
            dist.all_reduce(tensor)
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """Returns all ranks' tensors, stacked in their order."""
        if not self.backend or _is_alone.get():
            return tensor.expand(self.size, *tensor.shape)
        stacked = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather_into_tensor(stacked.flatten(0, 1), tensor.contiguous())
        return stacked

    def broadcast(self, tensor: Tensor) -> Tensor:
        if self.backend and not _is_alone.get():
            dist.broadcast(tensor, 0)
        return tensor

    def least(self, value: int) -> int:
        tensor = torch.tensor(value, device=self.device)
        if self.backend:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)


def place_ranks(config: Settled, node_rank: int = 0) -> list[Group]:
    """Returns the ranks of one machine. They are neighbours, and each machine numbers its GPUs from 0."""
    size = config.tensor_parallel_size
    if size == 1:
        return [Group(torch.device(config.device))]
    first = node_rank * config.ranks_per_node
    ranks = range(first, first + config.ranks_per_node)
    if config.device == "cuda":
        return [Group(torch.device("cuda", rank - first), rank, size, "nccl") for rank in ranks]
    return [Group(torch.device("cpu"), rank, size, "gloo") for rank in ranks]
