"""Runs blocking work in a thread, and stops it when the task that awaits it is cancelled.

Python cannot interrupt a thread, so work whose length depends on the request calls `check_cancelled` as it goes.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_cancelled: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancelled", default=None)


class WorkCancelled(BaseException):
    """Nobody waits for this work any more. It is no `Exception`, so no handler mistakes it for bad input."""


async def in_thread(work: Callable[..., T], *arguments: Any, executor: Executor | None = None) -> T:
    """Returns `work(*arguments)`. The gate cancels a request's task when its client leaves, which ends the work."""
    cancelled = threading.Event()
    context = contextvars.copy_context()
    context.run(_cancelled.set, cancelled)
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, partial(context.run, work, *arguments))
    except asyncio.CancelledError:
        cancelled.set()
        raise


def check_cancelled() -> None:
    """Raises `WorkCancelled` if this thread's work has been given up. It does nothing outside `in_thread`."""
    cancelled = _cancelled.get()
    if cancelled is not None and cancelled.is_set():
        raise WorkCancelled
