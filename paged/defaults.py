"""Decides how much KV each worker keeps in host memory, and whether it has a standby. It never loads torch."""

import logging
import math
import sys
from collections.abc import Sequence
from subprocess import CalledProcessError

from paged_common.settings.roles import EngineSettings
from paged_inference_engine.api import SetupError
from paged_inference_engine.machine.host_memory import GIB, free_memory

from .devices import runs_on_gpu
from .gpu_sharing import count_needs, question_about

log = logging.getLogger("paged.supervisor")

DEFAULT_SHARE = 0.25  # By default, all workers together take this share of the memory that is free at start-up.
LARGEST_DEFAULT = 32 * GIB  # On an H200, each GiB that a worker has pinned adds 0.03 s to the pause at its death.
LARGEST_SHARE = 0.8  # They never take more than this, since Linux would hand it out and later kill a worker for it.
PROCESS_BYTES = 8 * GIB  # The defaults leave this for each GPU. On an H200, an 8B server with a standby took 6 GiB.
ANY_CARD = 2**60  # On a card of this size, no draft head or vision tower is left out of the weights.


def host_kv_bytes(workers: Sequence[EngineSettings]) -> list[int]:
    """Returns the size of each worker's segment, which is 0 for one that has none."""
    if sys.platform != "linux":
        if any(worker.kv_offloading_size for worker in workers):
            log.warning("Ignoring --kv-offloading-size, which needs Linux")
        return [0] * len(workers)
    free = free_memory()
    given = sum(worker.kv_offloading_size or 0 for worker in workers) * GIB
    takes_default = [_has_host_kv_by_default(worker) for worker in workers]
    left_for_defaults = _left_for_defaults(workers, free=free, given=given) if any(takes_default) else 0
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
        if not can_have_one or not runs_on_gpu(worker):
            return False
        if (free := free_memory()) < PROCESS_BYTES:
            message = "Starting no standby, since only %.1f GiB of host memory are free; to have one, give --standby"
            log.warning(message, free / GIB)
        return free >= PROCESS_BYTES
    if not worker.standby:
        return False
    if sys.platform != "linux":
        raise SetupError("--standby needs Linux: leave it out")
    if worker.tensor_parallel_size > 1:
        raise SetupError("--standby does not work with --tp: leave one of them out")
    return True


def _left_for_defaults(workers: Sequence[EngineSettings], *, free: int, given: float) -> float:
    """Returns the bytes of all the default segments. They leave room for the workers, and for a sleep at level 1."""
    on_gpus = [worker for worker in workers if runs_on_gpu(worker)]
    for_processes = PROCESS_BYTES * sum(worker.tensor_parallel_size for worker in on_gpus)
    for_sleep = _weight_bytes([worker for worker in on_gpus if worker.enable_sleep_mode])
    share = max(0.0, DEFAULT_SHARE * free - given)
    spare = max(0.0, free - given - for_processes - for_sleep)
    if spare < min(share, LARGEST_DEFAULT * len(on_gpus)):
        needs = "the workers, and for their weights in a sleep" if for_sleep else "the workers"
        log.warning("Keeping at most %.1f GiB of KV in host memory, to leave room for %s", spare / GIB, needs)
    return min(share, spare)


def _weight_bytes(workers: Sequence[EngineSettings]) -> float:
    """Counts the weights of all their ranks. A model that cannot be read may have any size."""
    if not workers:
        return 0
    try:
        needs = count_needs([question_about(worker, ANY_CARD) for worker in workers])
    except (SetupError, CalledProcessError):
        return math.inf
    total = 0.0
    for worker, need in zip(workers, needs, strict=True):
        total += math.inf if isinstance(need, str) else need.weights * worker.tensor_parallel_size
    return total


def _has_host_kv_by_default(worker: EngineSettings) -> bool:
    is_left_open = worker.kv_offloading_size is None and worker.enable_prefix_caching and worker.nnodes == 1
    return is_left_open and runs_on_gpu(worker)
