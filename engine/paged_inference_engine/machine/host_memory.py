"""Measures the memory that this process may use. In a container, a Slurm job or a service, a cgroup limits that."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

GIB = 2**30
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_MOUNT = Path("/sys/fs/cgroup")
MACHINE_EVENTS = Path("/proc/vmstat")


class _Version(NamedTuple):
    """Names the files of one version of cgroups."""

    folder: str
    limits: tuple[str, ...]
    usage: str
    file_cache: tuple[str, ...]  # These lines of memory.stat count what Linux can drop. Shared memory is in neither.
    events: str


V1 = _Version(
    folder="memory",
    limits=("memory.limit_in_bytes",),
    usage="memory.usage_in_bytes",
    file_cache=("total_active_file", "total_inactive_file"),
    events="memory.oom_control",
)
V2 = _Version(
    folder="",
    limits=("memory.max", "memory.high"),
    usage="memory.current",
    file_cache=("active_file", "inactive_file"),
    events="memory.events",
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


def oom_kills() -> int:
    """Counts the processes that Linux has killed for lack of memory, in the nearest cgroup that keeps the count."""
    for path in *(cgroup / version.events for cgroup, version in _cgroups()), MACHINE_EVENTS:
        if count := _counts_in(path).get("oom_kill"):
            return int(count)
    return 0


def _cgroups() -> Iterator[tuple[Path, _Version]]:
    """Yields the folder of this process's cgroup, and then those of its ancestors.

    A container may have its own cgroup mounted as the root, and the folders on the way there are then missing.
    """
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version = V1 if controllers else V2
        own = PurePosixPath(path.lstrip("/"))
        for level in own, *own.parents:
            yield CGROUP_MOUNT / version.folder / level, version


def _limits() -> Iterator[_Limit]:
    for cgroup, version in _cgroups():
        for name in version.limits:
            if (text := _read(cgroup / name)).isdecimal():
                yield _Limit(int(text), cgroup, version)


def _used(cgroup: Path, version: _Version) -> int:
    """Returns what all of a cgroup's processes hold. Where a sandbox hides that, it counts this process alone."""
    counts = _counts_in(cgroup / "memory.stat")
    try:
        return int(_read(cgroup / version.usage)) - sum(int(counts[name]) for name in version.file_cache)
    except (KeyError, ValueError):
        return psutil.Process().memory_info().rss


def _counts_in(path: Path) -> dict[str, str]:
    """Reads a file that has a name and a number on each line."""
    words = _read(path).split()
    return dict(zip(words[::2], words[1::2], strict=False))


def _read(path: Path) -> str:
    """Returns no text for a file that this system lacks."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
