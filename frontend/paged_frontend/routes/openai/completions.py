"""Serves OpenAI's `POST /v1/completions`."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import accumulate, chain
from typing import Annotated, Literal, NamedTuple, NotRequired

from fastapi import APIRouter, Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import Count, Logprob, RequestError

from ...generations.choice import Event
from ...generations.logprobs import Logprobs, with_alternatives
from ...http.output import STREAMS, EventStream, json_response
from ...http.pieces import lazy
from ...http.route import JsonRoute
from ...serving.catalog import service_for
from ...serving.service import Service
from ...threads.cancellation import in_thread
from ..shared.body import Items
from ..shared.fields import GenerationFields, TokenIds
from .choices import (
    ChoiceFields,
    Envelope,
    PromptLogprobs,
    Usage,
    envelopes,
    prompt_logprobs,
    stream_choices,
    token_text,
    usage_of,
)

MAX_COMPLETIONS = 1024  # prompts times n

router = APIRouter(route_class=JsonRoute)


class CompletionRequest(GenerationFields, ChoiceFields):
    REFUSED = {"suffix": "put the model's own fill-in tokens in the prompt"}

    prompt: str | TokenIds | Annotated[Items[str | TokenIds], Field(max_length=MAX_COMPLETIONS)]
    max_tokens: Count = 16
    echo: bool = False
    best_of: int = Field(1, ge=0, description="Refused if above n.")

    def prompts(self) -> list[str | list[int]]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt if several else [self.prompt]  # type: ignore[return-value, list-item]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class Completion(Envelope):
    choices: list[CompletionChoice]
    usage: Usage


@router.post("/v1/completions", response_model=Completion, responses=STREAMS)
async def completions(body: CompletionRequest, request: Request) -> Response:
    """Answers in OpenAI's completions API. The choices of prompt `i` have the indexes from `i * n`."""
    service = service_for(request, body.model)
    prompts = body.prompts()
    if body.best_of > body.n:
        raise RequestError("best_of above n is not supported: ask for n choices with logprobs, and pick", "best_of")
    if len(prompts) * body.n > MAX_COMPLETIONS:
        raise RequestError(f"n times the number of prompts is above {MAX_COMPLETIONS}", "n")
    controls = body.controls(
        body.n,
        echo_logprobs=body.echo and body.logprobs is not None,
        prompt_logprobs=body.prompt_logprobs,
        max_tokens=body.max_tokens,
    )
    generation, tokens = await service.complete(request, prompts, controls, body.output())

    echoes = [_Echo("", 0)] * len(prompts)
    if body.echo:
        echo_of = partial(_echo, service.tokenizer, truncated=bool(body.truncate_prompt_tokens))
        echoes = await in_thread(lambda: list(map(echo_of, prompts, tokens)))
    writers = [
        _Writer(body, service, prompt=prompt, echo=echo)
        for prompt, echo in zip(tokens, echoes, strict=True)
        for _ in range(body.n)
    ]
    envelope = envelopes(f"cmpl-{request.scope['request_id']}", "text_completion", service.name, generation)

    def choice_of(event: Event) -> CompletionChoice | None:
        return writers[event.index].write(event)

    def usage() -> Usage:
        return usage_of(generation, body.n)

    if body.stream:
        chunks = stream_choices(generation, envelope, body.stream_options, opening=(), choice_of=choice_of, usage=usage)
        return EventStream(chunks)
    choices = lazy(filter(None, map(choice_of, await generation.collect())), at_once=1)
    return json_response({**envelope(), "choices": choices, "usage": usage()})


class _Echo(NamedTuple):
    text: str
    start: int  # the offset of its first token: a BOS lies before the text


def _echo(tokenizer: Tokenizer, prompt: str | list[int], tokens: list[int], truncated: bool) -> _Echo:
    if isinstance(prompt, str):
        text = tokenizer.decode(tokens, skip_special_tokens=True) if truncated else prompt
    else:
        text = tokenizer.decode(tokens)
    return _Echo(text, len(text) - sum(_width(tokenizer.token_bytes(token)) for token in tokens))


class _Writer:
    """Writes one choice's events as chunks. The echoed prompt and its scores go out with the first new token."""

    def __init__(self, body: CompletionRequest, service: Service, prompt: list[int], echo: _Echo) -> None:
        self._body = body
        self._tokenizer = service.tokenizer
        self._by_id = body.names_tokens_by_id(service)
        self._prompt = prompt
        self._echo = echo.text
        self._unwritten: list[Logprobs] = []
        self._scores: Logprobs | None = None  # of the prompt
        self._opened = False
        self._offset = echo.start  # of the next token, in characters of this choice's text

    def write(self, event: Event) -> CompletionChoice | None:
        body = self._body
        first = not self._opened
        tokens = [] if event.scored else event.tokens
        if event.scored:
            self._scores = event.logprobs
        if event.logprobs and body.logprobs is not None and (body.echo or not event.scored):
            self._unwritten.append(event.logprobs)
        shows_tokens = tokens and (event.logprobs or body.return_token_ids)
        if not (event.text or event.finish or shows_tokens):
            return None
        self._opened = True
        text = self._echo + event.text if first else event.text
        choice = CompletionChoice(index=event.index, text=text, logprobs=None, finish_reason=event.finish)
        if body.return_token_ids:
            choice["token_ids"] = tokens
            if first:
                choice["prompt_token_ids"] = self._prompt
        if body.logprobs is not None:
            choice["logprobs"] = self._table(self._prompt if body.echo and first else [], tokens)
        if body.prompt_logprobs is not None:
            scores = prompt_logprobs(self._tokenizer, self._prompt, self._scores, body.prompt_logprobs)
            choice["prompt_logprobs"] = scores
        return choice

    def _table(self, echoed: list[int], new: list[int]) -> CompletionLogprobs:
        """Returns the logprobs of these tokens as a table, whose columns are `lazy`."""
        tokens = echoed + new
        parts = self._unwritten
        self._unwritten = []

        def logprobs() -> Iterator[Logprob | None]:
            known = with_alternatives(chain(*parts), self._body.logprobs or 0)
            return chain([None] if echoed else [], known)  # nothing predicts a prompt's first token

        return CompletionLogprobs(
            tokens=lazy(token_text(self._tokenizer, token, self._by_id) for token in tokens),
            token_logprobs=lazy(logprob.value if logprob else None for logprob in logprobs()),
            top_logprobs=lazy(map(self._top, tokens, logprobs())),
            text_offset=lazy(max(offset, 0) for offset in self._offsets(echoed, new)),
        )

    def _top(self, token: int, logprob: Logprob | None) -> dict[str, float] | None:
        if logprob is None:
            return None
        top: dict[str, float] = {}
        for id, value in *logprob.top, (token, logprob.value):
            text = token_text(self._tokenizer, id, self._by_id)
            top.setdefault(text, value)  # of two that are spelt alike, keep the likelier
        return top

    def _offsets(self, echoed: list[int], new: list[int]) -> list[int]:
        """Returns where each token starts in the text. An echoed prompt's text keeps its special tokens."""
        skipped = self._tokenizer.special_ids if self._body.skip_special_tokens else frozenset()
        spell = self._tokenizer.token_bytes
        written = chain(map(spell, echoed), (b"" if token in skipped else spell(token) for token in new))
        *offsets, self._offset = accumulate(map(_width, written), initial=self._offset)
        return offsets


@cache
def _width(token: bytes) -> int:
    """Counts the characters that start in a token's bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in token)
