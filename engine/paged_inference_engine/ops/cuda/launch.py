"""How kernels start. On sm_90 they overlap: one may start while those before it still run (dependent launch).

Until it calls `await_inputs`, such a kernel may read only weights and the step's integers, and must store nothing.
Every program calls it before it returns. The integers are safe because the embedding lookup, which comes between
them and the first overlapping kernel, is an ordinary launch. So is whatever the kernel just before it has waited for
with `await_inputs_first`.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_only_compiling = ContextVar("only_compiling", default=False)


@cache
def architecture() -> int:
    """The sm number, or 0 in the interpreter."""
    return 0 if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target().arch


def hopper() -> bool:
    """Or later."""
    return architecture() >= 90


@cache
def multiprocessors() -> int:
    """An H100's where there is no GPU, and kernels are only compiled or interpreted."""
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 132


def launch(kernel: Any, *, grid: tuple[int, ...], **arguments: Any) -> None:
    """Arguments go by name only. Kernels with an OVERLAP parameter are launched to overlap, where the GPU can."""
    if "OVERLAP" in kernel.arg_names:
        arguments |= {"OVERLAP": hopper(), "launch_pdl": hopper()}
    kernel.run(grid=grid, warmup=_only_compiling.get(), **arguments)


@contextmanager
def compiling_together() -> Iterator[None]:
    """Inside it, a launch runs nothing and only starts compiling its kernel, on a pool of threads."""
    before = _only_compiling.set(True)
    try:
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        _only_compiling.reset(before)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def await_inputs_first(OVERLAP: tl.constexpr):
    """Holds the next kernel back until then. So that one may read these inputs early too, past the L1 cache."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(start, BYTES: tl.constexpr):
    """Have the L2 cache fetch so many bytes, without waiting. It needs an sm_90, and multiples of 16 bytes."""
    tl.inline_asm_elementwise(
        """{ .reg .pred is_first_thread;
        mov.u32 $0, %tid.x;
        setp.eq.u32 is_first_thread, $0, 0;
        @is_first_thread cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=&r,l,r", [start.to(tl.int64), tl.cast(BYTES, tl.int32)], dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
