"""How kernels start. On sm_90 they overlap: one may start while those before it still run (dependent launch).

Until it calls `await_inputs`, such a kernel may read only weights and the step's integers, and must store nothing.
Every program calls it before it returns. The integers are safe because the embedding lookup, which comes between
them and the first overlapping kernel, is an ordinary launch. So is whatever the kernel just before it has waited for
with `await_inputs_first`, and that holds for a whole series of GEMVs that run beside such a kernel.
"""

from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter cannot run inline assembly

_mode: ContextVar[Literal["run", "compile", "skip"]] = ContextVar("launch_mode", default="run")


@cache
def architecture() -> int:
    """Returns the GPU's sm number, such as 90, or 0 in the interpreter."""
    return 0 if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target().arch


def is_sm90_or_later() -> bool:
    return architecture() >= 90


@cache
def multiprocessors() -> int:
    """Returns the GPU's count. Where kernels are only compiled or interpreted, it returns an H100's."""
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 132


@cache
def shared_memory() -> int:
    """Returns the bytes of shared memory that one program can have. In the interpreter, it returns an H100's."""
    if triton.knobs.runtime.interpret:
        return 227 * 1024
    driver = triton.runtime.driver.active
    return driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]


def card_name() -> str:
    """Names the kind of card. A slice of one (MIG) can have its name, but has fewer multiprocessors."""
    return f"{torch.cuda.get_device_name()} {multiprocessors()}"


@lru_cache(maxsize=None, typed=True)
def constant(value: Hashable) -> tl.constexpr:
    """Wraps a value for a record of a kernel's arguments. Equal values get the same object.

    At each launch Triton compares these with those of its compiled kernels, which for distinct objects is slow.
    """
    return tl.constexpr(value)


def launch(kernel: Any, *, grid: tuple[int, ...], **arguments: Any) -> None:
    """Arguments go by name only. Kernels with an OVERLAP parameter are launched to overlap, where the GPU can."""
    mode = _mode.get()
    if mode == "skip":
        return
    if "OVERLAP" in kernel.arg_names:
        arguments |= {"OVERLAP": is_sm90_or_later(), "launch_pdl": is_sm90_or_later()}
    kernel.run(grid=grid, warmup=mode == "compile", **arguments)


@contextmanager
def compiling_together() -> Iterator[None]:
    """Inside it, a launch runs nothing and only starts compiling its kernel, on a pool of threads."""
    with _launches_only("compile"), ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
        yield


def launching_nothing() -> AbstractContextManager[None]:
    """Inside it, a launch neither runs nor compiles its kernel."""
    return _launches_only("skip")


@contextmanager
def _launches_only(mode: Literal["compile", "skip"]) -> Iterator[None]:
    before = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(before)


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
def drop_l1_cache(OVERLAP: tl.constexpr):
    """Lets a kernel read its inputs early with ordinary loads. That cache may still hold their old values."""
    if OVERLAP:
        tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.u32 $0, 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch(start, size):
    """Have the L2 cache fetch so many bytes, without waiting. It needs an sm_90, and multiples of 16 bytes."""
    tl.inline_asm_elementwise(
        """{ .reg .pred is_first_thread;
        mov.u32 $0, %tid.x;
        setp.eq.u32 is_first_thread, $0, 0;
        @is_first_thread cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=&r,l,r", [start.to(tl.int64), tl.cast(size, tl.int32)], dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
