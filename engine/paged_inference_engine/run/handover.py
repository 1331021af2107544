"""Lets a standby restore KV while the system is still taking down the process of the worker before it.

That takes a while, since the worker's host memory must be unpinned. None of its code runs any more, but until it is
gone nothing says that the kernels which it had queued have ended. So no step computes meanwhile, and no restore counts
as done. Afterwards the pool must hold what was restored and nothing else, or it is emptied and restored again.
"""

import logging
import time
from collections.abc import Callable

from ..schedule.plan import Transfer
from .host_arena import HostArena
from .rank import Step
from .regions import Regions

log = logging.getLogger("paged.engine")

POLL_SECONDS = 0.002


class Handover:
    def __init__(self, regions: Regions, is_gone: Callable[[], bool]) -> None:
        self._regions = regions
        self._is_gone = is_gone
        self._restores: list[Transfer] = []
        regions.clear_pool()

    def lets_begin(self, step: Step) -> bool:
        """Tells whether this step may begin before `finish`, which it may if it does nothing but restore pages."""
        uses_pages = step.layout or step.draft_passes or step.moves or any(each.is_save for each in step.transfers)
        if uses_pages or self._is_gone():
            return False
        self._restores += step.transfers
        return True

    def finish(self, host_arena: HostArena | None) -> None:
        """Waits until the earlier worker is gone, and undoes whatever it has written since the pool was emptied."""
        while not self._is_gone():
            time.sleep(POLL_SECONDS)
        if not self._restores:
            self._regions.clear_pool()
            return
        assert host_arena
        host_arena.wait()
        if self._regions.pool_checksum() != host_arena.restored_checksum:
            log.info("The last worker's kernels outlasted it, so its streams are restored again")
            self._regions.clear_pool()
            host_arena.begin(self._restores)
            host_arena.wait()
