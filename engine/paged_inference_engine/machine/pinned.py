"""Pins host memory that torch did not allocate, so that a GPU can copy to and from it directly."""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray


class Pinned:
    """Keeps the memory pinned, and mapped, until it is closed or dropped.

    CUDA knows pinned memory by its address. If that were unmapped while it is pinned, a copy from whatever is mapped
    there next, such as a checkpoint, would silently read the old pages.
    """

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        """Call it on a thread that launches no kernels, since CUDA would report a failure at that thread's next one."""
        self.status = int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0))  # 0 is success.
        self._unpinning = None if self.status else weakref.finalize(self, _unpin, memory)
        if self._unpinning:
            self._unpinning.atexit = False  # The process's end frees it faster.

    def close(self) -> None:
        if self._unpinning:
            self._unpinning()


def _unpin(memory: NDArray[np.uint8]) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
