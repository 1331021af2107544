"""Makes the *segments* of host memory in which workers keep KV. The supervisor holds them, so they outlive a worker.

A segment has no name in any folder, so only this user's processes can open it, and it is gone with the last of them.
It takes memory only as it is written.
"""

import logging
import mmap
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from paged_inference_engine.machine.memfd import make_memfd

log = logging.getLogger("paged.supervisor")


def make_segment(size: int) -> int:
    """Makes a segment of so many bytes, and returns its file descriptor."""
    return make_memfd("paged-kv", size)


def make_segments(sizes: Sequence[int]) -> list[int]:
    """Makes the segments of a model's workers. They are only a cache, so if one cannot be made, no worker has any."""
    descriptors: list[int] = []
    try:
        for size in filter(None, sizes):
            descriptors.append(make_segment(size))
    except OSError as error:
        log.warning("Serving without KV in host memory, which cannot be had here: %s", error)
        for descriptor in descriptors:
            os.close(descriptor)
        return []
    return descriptors


def empty_segment(descriptor: int) -> None:
    """Gives its memory back to the system. The header goes first, so that a sibling stops trusting the pages."""
    assert sys.platform == "linux"
    with mmap.mmap(descriptor, 0) as memory:
        memory.madvise(mmap.MADV_REMOVE, 0, mmap.PAGESIZE)
        memory.madvise(mmap.MADV_REMOVE)


def paths_of(descriptors: list[int]) -> list[Path]:
    """Returns paths by which this process's segments can be opened, by its tensor-parallel ranks too."""
    return [Path("/proc/self").resolve() / "fd" / str(descriptor) for descriptor in descriptors]
