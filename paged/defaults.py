"""Decides how much KV each worker keeps in host memory, and whether it has a standby. It never loads torch."""

import logging
import sys
from collections.abc import Sequence

from paged_common.settings.roles import EngineSettings
from paged_inference_engine.api import SetupError
from paged_inference_engine.machine.host_memory import GIB, free_memory

from .devices import runs_on_gpu

log = logging.getLogger("paged.supervisor")

DEFAULT_SHARE = 0.25  # By default, all workers together take this share of the memory that is free at start-up.
LARGEST_DEFAULT = 32 * GIB  # On an H200, each GiB that a worker has pinned adds 0.024 s to the pause at its death.
LARGEST_SHARE = 0.8  # They never take more than this, since Linux would hand it out and later kill a worker for it.


def host_kv_bytes(workers: Sequence[EngineSettings]) -> list[int]:
    """Returns the size of each worker's segment, which is 0 for one that has none."""
    if sys.platform != "linux":
        if any(worker.kv_offloading_size for worker in workers):
            log.warning("Ignoring --kv-offloading-size, which needs Linux")
        return [0] * len(workers)
    free = free_memory()
    given = sum(worker.kv_offloading_size or 0 for worker in workers) * GIB
    takes_default = [_has_host_kv_by_default(worker) for worker in workers]
    left_for_defaults = max(0.0, DEFAULT_SHARE * free - given)
    scale = 1.0
    if given > LARGEST_SHARE * free:
        scale = LARGEST_SHARE * free / given
        message = "--kv-offloading-size asks for %.3g GiB in all, and %.3g GiB are free, so it gets %.3g GiB"
        log.warning(message, given / GIB, free / GIB, scale * given / GIB)

    sizes = []
    for worker, is_default in zip(workers, takes_default, strict=True):
        if is_default:
            sizes.append(int(min(LARGEST_DEFAULT, left_for_defaults / sum(takes_default))))
        else:
            sizes.append(int((worker.kv_offloading_size or 0) * GIB * scale))
    return sizes


def has_standby(worker: EngineSettings, *, shares_card: bool = False) -> bool:
    """Says whether the worker runs under a keeper. Raises `SetupError` if a standby is asked for that cannot be had.

    Where it was not asked for, the engine still starts none if the model cannot spare the room.
    """
    if worker.standby is None:
        can_have_one = sys.platform == "linux" and worker.tensor_parallel_size == 1 and not shares_card
        return can_have_one and runs_on_gpu(worker)
    if not worker.standby:
        return False
    if sys.platform != "linux":
        raise SetupError("--standby needs Linux: leave it out")
    if worker.tensor_parallel_size > 1:
        raise SetupError("--standby does not work with --tp: leave one of them out")
    return True


def _has_host_kv_by_default(worker: EngineSettings) -> bool:
    is_left_open = worker.kv_offloading_size is None and worker.enable_prefix_caching and worker.nnodes == 1
    return is_left_open and runs_on_gpu(worker)
