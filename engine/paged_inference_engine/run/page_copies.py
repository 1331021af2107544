"""Copies pages between the arena and host memory, on a CPU or a GPU. Only `mark_ready` runs on the step's thread."""

import warnings
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..schedule.host_pool import OWN
from ..schedule.plan import Transfer
from .pinning import Pinning
from .slots import upload

Share = NDArray[np.uint8]  # This is one rank's share of a segment: [page, byte].
Ready = torch.cuda.Event | None
BATCH_BYTES = 2**26  # A GPU gathers so much at a time. Each gather must wait its turn among a step's kernels.


class Copier(Protocol):
    @property
    def is_pinning(self) -> bool: ...

    def mark_ready(self) -> Ready:
        """Returns a mark of all the work that is queued on the device."""

    def copy(self, transfer: Transfer, ready: Ready) -> None:
        """Copies once that work is done, and returns when the copy is."""

    def close(self) -> None: ...


class CpuCopier:
    """Uses NumPy, since torch would start a second team of threads beside the step's."""

    is_pinning = False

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
    """Copies on a stream of its own. Memory that is not pinned, such as the siblings', is copied more slowly."""

    def __init__(self, arrays: list[Tensor], shares: list[Share]) -> None:
        self._arrays = arrays
        self._shares = shares
        self._device = torch.device("cuda", arrays[0].get_device())
        self._stream = torch.cuda.Stream(self._device, priority=-1)  # Its short kernels go ahead of a step's.
        # A sibling's segment is mapped read-only, and is only ever a copy's source.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)
        self._pinning = Pinning(shares[OWN], self._device)

    @property
    def is_pinning(self) -> bool:
        return self._pinning.is_under_way

    def mark_ready(self) -> Ready:
        return torch.cuda.current_stream(self._device).record_event()

    def copy(self, transfer: Transfer, ready: Ready) -> None:
        assert ready is not None
        done = torch.cuda.Event(blocking=True)  # The thread then sleeps while it waits, and leaves its core free.
        with torch.inference_mode(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._stream.wait_event(ready)
            copy_in_batches(transfer, self._arrays, self._shares)
            done.record(self._stream)
        done.synchronize()

    def close(self) -> None:
        self._pinning.close()


def copy_in_batches(transfer: Transfer, arrays: list[Tensor], shares: list[Share]) -> None:
    """Passes the pages through a buffer on the device, where each lies in one piece, as it does in host memory."""
    device = arrays[0].device
    piece_words = [array[:, 0].numel() for array in arrays]
    page_bytes = sum(piece_words) * torch.int64.itemsize
    at_once = min(len(transfer.pages), max(1, BATCH_BYTES // page_bytes))
    buffer = torch.empty(at_once, sum(piece_words), dtype=torch.int64, device=device)
    rows = buffer.view(torch.uint8).unbind()
    all_pages = upload(np.array(transfer.pages, np.int64), device)

    for first in range(0, len(all_pages), at_once):
        pages = all_pages[first : first + at_once]
        in_host = [
            torch.from_numpy(shares[page.segment][page.place, :page_bytes])
            for page in transfer.host_pages[first : first + at_once]
        ]
        pieces = [  # Each has the shape [slab, page, word], as its array has.
            piece.unflatten(1, (len(array), -1)).transpose(0, 1)
            for array, piece in zip(arrays, buffer[: len(pages)].split(piece_words, 1), strict=True)
        ]
        if transfer.is_save:
            for array, piece in zip(arrays, pieces, strict=True):
                piece.copy_(array.index_select(1, pages))
            for target, row in zip(in_host, rows, strict=False):
                target.copy_(row, non_blocking=True)
        else:
            for source, row in zip(in_host, rows, strict=False):
                row.copy_(source, non_blocking=True)
            for array, piece in zip(arrays, pieces, strict=True):
                array.index_copy_(1, pages, piece)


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
