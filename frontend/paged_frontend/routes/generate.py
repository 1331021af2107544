"""Serves `POST /generate`, which takes a prompt and returns text."""

from collections.abc import AsyncIterator
from itertools import chain
from typing import Literal, NotRequired

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

from paged_inference_engine.api import Count

from ..generations.choice import Event
from ..http.output import DONE, STREAMS, EventStream, data, json_response
from ..http.pieces import Pieces
from ..http.route import JsonRoute
from ..serving.catalog import service_for
from .openai.choices import TokenLogprob, Usage, token_logprobs, usage_of
from .shared.fields import GenerationFields, TokenIds

router = APIRouter(route_class=JsonRoute)


class GenerateRequest(GenerationFields):
    prompt: str | TokenIds
    max_tokens: Count = 256


class GeneratedText(TypedDict):
    text: str
    logprobs: NotRequired[list[TokenLogprob]]


class Outcome(TypedDict):
    finish_reason: Literal["stop", "length"] | None
    usage: Usage
    timings: dict[str, float]
    request_id: str
    system_fingerprint: str | None


class Generated(GeneratedText, Outcome):
    pass


@router.post("/generate", response_model=Generated, responses=STREAMS)
async def generate(body: GenerateRequest, request: Request) -> Response:
    """Continue a prompt as it is, with no chat template."""
    service = service_for(request, body.model)
    controls = body.controls(max_tokens=body.max_tokens)
    generation, _ = await service.complete(request, [body.prompt], controls, body.output())

    def text_of(event: Event) -> GeneratedText:
        if body.logprobs is None:
            return {"text": event.text}
        return {"text": event.text, "logprobs": token_logprobs(service.tokenizer, event.tokens, event.logprobs)}

    def outcome_of(event: Event) -> Outcome:
        return Outcome(
            finish_reason=event.finish,
            usage=usage_of(generation),
            timings=generation.timings(),
            request_id=generation.request_id,
            system_fingerprint=generation.weights or None,
        )

    async def stream() -> AsyncIterator[Pieces]:
        async for events in generation:
            texts = [data(text_of(event)) for event in events if event.text or event.logprobs]
            outcomes = [[*data(outcome_of(event)), DONE] for event in events if event.finish]
            yield chain(*texts, *outcomes)

    if body.stream:
        return EventStream(stream())
    (event,) = await generation.collect()
    return json_response({**text_of(event), **outcome_of(event)})
