"""Copies by a kernel, where either side may be pinned host memory."""

import triton
import triton.language as tl
from torch import Tensor

WORDS = tl.constexpr(1024)  # Each program copies so many.


def copy_words(source: Tensor, target: Tensor) -> None:
    """Both are flat int32. It is not started by `launch`, since it must also run while kernels are only compiled."""
    count = len(source)
    _copy_words.run(source, target, count, grid=(triton.cdiv(count, WORDS.value),), warmup=False)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["source", "target"])
def _copy_words(source, target, count):
    index = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    tl.store(target + index, tl.load(source + index, index < count), index < count)
