"""Makes the *segments* of host memory in which workers keep KV. The supervisor holds them, so they outlive a worker.

A segment has no name in any folder, so only this user's processes can open it, and it is gone with the last of them.
It takes memory only as it is written.
"""

import fcntl
import mmap
import os
import sys
from pathlib import Path


def make_segment(size: int) -> int:
    """Returns its descriptor. Its size is sealed, because a worker that read beyond its end would be killed."""
    assert sys.platform == "linux"
    descriptor = os.memfd_create("paged-kv", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return descriptor


def empty_segment(descriptor: int) -> None:
    """Gives its memory back to the system. The header goes first, so that a sibling stops trusting the pages."""
    assert sys.platform == "linux"
    with mmap.mmap(descriptor, 0) as memory:
        memory.madvise(mmap.MADV_REMOVE, 0, mmap.PAGESIZE)
        memory.madvise(mmap.MADV_REMOVE)


def paths_of(descriptors: list[int]) -> list[Path]:
    """Returns paths by which this process's segments can be opened, by its tensor-parallel ranks too."""
    return [Path("/proc/self").resolve() / "fd" / str(descriptor) for descriptor in descriptors]
