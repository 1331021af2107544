"""Measures the memory that this process may use. In a container, a Slurm job or a service, a cgroup limits that."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

GIB = 2**30
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_MOUNT = Path("/sys/fs/cgroup")


class _Version(NamedTuple):
    """Names the files of one version of cgroups."""

    folder: str
    limits: tuple[str, ...]
    usage: str
    file_cache: tuple[str, ...]  # These lines of memory.stat count what Linux can drop. Shared memory is in neither.


V1 = _Version(
    folder="memory",
    limits=("memory.limit_in_bytes",),
    usage="memory.usage_in_bytes",
    file_cache=("total_active_file", "total_inactive_file"),
)
V2 = _Version(
    folder="",
    limits=("memory.max", "memory.high"),
    usage="memory.current",
    file_cache=("active_file", "inactive_file"),
)


class _Limit(NamedTuple):
    size: int
    cgroup: Path
    version: _Version


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit.size for limit in _limits())])


def free_memory() -> int:
    """Returns the least room that the machine or any of our cgroups has. Cached files count as free."""
    rooms = [limit.size - _used(limit.cgroup, limit.version) for limit in _limits()]
    return max(0, min([psutil.virtual_memory().available, *rooms]))


def _limits() -> Iterator[_Limit]:
    """Yields those of this process's cgroups and of their ancestors.

    A container may have its own cgroup mounted as the root, and the folders on the way there are then missing.
    """
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version = V1 if controllers else V2
        own = PurePosixPath(path.lstrip("/"))
        for level in own, *own.parents:
            cgroup = CGROUP_MOUNT / version.folder / level
            for name in version.limits:
                if (text := _read(cgroup / name)).isdecimal():
                    yield _Limit(int(text), cgroup, version)


def _used(cgroup: Path, version: _Version) -> int:
    """Returns what all of a cgroup's processes hold. Where a sandbox hides that, it counts this process alone."""
    try:
        counts = dict(line.split() for line in _read(cgroup / "memory.stat").splitlines())
        return int(_read(cgroup / version.usage)) - sum(int(counts[name]) for name in version.file_cache)
    except (KeyError, ValueError):
        return psutil.Process().memory_info().rss


def _read(path: Path) -> str:
    """Returns no text for a file that this system lacks."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
