"""A *region* is a range of addresses on a device. The memory behind it can come and go, and its tensors stay valid."""

import os
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .driver import Driver, Handle, driver_for

SCRATCH_BYTES = 2**26  # CUDA maps only whole pieces of memory, so a region that takes scratch has a multiple of this.


@dataclass(slots=True)
class _Backing:
    """Holds what is mapped at a region's addresses. It outlasts the region, so that it can be unmapped afterwards."""

    handle: Handle | None = None
    descriptor: int | None = None  # Memory that was imported is passed on by this, since only its maker can export it.
    mappings: list[tuple[int, int]] = field(default_factory=list)  # Each has its address and its size.

    def drop(self, driver: Driver) -> None:
        driver.synchronize()  # A kernel that is still queued would fault.
        while self.mappings:
            driver.unmap(*self.mappings.pop())
        if self.handle is not None:
            driver.release(self.handle)
            self.handle = None
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None


class Region:
    """Starts with no memory. Its addresses and its memory are given up once it and all its tensors are gone."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._driver = driver_for(device)
        self.size = round_up(max(size, 1), self._driver.granularity)
        self._address = self._driver.reserve(self.size)
        self._backing = _Backing()
        at_end = weakref.finalize(self, _give_up, self._driver, self._backing, self._address, self.size)
        at_end.atexit = False  # CUDA may have shut down by then.

    @property
    def is_mapped(self) -> bool:
        return bool(self._backing.mappings)

    def allocate(self) -> None:
        """Maps new, writable memory, whose contents are undefined. Raises `torch.OutOfMemoryError` if there is none."""
        self._map(self._driver.create(self.size), self.size, writable=True)

    def allocate_scratch(self) -> None:
        """Maps one small piece of memory over and over. Every address can be written, but few keep what was written."""
        assert self.size % SCRATCH_BYTES == 0
        self._map(self._driver.create(SCRATCH_BYTES), SCRATCH_BYTES, writable=True)

    def attach(self, descriptor: int, *, writable: bool) -> None:
        """Maps the memory that a region of the same size has exported. The descriptor stays the caller's."""
        self._map(self._driver.from_descriptor(descriptor), self.size, writable=writable)
        self._backing.descriptor = os.dup(descriptor)

    def export(self) -> int:
        """Returns a new descriptor, which keeps the memory alive until it is closed, even in a process without CUDA."""
        if self._backing.descriptor is not None:
            return os.dup(self._backing.descriptor)
        assert self._backing.handle is not None
        descriptor = self._driver.to_descriptor(self._backing.handle)
        os.set_inheritable(descriptor, False)
        return descriptor

    def protect(self, *, writable: bool) -> None:
        """Allows or forbids writing, in this process. A forbidden write is a fault that ends the process."""
        self._driver.synchronize()
        self._driver.allow(self._address, self.size, writable=writable)

    def unmap(self) -> None:
        """Lets go of the memory, and keeps the addresses. The device has it back unless another process holds it."""
        self._backing.drop(self._driver)

    def as_tensor(self) -> Tensor:
        """Returns all the bytes, as uint8. Call it while the region is mapped."""
        assert self.is_mapped
        return self._driver.as_tensor(self._address, self.size, owner=self)

    def _map(self, handle: Handle, piece: int, *, writable: bool) -> None:
        assert not self.is_mapped
        self._backing.handle = handle
        try:
            for address in range(self._address, self._address + self.size, piece):
                self._driver.map(address, piece, handle)
                self._backing.mappings.append((address, piece))
            self._driver.allow(self._address, self.size, writable=writable)
        except BaseException:
            self.unmap()
            raise


def _give_up(driver: Driver, backing: _Backing, address: int, size: int) -> None:
    backing.drop(driver)
    driver.free(address, size)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
