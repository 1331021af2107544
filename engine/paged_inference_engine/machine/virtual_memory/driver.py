"""Says what a `Region` needs from a device."""

from typing import Protocol

import torch
from torch import Tensor

Handle = int  # This stands for some memory, which lasts as long as any handle, mapping or descriptor of it does.


class DriverError(RuntimeError):
    """The driver has refused a call. Under WSL or on a virtual GPU, it may refuse what it claims to support."""


class Driver(Protocol):
    granularity: int  # Every address and size is a multiple of this.

    def reserve(self, size: int) -> int:
        """Returns the first of so many addresses, which have no memory behind them."""

    def free(self, address: int, size: int) -> None: ...

    def create(self, size: int) -> Handle:
        """Raises `torch.OutOfMemoryError` if the device has too little."""

    def release(self, handle: Handle) -> None: ...

    def to_descriptor(self, handle: Handle) -> int: ...

    def from_descriptor(self, descriptor: int) -> Handle: ...

    def map(self, address: int, size: int, handle: Handle) -> None:
        """Nothing can read or write the mapping until `allow` has been called."""

    def unmap(self, address: int, size: int) -> None: ...

    def allow(self, address: int, size: int, *, writable: bool) -> None: ...

    def synchronize(self) -> None:
        """Waits for all the work that this process has queued on the device."""

    def as_tensor(self, address: int, size: int, owner: object) -> Tensor:
        """Returns these bytes as a tensor, which keeps `owner` alive."""


def driver_for(device: torch.device) -> Driver:
    """Imports CUDA's bindings on demand, because they exist only for Linux and Windows."""
    if device.type == "cuda":
        from .cuda import CudaDriver

        return CudaDriver(device)
    from .cpu import CpuDriver

    return CpuDriver()
