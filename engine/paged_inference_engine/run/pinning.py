"""Pins a share of host memory for the GPU, in the background."""

import logging
import threading

import numpy as np
import torch
from numpy.typing import NDArray

from ..machine import huge_pages
from ..machine.pinned import Pinned

log = logging.getLogger("paged.engine")

PINNED_AT_ONCE = 2**24  # The driver holds up kernel launches while it pins memory, so each call is short.


class Pinning:
    """Has a thread to itself, since CUDA would report a failure here at that thread's next kernel launch."""

    def __init__(self, share: NDArray[np.uint8], device: torch.device) -> None:
        """`share` has the shape [page, byte]."""
        self._share = share
        self._device = device
        self._pinned: list[Pinned] = []
        self.is_complete = False
        self._is_closing = False
        self._thread = threading.Thread(target=self._pin, name="host-kv-pin", daemon=True)
        self._thread.start()

    @property
    def is_under_way(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._is_closing = True
        self._thread.join()
        while self._pinned:
            self._pinned.pop().close()

    def _pin(self) -> None:
        """Pins runs of whole pages, because CUDA refuses a copy that spans two runs."""
        pages_at_once = max(1, PINNED_AT_ONCE // self._share.shape[1])
        torch.cuda.set_device(self._device)
        for first in range(0, len(self._share), pages_at_once):
            if self._is_closing:
                return
            run = self._share[first : first + pages_at_once]
            address = run.ctypes.data
            huge_pages.populate(address, run.nbytes)  # The driver would do so too, while it holds up the launches.
            pinned = Pinned(run)
            if status := pinned.status:
                log.warning("CUDA cannot pin all the host memory for KV (error %d), so some copies are slower", status)
                return
            self._pinned.append(pinned)
            huge_pages.forget_page_tables(address, run.nbytes)
        self.is_complete = True
