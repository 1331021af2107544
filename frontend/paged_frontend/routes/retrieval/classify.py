"""Serves vLLM's `POST /classify`."""

import time
from typing import Literal

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

from ...http.output import json_response
from ...http.pieces import lazy
from ...http.route import JsonRoute
from ...pooling import work
from ...pooling.jobs import PoolingMaker
from ...serving.catalog import service_for
from .fields import Inputs, PoolingUsage, TextFields, listed, usage

router = APIRouter(route_class=JsonRoute)


class ClassifyRequest(TextFields):
    input: Inputs

    def classify(self, maker: PoolingMaker) -> work.Work[list[list[float]]]:
        options = self.input_options(maker, "input")
        return work.classify(maker, listed(self.input), options, activate=self.use_activation is not False)


class Classified(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classes(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Classified]
    usage: PoolingUsage


@router.post("/classify", response_model=Classes)
async def classify(body: ClassifyRequest, request: Request) -> Response:
    """Returns, for each text, the probability of every label and the name of the likeliest."""
    service = service_for(request, body.model)
    rows, tokens = await service.run_pooling(request, body.classify, body.terms)
    assert service.recipe
    labels = service.recipe.labels
    data = (
        Classified(index=index, label=labels[probs.index(max(probs))], probs=probs, num_classes=len(probs))
        for index, probs in enumerate(rows)
    )
    return json_response(
        Classes(
            id=f"classify-{request.scope['request_id']}",
            object="list",
            created=int(time.time()),
            model=service.name,
            data=lazy(data),
            usage=usage(tokens),
        )
    )
