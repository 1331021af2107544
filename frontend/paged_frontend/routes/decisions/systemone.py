"""Serves TypeSafe's `POST /v1/systemone`: typed questions about one state, answered with probabilities."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Request
from pydantic import Field
from typing_extensions import TypedDict

from paged_inference_engine.api import RequestError

from ...decisions.readout import YES_OR_NO, Question
from ...http.errors import ApiError
from ...http.route import JsonRoute, over_body
from ...jobs.long_text import check_written_size
from ...serving.catalog import SYSTEM_ONE_NAMES, service_or_default
from ..shared.body import Body, JsonObject
from ..shared.fields import Priority

MAX_QUESTIONS = 256
MAX_OPTIONS = 255
MAX_LEVELS = 10

router = APIRouter(route_class=JsonRoute)

T = TypeVar("T")
Content = str | JsonObject | list[Any]


class NoulAnswer(TypedDict):
    type: Literal["noul"]
    noul: float


class ChoiceAnswer(TypedDict):
    type: Literal["choice"]
    choice: str
    confidence: float
    probabilities: dict[str, float]


class ScoreAnswer(TypedDict):
    type: Literal["score"]
    score: float
    confidence: float
    probabilities: dict[str, float]
    legend: JsonObject


class NoulCriteria(Body):
    true: Content = ""
    false: Content = ""


class Noul(Body):
    type: Literal["noul"]
    instructions: Content = ""
    criteria: NoulCriteria = NoulCriteria()

    def question(self, param: str) -> Question:
        meanings = {"Yes": self.criteria.true, "No": self.criteria.false}
        if not (self.instructions or any(meanings.values())):
            raise RequestError(f"{param} needs instructions, or a description in criteria", param)
        notes = [f"{word} means: {_text(meaning)}." for word, meaning in meanings.items() if meaning]
        text = " ".join([_text(self.instructions or "Which is it?"), YES_OR_NO, *notes])
        return Question(text, list(meanings), discount_prior=False)  # With no state, the answer leans to No.

    def answer(self, probabilities: list[float]) -> NoulAnswer:
        return {"type": "noul", "noul": probabilities[0]}


class Selection(Body):
    type: Literal["choice"]
    instructions: Content = ""
    criteria: dict[str, Content | None] = Field(min_length=1, fail_fast=True)

    def question(self, param: str) -> Question:
        if len(self.criteria) > MAX_OPTIONS:
            raise RequestError(f"{param} has more than {MAX_OPTIONS} options", param)
        options = [_text(description or name) for name, description in self.criteria.items()]
        return Question(_text(self.instructions or "What describes the text?"), options, discount_prior=True)

    def answer(self, probabilities: list[float]) -> ChoiceAnswer:
        chance = 1 / len(probabilities)
        by_name = dict(zip(self.criteria, probabilities, strict=True))
        confidence = max(0, (max(probabilities) - chance) / (1 - chance)) if len(probabilities) > 1 else 1
        choice = max(by_name, key=by_name.__getitem__)
        return {"type": "choice", "choice": choice, "confidence": confidence, "probabilities": by_name}


class Score(Body):
    type: Literal["score"]
    instructions: Content = ""
    criteria: list[Content] = Field(min_length=1, fail_fast=True)

    def question(self, param: str) -> Question:
        if len(self.criteria) > MAX_LEVELS:
            raise RequestError(f"{param} has more than {MAX_LEVELS} levels", param)
        levels = list(map(_text, self.criteria))
        return Question(_text(self.instructions or "What describes the text?"), levels, discount_prior=True)

    def answer(self, probabilities: list[float]) -> ScoreAnswer:
        levels = range(len(probabilities))
        likeliest = probabilities.index(max(probabilities))
        middle = (len(probabilities) - 1) / 2
        spread = sum(probabilities[level] * abs(level - likeliest) for level in levels)
        even_spread = sum(abs(level - middle) for level in levels) / len(probabilities)
        return {
            "type": "score",
            "score": sum(level * probabilities[level] for level in levels),
            "confidence": max(0, 1 - spread / even_spread) if len(probabilities) > 1 else 1,
            "probabilities": {str(level): probabilities[level] for level in levels},
            "legend": {str(level): self.criteria[level] for level in levels},
        }


class Box(Body):
    """A box question is refused, since nothing here can place a box in an image."""

    type: Literal["box"]


class SystemOneRequest(Body):
    REFUSED = dict.fromkeys(("assets", "images", "videos"), "only a Clef model takes more than text here")

    model: str
    state: Content
    priority: Priority = 0
    questions: dict[str, Annotated[Noul | Selection | Score | Box, Field(discriminator="type")]] = Field(
        min_length=1, fail_fast=True
    )


class Answers(TypedDict):
    model: str
    usage: dict[str, int]
    answers: dict[str, NoulAnswer | ChoiceAnswer | ScoreAnswer]


@router.post("/v1/systemone")
async def systemone(body: SystemOneRequest, request: Request) -> Answers:
    """Answers from the served model's likelihoods, which are not calibrated."""
    service = service_or_default(request, body.model)
    if body.model not in (*SYSTEM_ONE_NAMES, *service.names, service.name):
        raise ApiError(400, f"the model {body.model[:200]!r} is not served here: use {service.name!r}", "model")
    if len(body.questions) > MAX_QUESTIONS:
        raise RequestError(f"questions has more than {MAX_QUESTIONS} entries", "questions")
    asked = without_boxes(body.questions)

    def worded() -> tuple[str, list[Question]]:
        return _text(body.state), [question.question(f"questions.{id[:200]}") for id, question in asked.items()]

    state, questions = await over_body(request, worded)
    results, tokens = await request.app.state.readout.ask(service, request, state, questions, body.priority)
    answers = {id: question.answer(result) for (id, question), result in zip(asked.items(), results, strict=True)}
    return {"model": service.name, "usage": {"input_tokens": tokens, "output_tokens": 0}, "answers": answers}


def without_boxes(questions: Mapping[str, T | Box]) -> dict[str, T]:
    asked = {id: question for id, question in questions.items() if not isinstance(question, Box)}
    if len(asked) < len(questions):
        raise RequestError("box questions are not supported: ask a noul, choice or score question", "questions")
    return asked


def _text(content: Content) -> str:
    check_written_size(content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
