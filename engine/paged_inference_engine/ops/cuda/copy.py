"""Copies by a kernel, where either side may be pinned host memory."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

WORDS = tl.constexpr(1024)  # Each program copies so many.
WORD_BYTES = 4


def copy_words(source: Tensor, target: Tensor, device: torch.device) -> None:
    """Both are contiguous, and their values are whole words. The kernel sees only their addresses."""
    count = source.nbytes // WORD_BYTES
    programs = -(-count // WORDS.value)
    compiled_for(device)[programs, 1, 1](source, target, count)


@cache
def compiled_for(device: torch.device) -> Any:
    """Returns the one compiled variant. Each step copies several arrays, and finding it takes longer than launching."""
    word = torch.zeros(1, dtype=torch.int32, device=device)
    return _run_once(_copy_words, word)


def _run_once(kernel: Any, word: Tensor) -> Any:
    """Does not use `launch`, which runs nothing while the other kernels are only compiled."""
    return kernel.run(word, word, 1, grid=(1,), warmup=False)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["source", "target"])
def _copy_words(source, target, count):
    index = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    tl.store(target + index, tl.load(source + index, index < count), index < count)
