"""Serves `POST /v1/systemone` for a server that has both a language model and a Clef model, whose bodies differ."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict

from ...http.route import JsonRoute, over_body, validated
from ...serving.catalog import service_or_default
from . import clef, systemone

router = APIRouter(route_class=JsonRoute)


class EitherRequest(BaseModel):
    """The other fields are checked once `model` has said which kind of model answers."""

    model_config = ConfigDict(extra="allow")

    model: str


@router.post("/v1/systemone")
async def either(body: EitherRequest, request: Request) -> systemone.Answers:
    """Answers from a Clef model's own head, or from a language model's likelihoods."""
    fields = dict(body)
    if service_or_default(request, body.model).has_decision_head:
        for_clef = await over_body(request, lambda: validated(clef.ClefRequest, fields))
        return await clef.systemone(for_clef, request)
    for_language_model = await over_body(request, lambda: validated(systemone.SystemOneRequest, fields))
    return await systemone.systemone(for_language_model, request)
