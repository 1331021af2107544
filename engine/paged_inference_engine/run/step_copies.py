"""Moves a step's small arrays between the host and the device, without waiting for either.

On a GPU a kernel reads or writes the pinned memory. An ordinary copy would need one of the card's copy engines, and so
would wait there behind KV that is on its way to or from host memory.
"""

import threading
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LARGEST_BYTES = 2**20  # More than this, such as an image, goes by a copy engine, which leaves the kernels their room.
RELEASED_TOGETHER = 32


class _InUse:
    """Holds pinned tensors until their kernels have run. Torch does that by itself only for its own copies."""

    def __init__(self) -> None:
        self._recent: list[Tensor] = []
        self._earlier: deque[tuple[torch.cuda.Event, list[Tensor]]] = deque()
        self._lock = threading.Lock()  # Engines on other threads share this.

    def hold(self, pinned: Tensor) -> None:
        """Call it after the launch."""
        with self._lock:
            self._recent.append(pinned)
            if len(self._recent) < RELEASED_TOGETHER:
                return
            self._earlier.append((torch.cuda.current_stream().record_event(), self._recent))
            self._recent = []
            while self._earlier and self._earlier[0][0].query():
                self._earlier.popleft()


_in_use = _InUse()


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    on_host = torch.from_numpy(array)
    if device.type != "cuda":
        return on_host
    on_device = torch.empty(on_host.shape, dtype=on_host.dtype, device=device)
    upload_into(on_device, array)
    return on_device


def upload_into(target: Tensor, array: NDArray[np.generic]) -> None:
    """`target` is a contiguous tensor on a GPU, with the array's shape and type."""
    assert target.nbytes == array.nbytes
    pinned = torch.from_numpy(np.ascontiguousarray(array)).pin_memory()
    _copy(source=pinned, target=target)


def download(tensor: Tensor) -> Tensor:
    """Returns a tensor on the host, which holds the values once the device has done all that is queued on it now."""
    if not tensor.is_cuda:
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    _copy(source=tensor.contiguous(), target=pinned)
    return pinned


def _copy(*, source: Tensor, target: Tensor) -> None:
    from ..ops.cuda.copy import WORD_BYTES, copy_words

    if source.itemsize >= WORD_BYTES and 0 < source.nbytes <= LARGEST_BYTES:
        on_device, pinned = (source, target) if source.is_cuda else (target, source)
        copy_words(source, target, on_device.device)
        _in_use.hold(pinned)
    else:
        target.copy_(source, non_blocking=True)
