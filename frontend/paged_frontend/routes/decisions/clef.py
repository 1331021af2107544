"""Serves `POST /v1/systemone` for a Clef model, and answers as Cloudflare's own code does."""

from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from paged_inference_engine.api import RequestError, Sampling

from ...chat.images import ImageSource
from ...decisions.clef_prompt import SchemaField, clef_opening, clef_prompt
from ...generations.choice import Job
from ...generations.generation import Terms
from ...http.route import JsonRoute, over_body
from ...jobs.maker import MAX_TOKENIZED
from ...jobs.placed_images import place_images
from ...pooling.values import softmax
from ...serving.catalog import service_or_default
from ...threads.cancellation import in_thread
from ..shared.body import Body, Items, JsonObject
from ..shared.fields import Priority, TruncateTo
from .systemone import Answers, Box, ChoiceAnswer, NoulAnswer, ScoreAnswer, without_boxes

DECIMALS = 4
MAX_OPTIONS = 2**14  # This is far more than fit in a prompt, and few enough to sort at once.
YES_AND_NO = {
    "true": "The proposition is true or the answer is yes.",
    "false": "The proposition is false or the answer is no.",
}

router = APIRouter(route_class=JsonRoute)

Probabilities = dict[str, float]  # by option id


class Noul(Body):
    type: Literal["noul"]
    instructions: Any = None
    criteria: JsonObject = {}

    @property
    def options(self) -> JsonObject:
        return {id: self.criteria.get(id, default) for id, default in YES_AND_NO.items()}

    def answer(self, probabilities: Probabilities) -> NoulAnswer:
        return {"type": "noul", "noul": round(probabilities["true"], DECIMALS)}


class Selection(Body):
    type: Literal["choice"]
    instructions: Any = None
    criteria: JsonObject = Field(min_length=1, max_length=MAX_OPTIONS)

    @property
    def options(self) -> JsonObject:
        return {name: self.criteria[name] for name in sorted(self.criteria)}

    def answer(self, probabilities: Probabilities) -> ChoiceAnswer:
        shown = {name: round(probabilities[name], DECIMALS) for name in self.criteria}
        choice = max(self.criteria, key=probabilities.__getitem__)
        return {"type": "choice", "choice": choice, "confidence": shown[choice], "probabilities": shown}


class Score(Body):
    type: Literal["score"]
    instructions: Any = None
    criteria: list[Any] = Field(min_length=1, max_length=MAX_OPTIONS)

    @property
    def options(self) -> JsonObject:
        return {str(level): description for level, description in enumerate(self.criteria)}

    def answer(self, probabilities: Probabilities) -> ScoreAnswer:
        shown = {level: round(each, DECIMALS) for level, each in probabilities.items()}
        return {
            "type": "score",
            "score": round(sum(int(level) * each for level, each in probabilities.items()), DECIMALS),
            "confidence": max(shown.values()),
            "legend": self.options,
            "probabilities": shown,
        }


class ClefRequest(Body):
    REFUSED = {
        "assets": "send a list of URLs or data URLs in images",
        "videos": "this server takes only text and images",
        "media_kwargs": "the server's --mm-processor-kwargs say how images are resized",
    }
    HARMLESS = {"assets": ({}, []), "media_kwargs": ({},)}
    NULLABLE = frozenset({"state"})

    model: str
    state: Any
    images: Items[str] = []  # Each is a URL or a data URL.
    priority: Priority = 0
    truncate_prompt_tokens: TruncateTo = None
    questions: dict[str, Annotated[Noul | Selection | Score | Box, Field(discriminator="type")]] = Field(
        min_length=1, fail_fast=True
    )

    def image_sources(self) -> dict[str, ImageSource]:
        urls = {f"images.{index}": url for index, url in enumerate(self.images)}
        return {place: ImageSource(place, {"type": "image_url", "image_url": url}) for place, url in urls.items()}


@router.post("/v1/systemone")
async def systemone(body: ClefRequest, request: Request) -> Answers:
    """Answers from the model's own head, which sees all the questions and options at once."""
    service = service_or_default(request, body.model)
    questions = without_boxes(body.questions)
    if "" in questions:
        raise RequestError("a question's id is empty, and this model reads the ids", "questions")
    context = service.pool.limits.context
    truncate_to = body.truncate_prompt_tokens
    read = await service.read_images(await over_body(request, body.image_sources)) if body.images else None
    images = list(read.by_mark.values()) if read else []

    def prepare() -> tuple[list[SchemaField], Job]:
        fields = [
            SchemaField(id=id, kind=each.type, instructions=each.instructions, options=each.options)
            for id, each in questions.items()
        ]
        encode = partial(service.jobs.encode, add_special_tokens=False, most=MAX_TOKENIZED if truncate_to else context)
        longest = context if truncate_to is None or truncate_to < 0 else min(truncate_to, context)
        opening = clef_opening(images, encode)
        tokens, pooling = clef_prompt(opening, body.state, fields, encode, longest=longest, may_cut=bool(truncate_to))
        placed = place_images(images, opening, read.token_id) if read else ()
        files = {image.digest: image.file for image in images}
        return fields, Job(tokens, Sampling(max_tokens=0), pooling=pooling, images=placed, files=files)

    fields, job = await in_thread(prepare)
    generation = await service.start(request, [job], Terms(priority=body.priority, streamed=False))
    await generation.collect()
    logits = iter(generation.choices[0].pooled)
    answers = {}
    for field in fields:
        probabilities = softmax(list(islice(logits, len(field.options))))
        answers[field.id] = questions[field.id].answer(dict(zip(field.options, probabilities, strict=True)))
    return {"model": body.model, "usage": {"input_tokens": len(job.tokens), "output_tokens": 0}, "answers": answers}
