"""Copies pages between the arena and host memory, on a CPU or a GPU."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..schedule.host_pool import OWN
from ..schedule.plan import HostPage, Transfer
from .pinning import Pinning

Share = NDArray[np.uint8]  # This is one rank's share of a segment: [page, byte].
Mark = torch.cuda.Event | None
BATCH_BYTES = 2**26  # A GPU gathers so much at a time. Each gather must wait its turn among a step's kernels.
QUICK_PAGES = 32  # Queuing each page's copy takes the host some microseconds.


class Copier(Protocol):
    @property
    def is_pinning(self) -> bool: ...

    @property
    def restored_checksum(self) -> int:
        """Returns the sum of all the int64 words that it has restored, which wraps around. No copy may be under way."""

    def mark_ready(self) -> Mark:
        """Returns a mark of all the work that is queued on the device."""

    def starts_quickly(self, transfer: Transfer) -> bool:
        """Tells whether `start` would return so soon that the step's thread may call it."""

    def start(self, transfer: Transfer, ready: Mark) -> Mark:
        """Copies once that work is done. Returns a mark of the copy's end, unless it has ended already."""

    def close(self) -> None: ...


class CpuCopier:
    """Uses NumPy, since torch would start a second team of threads beside the step's."""

    is_pinning = False

    def __init__(self, arrays: list[Tensor], shares: list[Share]) -> None:
        self._arrays = arrays
        self._shares = shares
        self._checksum = np.zeros(1, np.int64)

    @property
    def restored_checksum(self) -> int:
        return int(self._checksum[0])

    def mark_ready(self) -> Mark:
        return None

    def starts_quickly(self, transfer: Transfer) -> bool:
        return False

    def start(self, transfer: Transfer, ready: Mark) -> Mark:
        for in_arena, in_host in _pieces(transfer, self._arrays, self._shares):
            if transfer.is_save:
                np.copyto(in_host, in_arena.numpy())
            else:
                np.copyto(in_arena.numpy(), in_host)
                self._checksum += in_host.sum()
        return None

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
        with self._on_own_stream():
            self._staging = Staging(arrays)
            self._staging.rehearse()
        self._stream.synchronize()
        self._pinning = Pinning(shares[OWN], self._device)

    @property
    def restored_checksum(self) -> int:
        return int(self._staging.checksum)

    @property
    def is_pinning(self) -> bool:
        return self._pinning.is_under_way

    def mark_ready(self) -> Mark:
        return torch.cuda.current_stream(self._device).record_event()

    def starts_quickly(self, transfer: Transfer) -> bool:
        """A copy to memory that is not pinned would wait for the device."""
        return transfer.is_save and len(transfer.pages) <= QUICK_PAGES and self._pinning.is_complete

    def start(self, transfer: Transfer, ready: Mark) -> Mark:
        assert ready is not None
        done = torch.cuda.Event(blocking=True)  # The thread then sleeps while it waits, and leaves its core free.
        with self._on_own_stream():
            self._stream.wait_event(ready)
            self._staging.copy(transfer, self._arrays, self._shares)
            done.record(self._stream)
        return done

    def close(self) -> None:
        self._pinning.close()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield


class Staging:
    """Passes pages through a buffer on the device, where a page's slabs lie together, as they do in host memory."""

    def __init__(self, arrays: list[Tensor]) -> None:
        largest_piece = max(array[:, 0].numel() for array in arrays)
        self._buffer = arrays[0].new_empty(max(largest_piece, BATCH_BYTES // torch.int64.itemsize))
        self._piece_shapes = [(len(array), 1, array.shape[2]) for array in arrays]
        self.checksum = arrays[0].new_zeros(())

    def rehearse(self) -> None:
        """Saves and restores a page of zeros, so that a takeover need not load the kernels or allocate memory."""
        arrays = [self._buffer.new_zeros(shape) for shape in self._piece_shapes]
        share = np.zeros((1, sum(array.nbytes for array in arrays)), np.uint8)
        host_page = HostPage(segment=OWN, place=0, stamp=0)
        for is_save in True, False:
            self.copy(Transfer(number=0, is_save=is_save, pages=[0], host_pages=[host_page]), arrays, [share])

    def copy(self, transfer: Transfer, arrays: list[Tensor], shares: list[Share]) -> None:
        pages = torch.tensor(transfer.pages).to(self._buffer.device, non_blocking=True)
        start = 0
        for array in arrays:
            slabs, pages_in_slab, _ = array.shape
            rows = pages[:, None] + torch.arange(slabs, device=pages.device) * pages_in_slab
            own_bytes = slice(start, start + array[:, 0].nbytes)
            at_once = len(self._buffer) // array[:, 0].numel()
            for first in range(0, len(pages), at_once):
                batch = slice(first, first + at_once)
                in_host = [shares[page.segment][page.place, own_bytes] for page in transfer.host_pages[batch]]
                self._copy_batch(array.flatten(0, 1), rows[batch].flatten(), in_host, is_save=transfer.is_save)
            start = own_bytes.stop

    def _copy_batch(self, matrix: Tensor, rows: Tensor, in_host: list[NDArray[np.uint8]], *, is_save: bool) -> None:
        """`matrix` has a row for each slab of each page. `rows` names those of each piece of `in_host` in turn."""
        staged = self._buffer[: len(rows) * matrix.shape[1]].view(len(rows), -1)
        pairs = zip(staged.view(torch.uint8).view(len(in_host), -1), map(torch.from_numpy, in_host), strict=True)
        if is_save:
            torch.index_select(matrix, 0, rows, out=staged)
            for on_device, on_host in pairs:
                on_host.copy_(on_device, non_blocking=True)
        else:
            for on_device, on_host in pairs:
                on_device.copy_(on_host, non_blocking=True)
            matrix.index_copy_(0, rows, staged)
            self.checksum += staged.sum()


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
