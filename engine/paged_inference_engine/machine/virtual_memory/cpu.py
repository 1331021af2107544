"""Does with Linux's own calls what CUDA's do on a card. Python's `mmap` cannot map at a given address."""

import ctypes
import mmap
import os
import sys
from ctypes import c_int, c_long, c_size_t, c_ssize_t, c_void_p

import torch
from torch import Tensor

from .driver import Handle

PROT_NONE = 0
MAP_FIXED = 0x10
NO_MEMORY = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
_libc.mmap.restype = c_ssize_t
_libc.munmap.argtypes = [c_void_p, c_size_t]
_libc.mprotect.argtypes = [c_void_p, c_size_t, c_int]


class CpuDriver:
    """A handle is the descriptor of a file that has no name."""

    granularity = mmap.PAGESIZE

    def reserve(self, size: int) -> int:
        return _checked(_libc.mmap(None, size, PROT_NONE, NO_MEMORY, -1, 0))

    def free(self, address: int, size: int) -> None:
        _checked(_libc.munmap(address, size))

    def create(self, size: int) -> Handle:
        assert sys.platform == "linux"
        handle = os.memfd_create("paged-region")
        os.fchmod(handle, 0o600)
        os.ftruncate(handle, size)
        return handle

    def release(self, handle: Handle) -> None:
        os.close(handle)

    def to_descriptor(self, handle: Handle) -> int:
        return os.dup(handle)

    def from_descriptor(self, descriptor: int) -> Handle:
        return os.dup(descriptor)

    def map(self, address: int, size: int, handle: Handle) -> None:
        _checked(_libc.mmap(address, size, PROT_NONE, mmap.MAP_SHARED | MAP_FIXED, handle, 0))

    def unmap(self, address: int, size: int) -> None:
        _checked(_libc.mmap(address, size, PROT_NONE, NO_MEMORY | MAP_FIXED, -1, 0))

    def allow(self, address: int, size: int, *, writable: bool) -> None:
        _checked(_libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ))

    def synchronize(self) -> None:
        pass

    def as_tensor(self, address: int, size: int, owner: object) -> Tensor:
        array = (ctypes.c_uint8 * size).from_address(address)
        vars(array)["owner"] = owner
        return torch.frombuffer(array, dtype=torch.uint8)


def _checked(result: int) -> int:
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
