"""OpenAI's APIs have these in common: choices, usage, logprobs and the frame of a stream."""

import time
from collections.abc import AsyncIterator, Callable, Iterable
from itertools import chain
from typing import Any, NotRequired, Self

from pydantic import Field, model_validator
from typing_extensions import TypedDict

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import LOGPROBS_CEILING, Logprob, RequestError

from ...generations.choice import Event
from ...generations.generation import Generation
from ...generations.logprobs import with_alternatives
from ...http.output import DONE, data
from ...http.pieces import Pieces, lazy
from ...serving.service import Service
from ..shared.body import Body
from ..shared.fields import MAX_CHOICES


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoiceFields(Body):
    stream: bool = False
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = Field(None, description="Logprobs name each token as `token_id:ID`.")
    prompt_logprobs: int | None = Field(None, ge=0, le=LOGPROBS_CEILING, description="Alternatives for each token.")

    @model_validator(mode="after")
    def _scores_are_not_streamed(self) -> Self:
        if self.prompt_logprobs is not None and self.stream:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        return self

    def names_tokens_by_id(self, service: Service) -> bool:
        asked = self.return_tokens_as_token_ids
        return service.names_tokens_by_id if asked is None else asked


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: NotRequired[dict[str, int]]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str | None


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: NotRequired[list["TokenLogprob"]]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int  # The likeliest token has rank 1.
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


def envelopes(id: str, object: str, model: str, generation: Generation) -> Callable[[], Envelope]:
    """Returns a function that writes the envelope, since the weights are not known while a request is queued."""
    created = int(time.time())
    return lambda: {
        "id": id,
        "object": object,
        "created": created,
        "model": model,
        "system_fingerprint": generation.weights or None,
    }


def usage_of(generation: Generation, n: int = 1) -> Usage:
    """Counts a request's tokens. A prompt counts once, however many choices it has."""
    prompt = sum(choice.prompt_tokens for choice in generation.choices[::n])
    cached = sum(choice.cached_tokens for choice in generation.choices[::n])
    completion = sum(choice.completion_tokens for choice in generation.choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


async def stream_choices(
    generation: Generation,
    envelope: Callable[[], Envelope],
    options: StreamOptions,
    opening: Iterable[dict[str, Any]],
    choice_of: Callable[[Event], object | None],
    usage: Callable[[], Usage],
) -> AsyncIterator[Pieces]:
    """Yields a chunk for each choice that has news. All that are ready go out in one write.

    The `opening` chunks wait for the first news, since until then the request may still move to other weights.
    """

    def running_usage() -> dict[str, Usage | None]:
        if not options.include_usage:
            return {}
        return {"usage": usage() if options.continuous_usage_stats else None}

    async for events in generation:
        chunks: list[dict[str, Any]] = [{"choices": [choice]} for event in events if (choice := choice_of(event))]
        if events and opening:
            chunks = [*opening, *chunks]
            opening = ()
        head = envelope()
        tail = running_usage()
        yield chain.from_iterable(data({**head, **chunk, **tail}) for chunk in chunks)
    last_chunk = data({**envelope(), "choices": [], "usage": usage()}) if options.include_usage else ()
    yield [*last_chunk, DONE]


def token_text(tokenizer: Tokenizer, token: int, by_id: bool = False) -> str:
    """Spells a token. Part of a character is spelt as OpenAI does, which keeps such tokens apart."""
    if by_id:
        return f"token_id:{token}"
    raw = tokenizer.token_bytes(token)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def token_logprobs(
    tokenizer: Tokenizer, tokens: Iterable[int], logprobs: Iterable[Logprob] | None, by_id: bool = False
) -> list[TokenLogprob]:
    """Returns logprobs in the shape that chat and the Responses API use. The list is `lazy`."""

    def entry(token: int, value: float) -> TokenLogprob:
        text = token_text(tokenizer, token, by_id)
        return {"token": text, "logprob": value, "bytes": list(tokenizer.token_bytes(token))}

    def with_top(token: int, logprob: Logprob) -> TokenLogprob:
        return {**entry(token, logprob.value), "top_logprobs": [entry(*alternative) for alternative in logprob.top]}

    return lazy(map(with_top, tokens, logprobs or ()))


def prompt_logprobs(
    tokenizer: Tokenizer, prompt: list[int], scores: Iterable[Logprob] | None, alternatives: int
) -> PromptLogprobs:
    """Returns a `lazy` list in vLLM's shape: for each position, its token and then the alternatives, by id.

    Nothing predicts the first token, so its entry is None.
    """

    def entry(token: int, value: float, rank: int) -> RankedLogprob:
        return {"logprob": value, "rank": rank, "decoded_token": token_text(tokenizer, token)}

    def position(token: int, logprob: Logprob) -> dict[int, RankedLogprob]:
        ranked = {id: entry(id, value, rank) for rank, (id, value) in enumerate(logprob.top, 1)}
        return {token: entry(token, logprob.value, logprob.rank)} | ranked

    return lazy(chain([None], map(position, prompt[1:], with_alternatives(scores, alternatives))))
