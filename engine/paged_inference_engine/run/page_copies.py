"""Copies pages between the arena and host memory, on a CPU or a GPU. Only `mark_ready` runs on the step's thread."""

import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..schedule.host_pool import OWN
from ..schedule.plan import Transfer

log = logging.getLogger("paged.engine")

Share = NDArray[np.uint8]  # This is one rank's share of a segment: [page, byte].
Ready = torch.cuda.Event | None
REGISTERED_AT_ONCE = 2**25  # The driver may hold up kernel launches while it registers memory, so each call is short.


class Copier(Protocol):
    def mark_ready(self) -> Ready:
        """Returns a mark of all the work that is queued on the device."""

    def copy(self, transfer: Transfer, ready: Ready) -> None:
        """Copies once that work is done, and returns when the copy is."""

    def close(self) -> None: ...


class CpuCopier:
    """Uses NumPy, since torch would start a second team of threads beside the step's."""

    def __init__(self, arrays: list[Tensor], shares: list[Share]) -> None:
        self._arrays = arrays
        self._shares = shares

    def mark_ready(self) -> Ready:
        return None

    def copy(self, transfer: Transfer, ready: Ready) -> None:
        for in_arena, in_host in _pieces(transfer, self._arrays, self._shares):
            if transfer.is_save:
                np.copyto(in_host, in_arena.numpy())
            else:
                np.copyto(in_arena.numpy(), in_host)

    def close(self) -> None:
        pass


class GpuCopier:
    """Copies on a stream of its own. Torch passes each strided piece through a contiguous one on the card.

    Memory that is not registered, such as the siblings', is copied more slowly. That holds up only the calling thread.
    """

    def __init__(self, arrays: list[Tensor], shares: list[Share]) -> None:
        self._arrays = arrays
        self._shares = shares
        self._device = torch.device("cuda", arrays[0].get_device())
        self._stream = torch.cuda.Stream(self._device)
        # A sibling's segment is mapped read-only, and is only ever a copy's source.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)
        self._registered: list[int] = []  # Each run of registered pages starts at this address.
        self._is_closing = False
        self._registering = threading.Thread(target=self._register, name="host-kv-register", daemon=True)
        self._registering.start()

    def mark_ready(self) -> Ready:
        return torch.cuda.current_stream(self._device).record_event()

    def copy(self, transfer: Transfer, ready: Ready) -> None:
        assert ready is not None
        done = torch.cuda.Event(blocking=True)  # The thread then sleeps while it waits, and leaves its core free.
        with torch.inference_mode(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._stream.wait_event(ready)
            for in_arena, in_host in _pieces(transfer, self._arrays, self._shares):
                if transfer.is_save:
                    torch.from_numpy(in_host).copy_(in_arena, non_blocking=True)
                else:
                    in_arena.copy_(torch.from_numpy(in_host), non_blocking=True)
            done.record(self._stream)
        done.synchronize()

    def close(self) -> None:
        self._is_closing = True
        self._registering.join()
        while self._registered:
            torch.cuda.cudart().cudaHostUnregister(self._registered.pop())

    def _register(self) -> None:
        """Pins our own segment in runs of whole pages, because CUDA refuses a copy that spans two runs.

        It has a thread to itself, since CUDA would report a failure here at that thread's next kernel launch.
        """
        share = self._shares[OWN]
        pages_at_once = max(1, REGISTERED_AT_ONCE // share.shape[1])
        torch.cuda.set_device(self._device)
        for first in range(0, len(share), pages_at_once):
            if self._is_closing:
                return
            run = share[first : first + pages_at_once]
            status = int(torch.cuda.cudart().cudaHostRegister(run.ctypes.data, run.nbytes, 0))
            if status:
                log.warning("CUDA cannot pin all the host memory for KV (error %d), so some copies are slower", status)
                return
            self._registered.append(run.ctypes.data)


def _pieces(
    transfer: Transfer, arrays: list[Tensor], shares: list[Share]
) -> Iterator[tuple[Tensor, NDArray[np.int64]]]:
    """Yields each page's piece of each array, as it lies in the arena and in host memory. Both are [slab, word]."""
    for page, host_page in zip(transfer.pages, transfer.host_pages, strict=True):
        words = shares[host_page.segment][host_page.place].view(np.int64)
        start = 0
        for array in arrays:
            piece = array[:, page]
            yield piece, words[start : start + piece.numel()].reshape(piece.shape)
            start += piece.numel()
