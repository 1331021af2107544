"""An LLM inference engine that speaks tokens: paged KV cache, continuous batching, Triton kernels."""

import os
from typing import TYPE_CHECKING, Any

from .api import EngineConfig, Request, RequestError, Sampling, SetupError, Update

if TYPE_CHECKING:
    from .engine import Engine

__all__ = ["Engine", "EngineConfig", "Request", "RequestError", "Sampling", "SetupError", "Update"]

# Read when torch loads. By default its idle CPU threads spin 30 times as long, and beside any other busy process that
# starves the thread they wait for: on two cores, two workers of a 360M model had not loaded after 90 s.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def __getattr__(name: str) -> Any:
    """`Engine` loads torch, so it is imported on first use."""
    if name == "Engine":
        from .engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
