"""What `LLM.generate` and `LLM.rerank` return."""

from dataclasses import dataclass
from typing import Literal

from paged_inference_engine.api import Logprob

FinishReason = Literal["stop", "length", "tool_calls", "error"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # This is JSON, which is unfinished if the reply ended with "length".


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """Holds one of a prompt's `n` replies."""

    text: str  # The thought and the calls are left out of it.
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[int]  # These are all that were generated, the end token included.
    logprobs: list[Logprob] | None  # There is one for each token.
    finish_reason: FinishReason
    error: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # This many of the prompt's tokens were cached.
    completion_tokens: int  # This is the sum over all choices.


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """Holds all that one prompt gave."""

    choices: list[Completion]
    prompt_tokens: list[int]
    prompt_logprobs: list[Logprob | None] | None  # The first is None, since nothing predicts that token.
    usage: Usage

    @property
    def text(self) -> str:
        """Returns the text of the first choice."""
        return self.choices[0].text


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranked:
    index: int  # This is its place among the documents that were given.
    score: float
    document: str
