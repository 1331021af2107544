"""These records say what a request asks for, and what comes back."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Protocol, Self, get_args, runtime_checkable

from pydantic import BaseModel, ConfigDict, Field, model_validator

from .adapters import Adapter
from .errors import RequestError
from .images import Image

MAX_TOP_LOGPROBS = 20  # This is OpenAI's limit on alternatives, and a server's unless --max-logprobs changes it.
LOGPROBS_CEILING = 1024  # The engine reports no more alternatives than this.
MAX_LISTED_TOKENS = 1024  # One request's logit_bias may have so many entries, and so may its stop_token_ids.

Count = Annotated[int, Field(ge=0, lt=2**31)]
TokenId = Count
Finish = Literal["stop", "length", "error"]
# A request is at fault if its constraint gives up. The model is at fault if it computes NaN or an infinity.
Fault = Literal["request", "model"]
# Raw values are the model's own. Processed ones are those that a token was drawn from, so a given token has none.
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
QuestionKind = Literal["noul", "choice", "score"]
QUESTION_KINDS = get_args(QuestionKind)  # This is the order in which Clef's head knows them.


class Sampling(BaseModel):
    """Says how one request chooses its tokens and when it stops."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: Count | None = None  # None runs to the end of the context, and 0 only scores the prompt.
    min_tokens: Count = 0
    temperature: float = Field(1.0, ge=0, le=1e6)  # 0 is greedy.
    top_k: int = Field(0, ge=-1, lt=2**63)  # 0 and -1 mean no limit.
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=1e-6, le=1e6)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_LISTED_TOKENS)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop_token_ids: tuple[TokenId, ...] = Field((), max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False  # The model's own end tokens then do not stop it, but stop_token_ids still do.
    logprobs: int | None = Field(None, ge=0, le=LOGPROBS_CEILING)  # It counts the alternatives to report.
    logprobs_mode: LogprobsMode = "raw_logprobs"
    cache_salt: str = Field("", max_length=1024)  # Only requests with the same salt share cached blocks.
    use_prefix_cache: bool = True

    @model_validator(mode="after")
    def _min_within_max(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})", "min_tokens")
        return self


_DEFAULT_SAMPLING = Sampling()


class Constraint(Protocol):
    """Limits which tokens may come next. A `RequestError` from either method ends that request alone."""

    def mask(self) -> bytes | None:
        """Returns the allowed tokens, as bit `t % 8` of byte `t // 8` for token `t`. Missing bytes allow nothing.

        None allows every token, and costs the step nothing.
        """

    def advance(self, token: int) -> bool:
        """Accepts a sampled token. True means that it was an end token and the output is complete."""


@runtime_checkable
class Lookahead(Constraint, Protocol):
    """A constraint with these methods can check drafts. A request with any other constraint gets no drafts."""

    def try_draft(self, token: int) -> bool:
        """Advances on trial by a token that its mask allows, or returns False to look no further. It never raises."""

    def drop_drafts(self) -> None:
        """Goes back to where it was before its first draft. It never raises."""


@dataclass(frozen=True, slots=True)
class Question:
    """Says where a question's words are in a prompt. Each place is its first position, and the one after its last."""

    kind: QuestionKind
    wording: tuple[Count, Count]
    options: list[tuple[Count, Count]]


@dataclass(frozen=True, slots=True)
class Questions:
    """Asks a decision model for a logit for each option of each question, in order."""

    questions: list[Question]
    state_end: Count  # The tokens before this are worth caching for other questions.

    def check(self, prompt_len: int) -> None:
        places = [place for question in self.questions for place in (question.wording, *question.options)]
        if not (self.questions and all(question.options for question in self.questions)):
            raise RequestError("there must be a question, and each must have an option", "pooling")
        if self.state_end < 0:
            raise RequestError("the state cannot end before the prompt starts", "pooling")
        ends = [self.state_end, *(end for _, end in places)]
        if not all(before <= start < end <= prompt_len for before, (start, end) in zip(ends, places, strict=False)):
            raise RequestError("questions and options must follow the state in order, and none be empty", "pooling")


@dataclass(frozen=True, slots=True)
class PoolingParams:
    """Asks an embedding model for a prompt's vector, before it is normalised, or a scoring model for its logits."""

    skipped: Count = 0  # So many leading tokens are read but not pooled.
    second_text: Count | None = None  # A pair's second text starts at this position. BERT marks its tokens.

    def check(self, prompt_len: int) -> None:
        if not 0 <= self.skipped < prompt_len:
            raise RequestError(f"no token is left to pool: {self.skipped} of {prompt_len} are skipped", "pooling")
        if self.second_text is not None and not 0 <= self.second_text <= prompt_len:
            raise RequestError("the second text must start inside the prompt", "pooling")


Pooling = Questions | PoolingParams


@dataclass(frozen=True, slots=True)
class Request:
    """A request never changes. To continue one that was interrupted, put its output after the prompt in `tokens`."""

    id: str
    tokens: list[int]
    sampling: Sampling = _DEFAULT_SAMPLING
    prompt_len: int | None = None  # None means that all of `tokens` is the prompt.
    score_from: int | None = None  # The given tokens from this position on get logprobs too. It is at least 1.
    constraint: Constraint | None = None  # It has already advanced over tokens[prompt_len:].
    pooling: Pooling | None = None  # A model that generates nothing needs this, with max_tokens=0.
    adapter: str | Adapter | None = None  # A name refers to a LoRA adapter that the engine was loaded with.
    images: tuple[Image, ...] = ()  # These are in the prompt, in order.


class Logprob(NamedTuple):
    """Holds a token's logprob, or its logit if the request's `logprobs_mode` says so. Every value is finite."""

    value: float
    top: list[tuple[int, float]]  # Each is a token and its logprob. The likeliest comes first.
    rank: int  # So many tokens are at least as likely as this one, itself included.


class Update(NamedTuple):
    """Holds news of one request, whose updates cover consecutive positions from `score_from` or else `len(tokens)`.

    The first has no tokens and says that the request has left the queue. Any other holds either scored tokens
    that the request gave or new ones, never both. With finish "stop", the last token is the one that stopped it.
    """

    id: str
    index: int  # type: ignore[assignment]  # This is the position of tokens[0], counted from the prompt's start.
    tokens: list[int]
    logprobs: list[Logprob] | None = None
    finish: Finish | None = None
    cached: int = 0  # The first update counts the prompt tokens that came from the prefix cache.
    error: str | None = None  # With finish "error", this says what went wrong.
    pooled: list[float] | None = None  # The update that finishes a request with `pooling` has its result.
    fault: Fault | None = None  # With finish "error", this says whose fault it was.
