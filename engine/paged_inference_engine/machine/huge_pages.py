"""Gives shared memory pages of 2 MiB, which Linux by default gives only to private memory.

The GPU's driver pins those several times faster, and it holds up kernel launches while it does.
"""

import ctypes
import errno
import mmap
import weakref

from .libc import MAP_FIXED, NO_MEMORY, PROT_NONE, checked, libc

HUGE_PAGE = 2**21
MADV_POPULATE_READ = 22  # Linux has this from 5.14 on.
MADV_COLLAPSE = 25  # Linux has this from 6.1 on.
COLLAPSE_TRIES = 3  # Another process may be collapsing the same pages.


def map_aligned(descriptor: int, size: int) -> memoryview:
    """Maps a file for writing, at an address that allows huge pages. It is unmapped when its last view is gone."""
    reserved = checked(libc.mmap(None, size + HUGE_PAGE, PROT_NONE, NO_MEMORY, -1, 0))
    address = reserved + -reserved % HUGE_PAGE
    array = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(array, libc.munmap, reserved, size + HUGE_PAGE).atexit = False  # A thread may still be copying.
    checked(libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED, descriptor, 0))
    return memoryview(array).cast("B")


def populate(address: int, size: int) -> None:
    """Puts memory behind part of such a mapping, in huge pages where Linux can. The contents stay as they are."""
    for page in range(address - address % HUGE_PAGE, address + size, HUGE_PAGE):
        libc.madvise(page, mmap.PAGESIZE, MADV_POPULATE_READ)  # Linux collapses no range that is empty.
        for _ in range(COLLAPSE_TRIES):
            if libc.madvise(page, HUGE_PAGE, MADV_COLLAPSE) == 0 or ctypes.get_errno() != errno.EAGAIN:
                break
    libc.madvise(address, size, MADV_POPULATE_READ)


def forget_page_tables(address: int, size: int) -> None:
    """Spares this process's exit the work of taking them down. Shared memory keeps its contents, and stays pinned."""
    libc.madvise(address, size, mmap.MADV_DONTNEED)
