"""Measures the memory that this process may use, which in a container is less than the machine has."""

from pathlib import Path

import psutil

GIB = 2**30
# These are the files of cgroups v2 and v1.
CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_memory() -> int:
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")])


def free_memory() -> int:
    return min(psutil.virtual_memory().available, total_memory() - psutil.Process().memory_info().rss)
