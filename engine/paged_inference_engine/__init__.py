"""An LLM inference engine that speaks tokens: paged KV cache, continuous batching, Triton kernels."""

from typing import TYPE_CHECKING, Any

from .api import (
    Constraint,
    EngineConfig,
    Info,
    Limits,
    Logprob,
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
    "Constraint",
    "Engine",
    "EngineConfig",
    "Info",
    "Limits",
    "Logprob",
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
    """`Engine` loads torch, so it is imported on first use."""
    if name == "Engine":
        with brief_spinning():
            from .engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
