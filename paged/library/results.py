"""What `LLM.generate` and `LLM.rerank` return."""

from dataclasses import dataclass
from typing import Literal

from paged_inference_engine.api import Logprob

FinishReason = Literal["stop", "length", "tool_calls", "error"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, which is unfinished if the reply ended with "length"


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """One of a prompt's `n` replies."""

    text: str  # with no thought and no calls
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[int]  # all that were generated, the end token included
    logprobs: list[Logprob] | None  # one for each of them
    finish_reason: FinishReason
    error: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt
    completion_tokens: int  # of all choices


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """All that one prompt gave."""

    choices: list[Completion]
    prompt_tokens: list[int]
    prompt_logprobs: list[Logprob | None] | None  # nothing predicts the first token
    usage: Usage

    @property
    def text(self) -> str:
        """Of the first choice."""
        return self.choices[0].text


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranked:
    index: int  # among the documents that were given
    score: float
    document: str
