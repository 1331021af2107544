"""Maps the segments of host memory on one rank, and copies that rank's share of pages on a thread of its own.

In host memory, a page is its piece of each of the arena's arrays, one after another. Transfers run in order. The
thread notes each one's end in the segment's header, which is how the leader learns of the other ranks' copies. On a
GPU, the step's own thread queues a small save, and the other only waits for its end.
"""

import fcntl
import hashlib
import mmap
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from ..api import HostMemory, SetupError
from ..machine.group import Group
from ..machine.host_memory import GIB
from ..machine.huge_pages import map_aligned
from ..machine.settled import Settled
from ..schedule.host_pool import OWN
from ..schedule.plan import Transfer
from ..schedule.segment import PageFormat, Segment
from ..spec.paging import Paging
from .page_copies import Copier, CpuCopier, GpuCopier, Mark

IDLE_SECONDS = 0.0005  # A step with nothing to compute waits this long for a copy, so that the step loop does not spin.
LOCK_SECONDS = 5.0  # The followers of a leader that was killed get this long to end.
# These settings only size the pool, and may differ between siblings.
POOL_SETTINGS = {"gpu_memory_utilization", "cpu_kv_share", "num_blocks", "kv_cache_memory_bytes", "has_standby"}


def page_format(*, weights: str, computation: str, config: Settled, paging: Paging) -> PageFormat:
    """Keys pages by the model, by where each array lies, and by every setting, so that a new one enters unasked."""
    settings = config.model_dump_json(exclude=POOL_SETTINGS)
    described = weights, computation, settings, paging.geometry, paging.arrays, list(paging.places.values())
    key = hashlib.sha256(repr(described).encode()).digest()
    return PageFormat(key=key, page_bytes=paging.geometry.page_bytes, ranks=config.tensor_parallel_size)


class HostArena:
    def __init__(self, memory: HostMemory, format: PageFormat, arrays: list[Tensor], group: Group) -> None:
        """Each of `arrays` has the shape [slab, page, word]. Nothing is written until `lock` has been called."""
        self._rank = group.rank
        paths = memory.own, *memory.siblings
        try:
            for path in paths:
                _check_size(path, format)
            mappings = [_map(path, writable=index == OWN) for index, path in enumerate(paths)]
            self._own_file = memory.own.open("rb")  # Closing it gives up the lock.
        except OSError as error:
            raise SetupError(f"cannot map the host memory for KV ({error}): lower --kv-offloading-size") from error
        self.segments = [Segment(mapping, format) for mapping in mappings]
        shares = [segment.pages[group.rank] for segment in self.segments]
        self._copier: Copier = GpuCopier(arrays, shares) if group.device.type == "cuda" else CpuCopier(arrays, shares)
        self._thread = ThreadPoolExecutor(1, "host-kv")
        self._copies: deque[Future[None]] = deque()
        self._last_begun = 0

    def begin(self, transfers: list[Transfer]) -> None:
        """Queues copies that start once the device has done all that is queued on it now. Raises any earlier fault."""
        while self._copies and self._copies[0].done():
            self._copies.popleft().result()
        if not transfers:
            return
        ready = self._copier.mark_ready()
        self._last_begun = transfers[-1].number
        # Two threads that both make many short calls pass the GIL back and forth, and each pass holds up the step.
        if not self._copies and len(transfers) == 1 and self._copier.starts_quickly(transfers[0]):
            done = self._copier.start(transfers[0], ready)
            self._copies.append(self._thread.submit(self._note_end, transfers[0], done))
        else:
            self._copies.append(self._thread.submit(self._copy, transfers, ready))

    def wait(self) -> None:
        """Returns once this rank has finished every copy."""
        while self._copies:
            self._copies.popleft().result()

    @property
    def restored_checksum(self) -> int:
        return self._copier.restored_checksum

    def transferred(self, *, is_idle: bool) -> int:
        """Returns the number of the last transfer that every rank has finished."""
        progress = self.segments[OWN].transferred
        if is_idle and progress.min() < self._last_begun:
            time.sleep(IDLE_SECONDS)
        return int(progress.min())

    @property
    def is_pinning(self) -> bool:
        return self._copier.is_pinning

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._copier.close()
        self._own_file.close()

    def lock(self) -> None:
        """Makes this engine the only writer, by a lock that every rank shares until its process is gone.

        The leader first takes the lock alone. It gets it only once all ranks of the engine before it have ended.
        """
        deadline = time.monotonic() + LOCK_SECONDS
        while self._rank == 0 and not _try_to_lock(self._own_file):
            if time.monotonic() > deadline:
                raise SetupError("another engine is writing to this host memory: give each its own")
            time.sleep(LOCK_SECONDS / 500)
        fcntl.flock(self._own_file, fcntl.LOCK_SH)

    def _copy(self, transfers: list[Transfer], ready: Mark) -> None:
        for transfer in transfers:
            self._note_end(transfer, self._copier.start(transfer, ready))

    def _note_end(self, transfer: Transfer, done: Mark) -> None:
        if done:
            done.synchronize()
        self.segments[OWN].transferred[self._rank] = transfer.number


def _try_to_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _check_size(path: Path, format: PageFormat) -> None:
    if not format.capacity(path.stat().st_size):
        page_gib = format.ranks * format.stride / GIB
        raise SetupError(f"--kv-offloading-size holds no page, which takes {page_gib:.2g} GiB: raise it, or give 0")


def _map(path: Path, *, writable: bool) -> mmap.mmap | memoryview:
    with path.open("r+b" if writable else "rb") as file:
        if writable:
            return map_aligned(file.fileno(), path.stat().st_size)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
