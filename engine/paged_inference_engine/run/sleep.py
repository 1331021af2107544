"""Gives a rank's weights and pages back to its device, and takes them again. Addresses stay, so graphs stay valid."""

import mmap
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..api import SetupError, SleepLevel, SleepTag
from ..machine.host_memory import GIB, free_memory
from ..machine.pinned import Pinned
from ..machine.virtual_memory import Region
from ..model.decoder import Decoder
from ..model.frozen import tensors_in
from ..model.overwrite import Write
from .regions import Regions


class _HostCopy:
    """Holds one region's bytes in host memory. Torch's own pinned memory would be rounded up to a power of two."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.bytes = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        self.bytes.zero_()  # Several threads then fault the pages in, where pinning would do so one by one.
        self._pinned = _pin(self.bytes, device) if device.type == "cuda" else None

    def close(self) -> None:
        if self._pinned:
            self._pinned.close()


def _pin(memory: Tensor, device: torch.device) -> Pinned:
    """Runs on a thread of its own, since CUDA would report a failure at that thread's next kernel launch."""

    def register() -> Pinned:
        torch.cuda.set_device(memory_device)
        return Pinned(memory.numpy())

    memory_device = torch.cuda.current_device() if device.index is None else device.index
    with ThreadPoolExecutor(1, "pinning") as thread:
        return thread.submit(register).result()


class Sleeper:
    def __init__(self, regions: Regions, model: Decoder[Any], device: torch.device) -> None:
        self._regions = regions
        self._model = model
        self._device = device
        self._bytes = {region: region.as_tensor() for region in [*regions.weights, regions.pool]}
        # These outlast a sleep, because pinning them takes far longer than filling them.
        self._copies: dict[Region, _HostCopy] = {}

    def sleep(self, level: SleepLevel) -> None:
        """Raises `SetupError`, and frees nothing, if host memory cannot hold the weights."""
        kept = self._regions.weights if level == 1 else self._regions_of_draft_head()
        for region in self._copies.keys() - set(kept):
            self._copies.pop(region).close()
        awake = [region for region in kept if region.is_mapped]
        self._make_copies_for([region for region in awake if region not in self._copies])
        for region in awake:
            self._copies[region].bytes.copy_(self._bytes[region], non_blocking=True)
        for region in self._bytes:
            region.unmap()

    def free_pool(self) -> None:
        self._regions.pool.unmap()

    def wake(self, tags: Collection[SleepTag]) -> None:
        """Takes back all that the tags name or, if the device has too little memory, nothing."""
        weights = [region for region in self._regions.weights if "weights" in tags and not region.is_mapped]
        pool = [self._regions.pool] if "kv_cache" in tags and not self._regions.pool.is_mapped else []
        try:
            for region in weights + pool:
                region.allocate()
        except BaseException:
            for region in weights + pool:
                region.unmap()
            raise
        for region in weights + pool:
            if region in self._copies:
                self._bytes[region].copy_(self._copies[region].bytes, non_blocking=True)
            else:
                self._bytes[region].zero_()
        for region in weights:
            region.protect(writable=False)

    @contextmanager
    def writing(self) -> Iterator[Write]:
        """Yields the way to change a tensor of the model. While the weights are asleep, that changes their copy."""
        awake = [region for region in self._regions.weights if region.is_mapped]
        for region in awake:
            region.protect(writable=True)
        try:
            yield self._write
        finally:
            for region in awake:
                region.protect(writable=False)

    def _write(self, tensor: Tensor, values: Tensor) -> None:
        region = self._region_of(tensor)
        if region and not region.is_mapped:
            offset = (tensor.data_ptr() - self._bytes[region].data_ptr()) // tensor.itemsize
            tensor = self._copies[region].bytes.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
        tensor.copy_(values)

    def _region_of(self, tensor: Tensor) -> Region | None:
        for region in self._regions.weights:
            if 0 <= tensor.data_ptr() - self._bytes[region].data_ptr() < region.size:
                return region
        return None

    def _regions_of_draft_head(self) -> list[Region]:
        """Even level 2 keeps these, since the checkpoint that is read on waking may lack the head."""
        of_tensors = map(self._region_of, tensors_in(self._model.draft_head))
        return [region for region in dict.fromkeys(of_tensors) if region]

    def _make_copies_for(self, regions: list[Region]) -> None:
        needed = sum(region.size for region in regions)
        if needed and needed > (free := free_memory()):
            problem = f"the weights need {needed / GIB:.1f} GiB of host memory, and {free / GIB:.1f} GiB are free"
            raise SetupError(f"{problem}: sleep at level 2, which keeps no copy")
        for region in regions:
            self._copies[region] = _HostCopy(region.size, self._device)
