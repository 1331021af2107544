"""paged-serving: an LLM server whose streams outlive their workers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .llm import LLM

__all__ = ["LLM"]


def __getattr__(name: str) -> Any:
    """`LLM` loads torch, which the command line and the frontend must not, so it is imported on first use."""
    if name == "LLM":
        from .llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
