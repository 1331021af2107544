"""Captures work in a CUDA graph."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Records what is launched on the current stream. Unlike `torch.cuda.graph`, it does not empty the allocator.

    Garbage is not collected meanwhile. A dropped engine's memory waits for the device as it is freed, and that would
    ruin the capture.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        graph.capture_begin(pool, "relaxed")
        try:
            yield
        finally:
            graph.capture_end()
    finally:
        if was_collecting:
            gc.enable()
