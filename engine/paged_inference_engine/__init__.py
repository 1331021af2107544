"""This LLM inference engine speaks tokens. It has a paged KV cache, continuous batching and Triton kernels."""

from typing import TYPE_CHECKING, Any

from .api import (
    Adapter,
    Constraint,
    EngineConfig,
    HostMemory,
    Image,
    Info,
    Limits,
    Logprob,
    Pixels,
    PoolingParams,
    PromptTooLong,
    Question,
    Questions,
    Request,
    RequestError,
    Sampling,
    SetupError,
    Stats,
    Update,
)
from .machine.spinning import brief_spinning

if TYPE_CHECKING:
    from .engine import Engine

__all__ = [
    "Adapter",
    "Constraint",
    "Engine",
    "EngineConfig",
    "HostMemory",
    "Image",
    "Info",
    "Limits",
    "Logprob",
    "Pixels",
    "PoolingParams",
    "PromptTooLong",
    "Question",
    "Questions",
    "Request",
    "RequestError",
    "Sampling",
    "SetupError",
    "Stats",
    "Update",
]


def __getattr__(name: str) -> Any:
    """Imports `Engine` on first use, because it loads torch."""
    if name == "Engine":
        with brief_spinning():
            from .engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
