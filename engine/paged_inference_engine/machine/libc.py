"""Has Linux's calls for mappings. Python's `mmap` cannot map at a given address, and holds the GIL while it advises."""

import ctypes
import mmap
import os
from ctypes import c_int, c_long, c_size_t, c_ssize_t, c_void_p

PROT_NONE = 0
MAP_FIXED = 0x10
NO_MEMORY = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS  # With PROT_NONE, this only reserves addresses.

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
libc.mmap.restype = c_ssize_t
libc.munmap.argtypes = [c_void_p, c_size_t]
libc.mprotect.argtypes = [c_void_p, c_size_t, c_int]
libc.madvise.argtypes = [c_void_p, c_size_t, c_int]


def checked(result: int) -> int:
    """Returns a call's result, or raises its `OSError`."""
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
