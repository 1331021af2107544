"""OpenAI's `POST /v1/completions`."""

import asyncio
from typing import Annotated, Literal, NotRequired

from fastapi import APIRouter, Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from paged_common.tokenizer import Tokenizer
from paged_inference_engine.api import Count, Logprob, RequestError

from ..choice import Event
from ..http.output import STREAMS, EventStream, json_response
from ..service import service_for
from .fields import GenerationFields, Items, TokenIds
from .openai import ChoiceFields, Envelope, Usage, envelope, stream_choices, token_text, usage_of

MAX_COMPLETIONS = 1024  # prompts times n

router = APIRouter()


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


class Completion(Envelope):
    choices: list[CompletionChoice]
    usage: Usage


@router.post("/v1/completions", response_model=Completion, responses=STREAMS)
async def completions(body: CompletionRequest, request: Request) -> Response:
    """OpenAI's completions. The choices of prompt `i` have the indexes from `i * n`."""
    service, prompts = service_for(request, body.model), body.prompts()
    if body.best_of > body.n:
        raise RequestError("best_of above n is not supported: ask for n choices with logprobs, and pick", "best_of")
    if len(prompts) * body.n > MAX_COMPLETIONS:
        raise RequestError(f"n times the number of prompts is above {MAX_COMPLETIONS}", "n")
    controls = body.controls(body.n, max_tokens=body.max_tokens)
    score_from = 1 if body.echo and body.logprobs is not None else None
    generation, tokens = await service.complete(request, prompts, controls, body.output(), score_from)

    echoes = [""] * len(prompts)
    if body.echo:
        decode = service.tokenizer.decode
        echoes = await asyncio.to_thread(lambda: [p if isinstance(p, str) else decode(p) for p in prompts])
    writers = [
        _Writer(body, service.tokenizer, prompt, echo)
        for prompt, echo in zip(tokens, echoes, strict=True)
        for _ in range(body.n)
    ]
    head = envelope(f"cmpl-{request.scope['request_id']}", "text_completion", service.name)

    def choice_of(event: Event) -> CompletionChoice | None:
        return writers[event.index].write(event)

    def usage() -> Usage:
        return usage_of(generation, body.n)

    def whole(events: list[Event]) -> Response:
        return json_response({**head, "choices": list(filter(None, map(choice_of, events))), "usage": usage()})

    if body.stream:
        return EventStream(stream_choices(generation, head, body.stream_options, (), choice_of, usage))
    events = list(await generation.collect())
    return whole(events) if body.logprobs is None else await asyncio.to_thread(whole, events)


class _Writer:
    """One choice's events as chunks. The echoed prompt and its scores go out with the first new token."""

    def __init__(self, body: CompletionRequest, tokenizer: Tokenizer, prompt: list[int], echo: str) -> None:
        self._body, self._tokenizer, self._prompt, self._echo = body, tokenizer, prompt, echo
        self._scores: list[Logprob | None] = [None]  # nothing predicts the first token
        self._opened = False
        self._offset = 0  # of the next token, in characters of this choice's text

    def write(self, event: Event) -> CompletionChoice | None:
        body, first = self._body, not self._opened
        tokens, logprobs = event.tokens, [*(event.logprobs or ())]
        if event.scored:
            self._scores += logprobs
            tokens, logprobs = [], []
        if not (event.text or event.finish or logprobs or (tokens and body.return_token_ids)):
            return None
        self._opened = True
        text = self._echo + event.text if first else event.text
        choice = CompletionChoice(index=event.index, text=text, logprobs=None, finish_reason=event.finish)
        if body.return_token_ids:
            choice["token_ids"] = tokens
            if first:
                choice["prompt_token_ids"] = self._prompt
        if body.logprobs is not None and body.echo and first:
            self._offset = len(self._echo) - sum(map(self._width, self._prompt))  # a BOS lies before the text
            choice["logprobs"] = self._logprobs(self._prompt + tokens, [*self._scores, *logprobs], len(self._prompt))
        elif body.logprobs is not None:
            choice["logprobs"] = self._logprobs(tokens, [*logprobs])
        return choice

    def _logprobs(self, tokens: list[int], logprobs: list[Logprob | None], echoed: int = 0) -> CompletionLogprobs:
        """The first `echoed` tokens are the prompt's, whose text keeps its special tokens."""
        skipped = self._tokenizer.special_ids if self._body.skip_special_tokens else frozenset()
        table = CompletionLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        for index, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True)):
            top: dict[str, float] = {}
            for rival, value in (*logprob.top, (token, logprob.value)) if logprob else ():
                top.setdefault(token_text(self._tokenizer, rival), value)  # of two spelt alike, keep the likelier
            table["tokens"].append(token_text(self._tokenizer, token))
            table["token_logprobs"].append(logprob.value if logprob else None)
            table["top_logprobs"].append(top or None)
            table["text_offset"].append(max(self._offset, 0))
            if index < echoed or token not in skipped:
                self._offset += self._width(token)
        return table

    def _width(self, token: int) -> int:
        """The characters that start in a token."""
        return sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))
