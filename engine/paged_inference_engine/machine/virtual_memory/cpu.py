"""Does with Linux's own calls what CUDA's do on a card."""

import ctypes
import mmap
import os

import torch
from torch import Tensor

from ..libc import MAP_FIXED, NO_MEMORY, PROT_NONE, checked, libc
from ..memfd import make_memfd
from .driver import Handle


class CpuDriver:
    """A handle is the descriptor of a file that has no name."""

    granularity = mmap.PAGESIZE

    def reserve(self, size: int) -> int:
        return checked(libc.mmap(None, size, PROT_NONE, NO_MEMORY, -1, 0))

    def free(self, address: int, size: int) -> None:
        checked(libc.munmap(address, size))

    def create(self, size: int) -> Handle:
        return make_memfd("paged-region", size)

    def release(self, handle: Handle) -> None:
        os.close(handle)

    def to_descriptor(self, handle: Handle) -> int:
        return os.dup(handle)

    def from_descriptor(self, descriptor: int) -> Handle:
        return os.dup(descriptor)

    def map(self, address: int, size: int, handle: Handle) -> None:
        checked(libc.mmap(address, size, PROT_NONE, mmap.MAP_SHARED | MAP_FIXED, handle, 0))

    def unmap(self, address: int, size: int) -> None:
        checked(libc.mmap(address, size, PROT_NONE, NO_MEMORY | MAP_FIXED, -1, 0))

    def allow(self, address: int, size: int, *, writable: bool) -> None:
        checked(libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ))

    def synchronize(self) -> None:
        pass

    def as_tensor(self, address: int, size: int, owner: object) -> Tensor:
        array = (ctypes.c_uint8 * size).from_address(address)
        vars(array)["owner"] = owner
        return torch.frombuffer(array, dtype=torch.uint8)
